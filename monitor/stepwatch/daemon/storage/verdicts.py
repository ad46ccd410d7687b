"""A run's state, from its status and its incidents."""

from __future__ import annotations

from collections.abc import Sequence

from stepwatch.rules.registry import rule_named
from stepwatch.schema.records import Incident, Run
from stepwatch.schema.summaries import State


def judge(run: Run, incidents: Sequence[Incident]) -> tuple[State, Incident | None]:
    """The state and the incident that explains it, or else the latest incident. `incidents` is oldest first."""
    unresolved = [incident for incident in incidents if incident.resolved_at is None]
    # Word of how the run really ended outweighs its silence.
    may_be_dead = run.status in ("running", "killed")
    killed = [i for i in unresolved if rule_named(i.rule).halts == "killed" and (may_be_dead or not i.presumed)]
    stalled = [i for i in unresolved if rule_named(i.rule).halts == "stalled"]
    faults = [i for i in incidents if i.severity == "fault" and not rule_named(i.rule).halts]
    warnings = [i for i in unresolved if i.severity == "warning" and not rule_named(i.rule).halts]
    latest = next((incident for incident in reversed(incidents) if not incident.superseded), None)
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
    return "healthy" if run.status == "running" else run.status, latest
