"""The count of optimizer updates for an incident that was seen from outside. A heartbeat has only the step."""

from __future__ import annotations

import msgspec

from stepwatch.daemon.storage.store import Store
from stepwatch.rules.registry import rule_named
from stepwatch.schema.records import Incident, Step
from stepwatch.schema.summaries import StepsWanted


def with_update(store: Store, incident: Incident) -> Incident:
    if incident.update is not None or not rule_named(incident.rule).seen_from_outside:
        return incident
    wanted = StepsWanted(first=max(0, incident.step - 2), last=incident.step, rank=incident.rank, phase=incident.phase)
    steps = [step for _, block in store.all_steps(incident.run, wanted) for step in block]
    # The heartbeat does not say which of several training threads it is about.
    if not steps or any(step.thread for step in steps):
        return incident
    # A resumed run has some steps twice.
    steps.sort(key=lambda step: step.time)
    return msgspec.structs.replace(incident, update=_update_at(incident.step, steps))


def _update_at(number: int, steps: list[Step]) -> int | None:
    """None if the steps just before have not arrived, as after most kills."""
    last = steps[-1]
    if last.step == number:
        return last.update
    if last.phase != "train" or [step.step for step in steps[-2:]] != [number - 2, number - 1]:
        return None
    before = steps[-2]
    if last.update is None or last.gradient_norm is None:
        return None
    # Under accumulation, only the last step of an update has the update's loss.
    accumulates = before.update_loss is not None or before.update == last.update
    return last.update + (last.update_loss is not None or not accumulates)
