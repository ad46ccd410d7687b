"""When processes that have stopped making progress are a stall, and which of them is to blame."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from stepwatch.rules.incidents import incident_id
from stepwatch.rules.process import stalled
from stepwatch.schema.records import Incident
from stepwatch.schema.vitals import Checkup, Position
from stepwatch.text.explanation import duration, listed
from stepwatch.watchdog.process_report import (
    ProcessReport,
    add_scene,
    doing,
    incident_about,
    ranks_of,
    stack_text,
    stacks_of,
)

MOST_PLACES = 8
MOST_RANKS_IN_A_PLACE = 8

Standing = tuple[ProcessReport, Position, Checkup]


def new_stalls(reports: Sequence[ProcessReport], known: Sequence[Incident], now: float) -> Iterator[Incident]:
    known_ids, open_ids = {i.id for i in known}, {i.id for i in known if i.resolved_at is None}
    for team in _teams(reports):
        living = _living(team)
        if any(stall_id(report) in open_ids for report in team) or not _has_stalled(team, living):
            continue
        behind = min(living, key=_progress)
        if stall_id(behind[0]) not in known_ids and behind[0].wants(stalled.RULE):
            yield _incident(behind, living, team, now)


def is_over(stall: Incident, reports: Sequence[ProcessReport]) -> bool:
    """Its process has moved on, or all have left the loop. A run that dies stalled never resumed."""
    for team in _teams(reports):
        if any(stall_id(report) == stall.id for report in team):
            return all(
                report.outcome == "finished"
                or (not report.outcome and (checkup := report.vitals.checkup) and checkup.activity == "elsewhere")
                for report in team
            )
    return True


def stall_id(report: ProcessReport) -> str:
    position = report.vitals.position
    return incident_id(stalled.RULE.name, report.run.id, report.process, position and position.time)


def _teams(reports: Sequence[ProcessReport]) -> Iterator[list[ProcessReport]]:
    """Ranks stall together, and other processes each by itself."""
    training = [report for report in reports if report.vitals.position]
    if ranks := [report for report in training if report.is_rank]:
        yield ranks
    yield from ([report] for report in training if not report.is_rank)


def _living(team: Sequence[ProcessReport]) -> list[Standing]:
    return [
        (a, a.vitals.position, a.vitals.checkup)
        for a in team
        if a.vitals.position and a.vitals.checkup and not a.outcome
    ]


def _has_stalled(team: Sequence[ProcessReport], living: Sequence[Standing]) -> bool:
    # Ranks that wait for a dead one are part of its incident.
    if any(report.outcome in ("killed", "failed") for report in team):
        return False
    return any(checkup.activity == "stalled" for *_, checkup in living) and not any(
        _excuses_the_others(checkup) for *_, checkup in living
    )


def _excuses_the_others(checkup: Checkup) -> bool:
    """One rank validates, saves or stands at a breakpoint, while the others wait for it."""
    if checkup.activity == "elsewhere":
        return checkup.busy
    return checkup.activity in ("starting", "training", "paused") or (
        checkup.activity == "waiting" and not checkup.in_collective
    )


def _progress(standing: Standing) -> tuple[bool, int, bool]:
    _, position, checkup = standing
    return checkup.in_collective, position.step, position.stage != "computing"


def _incident(behind: Standing, living: Sequence[Standing], team: Sequence[ProcessReport], now: float) -> Incident:
    report, position, checkup = behind
    quiet = max(other.quiet_seconds for *_, other in living)
    summary = f"no progress for {duration(quiet)}{doing(report)}"
    ahead = [standing for standing in living if _progress(standing) > _progress(behind)]
    gone = ranks_of([other for other in team if other.outcome])
    fix = stalled.RULE.advice
    if gone and checkup.in_collective:
        summary, fix = f"{summary}: the ranks wait for {listed('rank', gone)}, which ended", stalled.RANKS
    elif ahead:
        last = ranks_of([standing[0] for standing in living if _progress(standing) == _progress(behind)])
        summary += f": {listed('rank', last)} {'is' if len(last) == 1 else 'are'} behind, and the others wait"
        fix = stalled.RANKS if checkup.in_collective or position.stage == "between-passes" else fix
    elif len(living) > 1 and checkup.in_collective:
        summary, fix = f"{summary}: all ranks wait for each other", f"{stalled.RANKS}\n{stalled.NETWORK}"
    incident = incident_about(report, stalled.RULE, stall_id(report), now, summary)
    incident.fix = stalled.LOADER if _waits_for_a_worker(checkup) else fix
    incident.evidence = [f"it is process {report.vitals.pid} on {report.run.host}, and {_condition(checkup)}"]
    incident.evidence.append(f"its longest pause until now was {duration(max(checkup.longest_seconds, 1))} or less")
    add_scene(incident, report)
    if report.is_rank:
        incident.ranks = ranks_of([standing[0] for standing in living])
        _add_other_ranks(incident, [standing for standing in living if standing is not behind])
    return incident


def _add_other_ranks(incident: Incident, others: Sequence[Standing]) -> None:
    """Those that stand in the same place are told of once."""
    places: dict[str, list[ProcessReport]] = {}
    for report, position, _ in others:
        where = "".join(f": {stack_text(stack)}" for stack in stacks_of(report)[:1])
        places.setdefault(f"at step {position.step}{where}", []).append(report)
    for place, reports in list(places.items())[:MOST_PLACES]:
        incident.evidence.append(f"{listed('rank', ranks_of(reports))} {place}")
        incident.stacks += stacks_of(reports[0])
        incident.stacks += [stack for report in reports[1:MOST_RANKS_IN_A_PLACE] for stack in stacks_of(report)[:1]]


def _waits_for_a_worker(checkup: Checkup) -> bool:
    frames = checkup.scene.stacks[0].frames if checkup.scene and checkup.scene.stacks else []
    return any(frame.function == "_try_get_data" for frame in frames)


def _condition(checkup: Checkup) -> str:
    if checkup.holds_gil:
        return "one of its threads holds the GIL"
    return "it keeps a processor or a disk busy" if checkup.busy else "it is waiting, not computing"
