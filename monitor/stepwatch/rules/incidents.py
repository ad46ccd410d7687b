"""An incident as its rule and its run make it. Whoever raises it adds what it has found out."""

from __future__ import annotations

import hashlib

from stepwatch.rules import Rule
from stepwatch.schema.records import Incident, Phase, Run


def incident_id(*facts: object) -> str:
    """Whoever reports the same event arrives at the same id, so it is one incident."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def new_incident(
    rule: Rule,
    run: Run,
    identity: str,
    summary: str,
    *,
    time: float,
    rank: int = 0,
    step: int = 0,
    epoch: int | None = None,
    phase: Phase = "train",
) -> Incident:
    return Incident(
        id=identity,
        run=run.id,
        run_name=run.name,
        rank=rank,
        rule=rule.name,
        severity=rule.severity,
        time=time,
        step=step,
        epoch=epoch,
        phase=phase,
        summary=summary,
        fix=rule.advice,
    )
