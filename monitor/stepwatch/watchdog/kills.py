"""Which deaths are incidents, and what to say of them. The supervisor and the daemon both decide by this."""

from __future__ import annotations

from collections.abc import Sequence

from stepwatch.rules.incidents import incident_id
from stepwatch.rules.process import killed
from stepwatch.schema.records import Incident
from stepwatch.schema.vitals import Ending
from stepwatch.text.explanation import duration, listed, size_text
from stepwatch.watchdog.process_report import ProcessReport, add_scene, doing, incident_about, ranks_of

FOLLOW_ON_SECONDS = 3600
"""How long after one rank has failed another may die of it. A collective's timeout can be half an hour."""
SPARE_MEMORY = 0.5
"""Below this share of the limit, a SIGKILL is not put down to memory."""

_SENT_BY_SOMEONE = (
    " (its memory was far below the limit)",
    "find out who sent the signal: a person, a script or a scheduler\n"
    "see the scheduler's record of the job, or `dmesg -T`",
)
_ENDED_ON_WINDOWS = "find out who ended it: a person, another program, or the script itself with os._exit"
WINDOWS_KILL = "TerminateProcess"
"""Stands in the place of a signal's name."""
_CAUSES = {
    "SIGKILL": (" (as the kernel and schedulers end a job that exceeds its memory)", killed.RULE.advice),
    "SIGSEGV": (" (a segmentation fault)", killed.NATIVE_CRASH),
    "SIGFPE": (" (an arithmetic error)", killed.NATIVE_CRASH),
    "SIGILL": (" (an instruction that this processor lacks)", killed.NATIVE_CRASH),
    "SIGBUS": (" (a bus error)", killed.SHARED_MEMORY),
    "SIGABRT": (" (a library gave up)", killed.ABORT),
    "an access violation": ("", killed.NATIVE_CRASH),
    "a stack overflow": ("", killed.NATIVE_CRASH),
}
# Revisions: of two reports of one death the better informed one stands.
_BY_AN_ABORTED_RANK, _BY_A_WATCHDOG, _BY_THE_SUPERVISOR = range(3)

Death = tuple[ProcessReport, Ending]


def victims(reports: Sequence[ProcessReport]) -> list[Death]:
    """Among the processes of one attempt, those whose death needs an explanation. Of ranks, only the first."""
    ended = [(report, report.vitals.ending) for report in reports if report.vitals.ending]
    dead = [(report, ending) for report, ending in ended if ending.outcome == "killed"]
    failures = [ending.time for report, ending in ended if ending.outcome == "failed" and report.is_rank]
    # At Ctrl-C Lightning kills the other ranks first, and ends its own afterwards.
    stops = [ending.time - 60 for report, ending in ended if ending.outcome == "interrupted" and report.is_rank]
    ranks = [
        (report, ending)
        for report, ending in dead
        if report.is_rank
        and (_is_own_doing(ending) or not any(0 <= ending.time - t < FOLLOW_ON_SECONDS for t in (*failures, *stops)))
    ]
    ranks.sort(key=lambda death: (not _is_own_doing(death[1]), death[1].signal == "SIGABRT", death[1].time))
    found = ranks[:1] + [death for death in dead if not death[0].is_rank and death[0].vitals.position]
    if found or failures or stops:
        return found
    # A launcher, or a script before its first step. The supervisor's own death matters only if it is all there is.
    alone = all(report.vitals.supervisor for report in reports)
    return [death for death in dead if alone or not death[0].vitals.supervisor][:1]


def incident_of(death: Death, reports: Sequence[ProcessReport], by_supervisor: bool = False) -> Incident:
    report, ending = death
    run, vitals = report.run, report.vitals
    which = "ranks" if report.is_rank else report.process
    # Silence can be taken back, and come again.
    identity = incident_id(killed.RULE.name, run.id, run.attempt, which, ending.silent_seconds and ending.time)
    summary, fix = _explanation(report, ending, reports)
    incident = incident_about(report, killed.RULE, identity, ending.time, summary)
    incident.fix, incident.revision = fix, _BY_THE_SUPERVISOR if by_supervisor else _BY_A_WATCHDOG
    if report.is_rank and ending.signal == "SIGABRT":
        # NCCL aborts the ranks that wait in vain for one that has died, perhaps on another host.
        incident.revision = _BY_AN_ABORTED_RANK
    incident.evidence = [f"it was process {vitals.pid} on {run.host}", *_memory_trend(report)]
    if ending.silent_seconds and vitals.position:
        incident.evidence.append("the step and the samples are the last that reached the daemon")
    if report.is_rank:
        gone = [other for other in reports if other.is_rank and other.outcome == "killed"]
        incident.ranks = ranks_of(gone)
        incident.evidence += _other_ranks([other for other in gone if other.rank != report.rank], report)
    add_scene(incident, report)
    if ending.scene and ending.signal in (None, "SIGKILL", WINDOWS_KILL):
        incident.evidence.append("the stacks are from the last look before it died")
    return incident


def _other_ranks(gone: Sequence[ProcessReport], first: ProcessReport) -> list[str]:
    too, lines = "" if first.is_presumed_dead else " too", []
    if dead := ranks_of([report for report in gone if not report.is_presumed_dead]):
        lines.append(f"{listed('rank', dead)} died{too}")
    if silent := ranks_of([report for report in gone if report.is_presumed_dead]):
        lines.append(f"heartbeats from {listed('rank', silent)} have stopped too")
    return lines


def _is_own_doing(ending: Ending) -> bool:
    """As opposed to what a launcher, or a timeout, does to the other ranks."""
    return ending.out_of_memory or ending.signal not in (None, "SIGKILL", "SIGABRT", WINDOWS_KILL)


def _explanation(report: ProcessReport, ending: Ending, reports: Sequence[ProcessReport]) -> tuple[str, str]:
    when = doing(report)
    if ending.silent_seconds:
        silence = f"no heartbeat from {report.run.host} for {duration(ending.silent_seconds)}"
        return f"{silence}: the process or its machine has died, or the network is cut", killed.SILENCE
    if ending.out_of_memory:
        return f"memory ran out, and the kernel's OOM killer ended the process with SIGKILL{when}", killed.OUT_OF_MEMORY
    if ending.signal == WINDOWS_KILL:
        return f"the process vanished{when}, as when the Task Manager or taskkill ends it", _ENDED_ON_WINDOWS
    hint, fix = _CAUSES.get(ending.signal or "SIGKILL", ("", killed.RULE.advice))
    if ending.signal in (None, "SIGKILL") and _had_memory_to_spare(report, reports):
        hint, fix = _SENT_BY_SOMEONE
    if ending.signal is None:
        return f"the process vanished{when}, most likely of SIGKILL{hint}", fix
    return f"the process was ended by {ending.signal}{hint}{when}", fix


def _had_memory_to_spare(report: ProcessReport, reports: Sequence[ProcessReport]) -> bool:
    """The ranks on one host share its limit. Those on other hosts do not."""
    own = _last_memory(report)
    beside = {other.rank: other for other in reports if other.is_rank and other.run.host == report.run.host}
    total = own + sum(_last_memory(other) or own for rank, other in beside.items() if rank != report.rank)
    return own > 0 and total < SPARE_MEMORY * (report.vitals.memory_limit or 0)


def _last_memory(report: ProcessReport) -> int:
    vitals = report.vitals
    usage = vitals.checkup.usage if vitals.checkup else None
    readings = [memory for _, memory in vitals.memory_trend[-1:]]
    readings += [source.memory for source in (vitals.position, usage) if source and source.memory]
    return max(readings, default=0)


def _memory_trend(report: ProcessReport) -> list[str]:
    vitals = report.vitals
    points = dict(vitals.memory_trend)
    if vitals.position and vitals.position.memory:
        points[vitals.position.step] = vitals.position.memory
    if not points:
        return []
    steps = sorted(points)
    shown = dict.fromkeys([steps[0], steps[len(steps) // 2], steps[-1]])
    text = "host memory was " + ", ".join(f"{size_text(points[step])} at step {step}" for step in shown)
    usage = vitals.checkup.usage if vitals.checkup else None
    if usage and usage.memory and usage.processes > 1:
        text += f"; with its child processes, lately {size_text(usage.memory)}"
    return [text + (f"; the limit is {size_text(vitals.memory_limit)}" if vitals.memory_limit else "")]
