"""What became of a supervised command, from its exit status and its processes' status directories."""

from __future__ import annotations

import signal
import time
from typing import NamedTuple

from msgspec.structs import replace

from stepwatch.cli.supervise.launching import Exit
from stepwatch.home.paths import Home
from stepwatch.rules.process import killed
from stepwatch.schema.records import Envelope, Incident, Run
from stepwatch.schema.vitals import Ending, Outcome, Vitals
from stepwatch.system import processes
from stepwatch.watchdog import exit_cause, kills
from stepwatch.watchdog.process_report import ProcessReport
from stepwatch.watchdog.status_dir import Status, StatusDir, status_dirs_here, status_dirs_of

_DELIBERATE_SIGNALS = ("SIGINT", "SIGHUP", "SIGPIPE", "SIGUSR1", "SIGUSR2")
_SHELLS_CTRL_C, _SHELLS_SIGTERM = 130, 143
_WINDOWS_CTRL_C, _WINDOWS_CRASHES = 0xC000013A, range(0xC0000000, 0xD0000000)
_WINDOWS_NAMES = {0xC0000005: "an access violation", 0xC00000FD: "a stack overflow"}


class RunOutcome(NamedTuple):
    outcome: Outcome
    incidents: list[Incident]
    endings: list[Envelope]
    """Of the processes that could not tell their own."""


def examine(home: Home, own: Status, run: Run, exit_: Exit, was_terminated: bool) -> RunOutcome:
    outcome = "preempted" if was_terminated else _outcome(exit_.status)
    reports, endings = [], []
    for directory in status_dirs_here(home):
        status = directory.status()
        if not status or status.supervisor != own.process or processes.state(status.pid, status.born) != "gone":
            continue
        report = _report(directory, status, exit_, outcome)
        takes_part = status.announced or report.vitals.position is not None
        if takes_part:
            endings.append(status.envelope(report.vitals))
        # A helper that never trained may be killed at will. A rank that dies while it loads its model counts.
        counts = takes_part or status.pid == exit_.pid or (report.is_rank and outcome == "failed")
        if counts and (status.run.id, status.run.attempt) == (run.id, run.attempt):
            reports.append(report)
    reports.sort(key=lambda report: report.vitals.ending.time if report.vitals.ending else 0)
    # Not by its ranks: a launcher sends them SIGTERM when one has failed.
    by_its_directory = next((report.outcome for report in reversed(reports) if report.vitals.pid == exit_.pid), None)
    if by_its_directory == "preempted" or (by_its_directory == "interrupted" and outcome == "killed"):
        outcome = by_its_directory
    elif outcome == "failed" and {report.outcome for report in reports} - {"preempted"} == {"interrupted"}:
        # It was asked to stop, which ends Python as any other error does.
        outcome = "interrupted"
    is_explained = any(a.outcome == "killed" or (a.outcome == "failed" and a.is_rank) for a in reports)
    if outcome == "killed" and not is_explained:
        # It is not one of the watched processes, or it had stopped being watched.
        ending = Ending(time=time.time(), outcome=outcome, signal=_signal_name(exit_.status))
        vitals = Vitals(pid=exit_.pid, ending=ending)
        reports = [ProcessReport(run=run, process=own.process, rank=own.rank, rules=own.rules, vitals=vitals)]
    is_distributed = any(report.is_rank for report in reports)
    deaths = kills.victims([*reports, *(_failures_elsewhere(home, own, run) if is_distributed else [])])
    if outcome in ("failed", "killed"):
        outcome = "killed" if deaths else "failed"
    wanted = [death for death in deaths if death[0].wants(killed.RULE)]
    return RunOutcome(outcome, [kills.incident_of(death, reports, by_supervisor=True) for death in wanted], endings)


def _report(directory: StatusDir, status: Status, exit_: Exit, outcome: Outcome) -> ProcessReport:
    ending = exit_cause.examine(directory, status)
    # Windows lets whoever kills a process choose its status. The Task Manager's is 1, like that of any error.
    is_status_known = not (ending.signal == kills.WINDOWS_KILL and outcome == "failed")
    if status.pid == exit_.pid and ending.outcome == "killed" and is_status_known:
        # Its status says what its status directory cannot.
        name = _signal_name(exit_.status)
        out_of_memory = ending.out_of_memory and name == "SIGKILL"
        ending = replace(ending, outcome=outcome, signal=name, out_of_memory=out_of_memory)
        directory.end(ending)
    elif ending.outcome == "killed" and outcome in ("preempted", "interrupted") and time.time() - ending.time < 60:
        ending = replace(ending, outcome=outcome)
    vitals = status.vitals(directory.position(), ending=ending)
    return ProcessReport(run=status.run, process=status.process, rank=status.rank, rules=status.rules, vitals=vitals)


def _failures_elsewhere(home: Home, own: Status, run: Run) -> list[ProcessReport]:
    """Ranks under other supervisors, whose failure may be why a scheduler has killed this one's."""
    endings = [
        ending
        for directory in status_dirs_of(home, run.id)
        if (ending := directory.ending()) and ending.outcome == "failed"
    ]
    return [
        ProcessReport(run=run, process=own.process, rank=0, rules={}, vitals=Vitals(pid=0, world_size=2, ending=ending))
        for ending in endings
        if ending.time > own.time
    ]


def _outcome(status: int) -> Outcome:
    if status == 0:
        return "finished"
    if status in (-signal.SIGTERM, _SHELLS_SIGTERM):
        return "preempted"
    if status in (_SHELLS_CTRL_C, _WINDOWS_CTRL_C) or _signal_name(status) in _DELIBERATE_SIGNALS:
        return "interrupted"
    return "killed" if status < 0 or status in _WINDOWS_CRASHES else "failed"


def _signal_name(status: int) -> str:
    try:
        return signal.Signals(-status).name
    except ValueError:
        return _WINDOWS_NAMES.get(status, f"signal {-status}" if status < 0 else f"status {status:#x}")
