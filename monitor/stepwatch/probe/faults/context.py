"""What every detector of faults works with."""

from __future__ import annotations

import functools
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import nn

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.models import Models, parameters_of
from stepwatch.probe.capture.tape import Outside, Tape
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.scene import Scene
from stepwatch.probe.diagnosis.tracing.other_inputs import other_inputs
from stepwatch.probe.diagnosis.tracing.rerun import Rerun
from stepwatch.probe.faults.check import Check
from stepwatch.probe.faults.known import KnownFaults
from stepwatch.probe.faults.on_fault import Policy
from stepwatch.probe.loop.tracker import Tracker
from stepwatch.probe.output.reporter import Reports
from stepwatch.probe.runtime.call_state import CallState
from stepwatch.probe.snapshot.writing import State
from stepwatch.probe.stats.transfers import Readings
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.faults import nonfinite_gradient, nonfinite_state
from stepwatch.schema.records import Incident, Step


@dataclass(frozen=True)
class FaultContext:
    tracker: Tracker[Batch, LiveStep]
    models: Models
    call_state: CallState
    readings: Readings
    reports: Reports
    policy: Policy
    known: KnownFaults = field(default_factory=KnownFaults)
    passed_alone: deque[Batch] = field(default_factory=lambda: deque(maxlen=4))

    def note_step_of_one(self, step: LiveStep, batch: Batch, record: Step) -> None:
        is_finite = math.isfinite((record.loss or 0) + (record.gradient_norm or 0))
        if is_finite and not (step.failed or step.has_bad_index or step.has_bad_evaluation):
            self.passed_alone.append(batch)

    def scene(self, step: LiveStep, tape: Tape) -> Scene:
        usual, trained = (functools.partial(self.reports.buffer.usual, step.thread, p) for p in (step.phase, "train"))
        deadline = time.monotonic() + self.policy.settings.diagnosis_seconds
        earlier = [batch for batch in self.reports.recent_batches(step.thread) if batch not in step.batches]
        return Scene(step, tape, self.models, self.call_state, usual, trained, earlier, [*self.passed_alone], deadline)

    def gathered_into(self, check: Check) -> Sequence[Check]:
        """Empty where the script has only skipped the steps before it."""
        is_a_sum = check.gathered and Rerun(self.scene(check.step, check.tape), check.goal).continues_an_older_graph
        return check.gathered if is_a_sum else ()

    def explained_elsewhere(self, finding: Finding, step: LiveStep, *, has_bad_loss: bool) -> Incident | None:
        """A NaN that this rank cannot trace to its own step may have come from another rank."""
        claims = self.reports.claims
        is_own = finding.rule is not nonfinite_state.RULE and (finding.op or finding.defect)
        if claims.board.size == 1 or is_own or step.phase != "train":
            return None
        incident = claims.best_evidence(step.number, has_bad_loss=has_bad_loss)
        if incident:
            self.reports.follow(incident)
        elif finding.rule is nonfinite_gradient.RULE:
            finding.evidence.append("it may have come from another rank, through the averaging of the gradients")
        return incident

    def state(self, step: LiveStep, tape: Tape) -> State:
        models, settings = self.models, self.policy.settings
        owned = {id(parameter) for model in models for parameter in model.parameters}
        loose, optimizers = (
            [tensor for tensor in tape.loose_parameters() if id(tensor) not in owned],
            models.optimizers(),
        )
        if settings.capture != "full":
            # An input may require a gradient too, and an optimizer may be fitting it.
            calls = [call for call in tape.all_calls() if call.training is not None]
            inputs = {id(each.original()) for call in calls for each in call.operands if isinstance(each, Outside)}
            fitted = {id(p) for optimizer in optimizers for p in parameters_of(optimizer)}
            weights = [t for t in loose if id(t) not in inputs and (isinstance(t, nn.Parameter) or id(t) in fitted)]
            data = ({*map(id, loose)} | inputs) - {*map(id, weights)} - owned
            loose, optimizers = weights, [o for o in optimizers if data.isdisjoint(map(id, parameters_of(o)))]
        state = State.of(models, step, loose, optimizers, settings.max_weights_mb * 1e6)
        return replace(state, other_inputs=lambda: other_inputs(self.scene(step, tape)))
