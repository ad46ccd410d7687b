"""The optimizer's step: the last moment at which the weights are unharmed, and the step's one wait."""

from __future__ import annotations

from typing import SupportsFloat

from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.errors import StoppedOnRequest
from stepwatch.probe.capture.models import parameters_of
from stepwatch.probe.core.optimizer_turns import OptimizerTurns
from stepwatch.probe.core.shared import Shared
from stepwatch.probe.core.steps import Steps
from stepwatch.probe.distributed.replicas import Replicas
from stepwatch.probe.distributed.stop_request import StopRequest
from stepwatch.probe.runtime.torch_compat import cuda_has_started, is_tracing
from stepwatch.probe.sampling.clipping import WATCHED_STEPS, Clipping
from stepwatch.probe.sampling.discards import Discards
from stepwatch.probe.sampling.updates import UpdateWatch


class Updates:
    def __init__(self, shared: Shared, steps: Steps, watch: UpdateWatch, replicas: Replicas) -> None:
        context = steps.context
        self._shared, self._tracker, self._gate = shared, steps.tracker, steps.gate
        self._models, self._readings = context.models, context.readings
        self._policy, self._agreement = context.policy, context.policy.agreement
        self._watch, self._replicas, self._state = watch, replicas, context.call_state
        self._recovery = steps.recovery
        self.stop_request = StopRequest(shared.reports.claims.board)
        self._audit, self._loop_rules = steps.audit, steps.loop_rules
        self._unused_loss: tuple[int, int] | None = None
        self._cleared: set[int] = set()
        self._turns, self._discards = OptimizerTurns(self._models), Discards()
        self._clipping = Clipping()

    def gradients_cleared(self, owner: Optimizer | nn.Module) -> None:
        if self._agreement.is_open:
            self._check_discarded(owner)
        if isinstance(owner, Optimizer):
            self._cleared.add(id(owner))
            if owner is not self._models.newest():
                self._models.see_optimizer(owner)
            step = self._tracker.trained_last
            if step and step.batches and not (step.backwards_updated or self._gate.edits.is_reading):
                self._discards.cleared(owner, step.number)
        if self._policy.sees_updates is None and (step := self._tracker.trained_last) and not step.updated:
            self._policy.update_was_missed()
            self._tracker.update_may_pass_unseen()
        if (step := self._tracker.current) and step.backwards and not (step.backwards_updated or step.has_told_rate):
            step.note_discarded_gradients()
        if self._gate.checks or self._gate.nonfinite.suspect:
            self._tracker.gradients_cleared()
        if self._watch.leftovers:
            self._watch.cleared(owner)

    def gradients_unscaled(self) -> None:
        self._clipping.unscaled(self._tracker.steps)

    def gradients_clipped(self, max_norm: object) -> None:
        """With several optimizers, they may be those of a loss that was not scaled."""
        if self._tracker.steps <= WATCHED_STEPS and len(self._models.optimizers()) == 1:
            self._clipping.clipped(self._tracker.steps, max_norm)

    def begin_if_routine(self, optimizer: Optimizer) -> bool:
        """Whether there is nothing to read or decide first, as after a backward pass on the host that has passed."""
        gate, policy, step = self._gate, self._policy, self._tracker.trained_last
        is_due = gate.checks or gate.bad_values.pending or gate.nonfinite.suspect or step is None or step.sample
        if is_due or policy.intervenes or self._agreement.is_open or not policy.sees_updates or self._state.is_on:
            return False
        if (
            self.stop_request.has_come
            or self._audit.is_listening
            or self._audit.detached.awaits_an_update
            or gate.edits.lines
        ):
            return False
        self._models.see_optimizer(optimizer)
        self._state.leave_for_update(self._state.within)
        return True

    def before(self, optimizer: Optimizer, scaler: object = None) -> bool:
        """Returns whether the update is dropped. It is not certain where a GradScaler may yet leave it out."""
        is_certain = scaler is None
        gate, policy, step = self._gate, self._policy, self._tracker.trained_last
        self._models.see_optimizer(optimizer)
        if self._shared.injector and is_certain:
            self._shared.injector.before_update(optimizer)
        if not policy.sees_updates:
            policy.update_was_seen()
            if refusal := self._shared.exclusions.refusal(self._shared.setups.datasets):
                policy.interrupt(refusal)
        if step and not is_certain:
            if id(optimizer) != self._turns.sole and step.backwards > step.backwards_updated:
                self._turns.updated(optimizer, step)
            self._tracker.update_is_due(step)
            if clip := self._clipping.take():
                step.note_oddity(clip)
        if is_among_ranks := self._agreement.is_open:
            self._agreement.before_update(optimizer)
        edited = gate.edits.measure(optimizer, step) if gate.edits.lines and step else None
        if gate.checks or gate.bad_values.pending or is_among_ranks or edited:
            if step:
                step.note_rate(optimizer, self._readings)
            gate.settle()
        if gate.nonfinite.suspect or is_among_ranks:
            gate.nonfinite.before_update(optimizer)
        if edited and step:
            gate.edits.judge(edited, optimizer, step)
        if policy.recovers and step and not policy.interruption:
            self._recovery.before_update(step, scaler)
        if self.stop_request.has_come and self.stop_request.is_due(self._tracker.updates):
            policy.interrupt(StoppedOnRequest())
        if (self._audit.is_listening or self._audit.detached.awaits_an_update) and is_certain:
            self._audit.detached.before_update(optimizer)
        if step and step.sample and not step.updated:
            step.sample.before_update(optimizer)
        return policy.intervenes and is_certain and not policy.interruption and policy.before_step(optimizer, step)

    def after(self, optimizer: Optimizer) -> None:
        step, was_cleared = self._tracker.trained_last, id(optimizer) in self._cleared
        self._cleared.discard(id(optimizer))
        if step is None:
            self._after_no_backward_pass(optimizer)
            return
        # An update that is only traced or captured cannot be the first after a real backward pass on the host.
        if (step.updated or cuda_has_started()) and is_tracing():
            return
        if optimizer.param_groups and optimizer.param_groups[0].get("lr") is not step.learning_rate:
            step.note_rate(optimizer, self._readings)
        if step.sample:
            step.sample.after_update(optimizer)
        if odd := self._watch.after_update(optimizer, was_cleared, not step.updated):
            step.note_oddity(odd)
        if self._discards.count and (lost := self._discards.updated(optimizer, step.number, self._tracker.updates)):
            step.note_oddity(lost)
        if self._agreement.has_ranks:
            self._replicas.after_update(optimizer, step.number)
        if id(optimizer) != self._turns.sole and step.backwards > step.backwards_updated:
            self._turns.updated(optimizer, step)
        self._tracker.updated(step)
        if self._gate.weights.after_update(optimizer, step):
            self._gate.settle_if_free()

    def told_rate(self, rate: SupportsFloat | None) -> None:
        """Of an optimizer that is not torch's."""
        if (step := self._tracker.trained_last) and rate is not None:
            step.note_told_rate(self._readings.scalar(rate) if isinstance(rate, Tensor) else float(rate))

    def _after_no_backward_pass(self, optimizer: Optimizer) -> None:
        """An update counts only after a new loss. A script may step its optimizer alone, to plot a schedule."""
        step = self._tracker.current
        if step and step.in_training_mode and step.tape.last_scalar and not is_tracing():
            loss = self._tracker.fetches, step.tape.last_scalar[0]
            if loss != self._unused_loss and (idle := self._watch.after_update(optimizer, True, True)):
                self._loop_rules.observe_idle_update(step, idle)
            self._unused_loss = loss

    def _check_discarded(self, owner: Optimizer | nn.Module) -> None:
        """This rank's script passes over the update. Another rank's may be about to apply the same gradients."""
        nonfinite = self._gate.nonfinite
        if nonfinite.are_all_cleared(parameters_of(owner) if isinstance(owner, Optimizer) else owner.parameters()):
            self._gate.settle()
            nonfinite.decide(harmful=False)
            self._policy.update_is_over()
