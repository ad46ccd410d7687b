"""What follows from the state of a run's processes: incidents to raise or resolve, and the run's status."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from stepwatch.daemon.liveness import stalls
from stepwatch.daemon.liveness.gpu_errors import gpu_incidents
from stepwatch.daemon.storage.process_row import ProcessRow
from stepwatch.rules.process import killed, stalled
from stepwatch.schema.records import Incident, Run
from stepwatch.schema.vitals import Outcome
from stepwatch.watchdog import kills

FINISH_SECONDS = 7
"""Longer than a heartbeat, for a run whose processes have all left without ending it."""
_WORST_FIRST: tuple[Outcome, ...] = ("failed", "preempted", "interrupted", "finished")


def new_incidents(known: Sequence[Incident], entries: Sequence[ProcessRow]) -> Iterator[Incident]:
    known_ids = {incident.id for incident in known}
    found = [*gpu_incidents(entries), *stalls.new_stalls(entries, known, time.time())]
    for death in kills.victims(entries):
        # Ranks that lose their machines one after the other are one incident.
        has_been_told = death[0].is_rank and any(_is_open_death(i, entries) and i.ranks for i in known)
        if death[0].wants(killed.RULE) and not has_been_told:
            found.append(replace(kills.incident_of(death, entries), presumed=bool(death[1].silent_seconds)))
    return (incident for incident in found if incident.id not in known_ids)


def resolved_incidents(known: Sequence[Incident], entries: Sequence[ProcessRow]) -> Iterator[Incident]:
    step = max((entry.vitals.position.step for entry in entries if entry.vitals.position), default=0)
    for incident in known:
        if incident.resolved_at is None and (
            (incident.rule == stalled.RULE.name and stalls.is_over(incident, entries))
            or (incident.rule == killed.RULE.name and not _is_open_death(incident, entries))
        ):
            resolved = replace(incident, resolved_at=max(step, incident.step), revision=incident.revision + 1)
            resolved.superseded = incident.presumed and any(e.outcome not in (None, "finished") for e in entries)
            yield resolved


def _is_open_death(incident: Incident, entries: Sequence[ProcessRow]) -> bool:
    """It is over once the process that fell silent is heard from, or a later attempt has taken over."""
    if incident.rule != killed.RULE.name or incident.resolved_at is not None:
        return False
    if incident.presumed:
        return any(entry.is_presumed_dead for entry in entries)
    is_from_this_attempt = incident.time > max(entry.run.started for entry in entries) or not entries[0].run.attempt
    return is_from_this_attempt or any(entry.outcome == "killed" for entry in entries)


def was_ended_wrongly(stored: Run, entries: Sequence[ProcessRow]) -> bool:
    if stored.status == "killed":
        return not any(entry.outcome == "killed" for entry in entries)
    # A process may stop being watched for a while, as between two jobs.
    living = [entry.vitals.time for entry in entries if not entry.outcome]
    return stored.status == "finished" and any(heard > (stored.ended or 0) + FINISH_SECONDS for heard in living)


def ended_run(run: Run, entries: Sequence[ProcessRow]) -> Run | None:
    endings = [entry.vitals.ending for entry in entries if entry.vitals.ending]
    if len(endings) < len(entries):
        return None
    outcomes = {ending.outcome for ending in endings}
    status = "killed" if kills.victims(entries) else next((o for o in _WORST_FIRST if o in outcomes), "killed")
    return replace(run, status=status, ended=max(ending.time for ending in endings))
