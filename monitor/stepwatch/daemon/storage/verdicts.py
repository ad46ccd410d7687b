"""A run's state, from its status and its incidents."""

from __future__ import annotations

from collections.abc import Sequence

from stepwatch.schema.records import Incident, Run
from stepwatch.schema.summaries import State


def judge(run: Run, incidents: Sequence[Incident]) -> tuple[State, Incident | None]:
    """The state and the incident that explains it, or else the latest incident. `incidents` is oldest first."""
    unresolved = [incident for incident in incidents if incident.resolved_at is None]
    # Word of how the run really ended outweighs its silence.
    may_be_dead = run.status in ("running", "killed")
    killed = [i for i in unresolved if i.rule == "killed" and (may_be_dead or not i.presumed)]
    stalled = [incident for incident in unresolved if incident.rule == "stalled"]
    faults = [incident for incident in incidents if incident.severity == "fault" and incident.rule != "stalled"]
    faults = [fault for fault in faults if fault.rule != "killed"]
    warnings = [incident for incident in unresolved if incident.severity == "warning" and incident.rule != "stalled"]
    latest = incidents[-1] if incidents else None
    if killed or run.status == "killed":
        return "killed", killed[-1] if killed else latest
    if stalled and run.status == "running":
        return "stalled", stalled[-1]
    if faults:
        # A crash that an earlier fault explains is not what broke the run.
        return "faulted", ([fault for fault in faults if not fault.caused_by] or faults)[-1]
    if run.status == "failed":
        return "faulted", latest
    if warnings:
        return "warned", warnings[-1]
    return "healthy" if run.status == "running" else "finished", latest
