"""Decide whether what the probe saw is a fault, or something that the script deals with by itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from torch import nn

from stepwatch.probe.capture.models import parameters_of
from stepwatch.probe.capture.tape import Outside, Tape
from stepwatch.probe.diagnosis.finding import Finding, Workshop
from stepwatch.probe.faults.on_fault import Policy
from stepwatch.probe.output.reporter import Reports
from stepwatch.probe.snapshot.writing import State
from stepwatch.probe.stats.transfers import Readings
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.faults import nonfinite_gradient, nonfinite_state
from stepwatch.schema.records import Incident


@dataclass
class Court:
    """What every judge works with."""

    workshop: Workshop
    readings: Readings
    reports: Reports
    policy: Policy
    settle_phase: Callable[[LiveStep], None]

    def explained_elsewhere(self, finding: Finding, step: LiveStep, *, has_bad_loss: bool) -> Incident | None:
        """A NaN that this rank cannot trace to its own step may have come from another rank."""
        claims = self.reports.claims
        is_own = finding.rule is not nonfinite_state.RULE and (finding.op or finding.defect)
        if claims.board.size == 1 or is_own or step.phase != "train":
            return None
        incident = claims.better_witness(step.number, has_bad_loss=has_bad_loss)
        if incident:
            self.reports.follow(incident)
        elif finding.rule is nonfinite_gradient.RULE:
            finding.evidence.append("it may have come from another rank, through the averaging of the gradients")
        return incident

    def state(self, step: LiveStep, tape: Tape) -> State:
        models = self.workshop.models
        owned = {id(parameter) for model in models for parameter in model.parameters}
        loose = [tensor for tensor in tape.loose_parameters() if id(tensor) not in owned]
        if self.policy.settings.capture == "full":
            return State.of(models, step, loose, models.optimizers(), self.policy.settings.max_weights_mb * 1e6)
        # An input may require a gradient too, and an optimizer may be fitting it.
        calls = [call for call in tape.all_calls() if call.training is not None]
        inputs = {id(operand.get()) for call in calls for operand in call.operands if isinstance(operand, Outside)}
        fitted = {id(p) for optimizer in models.optimizers() for p in parameters_of(optimizer)}
        weights = [t for t in loose if id(t) not in inputs and (isinstance(t, nn.Parameter) or id(t) in fitted)]
        data = ({*map(id, loose)} | inputs) - {*map(id, weights)} - owned
        optimizers = [o for o in models.optimizers() if data.isdisjoint(map(id, parameters_of(o)))]
        return State.of(models, step, weights, optimizers, self.policy.settings.max_weights_mb * 1e6)


class _Queued(Protocol):
    ticket: int


Queued = TypeVar("Queued", bound=_Queued)


def take_arrived(pending: list[Queued], readings: Readings) -> list[Queued]:
    """Remove and return those whose readings are on the host."""
    count = len(pending)
    while count and not readings.has_arrived(pending[count - 1].ticket):
        count -= 1
    arrived, pending[:] = pending[:count], pending[count:]
    return arrived
