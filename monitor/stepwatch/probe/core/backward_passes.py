"""The backward pass: it shows which tensor is the loss, and that the step trains."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.probe.capture.models import parameters_of, unwrapped
from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.core.shared import Args, Kwargs, Shared
from stepwatch.probe.core.steps import STEPS_TO_LEARN_A_LOOP, Steps
from stepwatch.probe.diagnosis.rerun import Goal
from stepwatch.probe.distributed.agreement import spoil_gradients
from stepwatch.probe.distributed.kv_store import has_group
from stepwatch.probe.distributed.replicas import Replicas
from stepwatch.probe.faults.exceptions import ExceptionDetector
from stepwatch.probe.runtime import sites, torch_compat, trees
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.sampling.updates import UpdateWatch
from stepwatch.probe.stats.transfers import Reading
from stepwatch.probe.step.live_step import LiveStep

Begun = tuple[LiveStep, Tape, Goal, Site | None, Reading | None, bool]
"""With the loss, and whether a scaler has multiplied it."""
_gradient_of = operator.attrgetter("grad")


class BackwardPasses:
    def __init__(
        self, shared: Shared, steps: Steps, exceptions: ExceptionDetector, watch: UpdateWatch, replicas: Replicas
    ) -> None:
        context = steps.context
        self._shared, self._steps, self._tracker, self._gate = shared, steps, steps.tracker, steps.gate
        self._models, self._state, self._readings = context.models, context.call_state, context.readings
        self._policy, self._agreement = context.policy, context.policy.agreement
        self._exceptions, self._watch, self._replicas = exceptions, watch, replicas
        self._scaled: tuple[Reading | None, Reading | None] | None = None
        self.has_run = self.in_line_search = False

    def scaling(self, scaler: object, loss: object) -> None:
        scale = torch_compat.loss_scale(scaler)
        if isinstance(loss, Tensor) and scale is not None and not torch_compat.is_tracing():
            self._scaled = self._readings.scalar(loss), self._readings.scalar(scale)

    def note_line_search(self, is_searching: bool) -> None:
        """An optimizer is trying points that it may then reject."""
        self.in_line_search = is_searching

    def begin(self, args: Args, kwargs: Kwargs, site: Site | None) -> Begun | None:
        """Serves both Tensor.backward and torch.autograd.backward."""
        if torch_compat.is_tracing():
            return None
        self.has_run, roots = True, roots_in(args, kwargs)
        seeds = args[1] if len(args) > 1 else kwargs.get("gradient", kwargs.get("grad_tensors"))
        return self._begin(roots, seeds, site)

    def failed(self, error: Exception, begun: Begun | None, args: Args, kwargs: Kwargs) -> None:
        self._exceptions.note(error, self._tracker.current, self._steps.tape)
        if begun:
            self._exceptions.note_backward(error, begun[2], roots_in(args, kwargs))

    def end(self, begun: Begun) -> None:
        step, tape, goal, site, loss, is_scaled = begun
        steps, gate, models = self._steps, self._gate, self._models
        self._tracker.backward_ended(step)
        if self._exceptions.failure:
            self._exceptions.resumed(training=True)
        if self._watch.leftovers:
            self._watch.after_backward()
        parameters = models.trainable(tape.all_loose_parameters())
        gradients = [*map(_gradient_of, parameters)]
        if type(None) in map(type, gradients):
            exist = [*map(operator.is_not, gradients, itertools.repeat(None))]
            parameters, gradients = [*itertools.compress(parameters, exist)], [*itertools.compress(gradients, exist)]
        # Taken now, because clipping would spread one NaN over every gradient.
        step.note_gradients(norms := self._readings.norms_in_use(gradients))
        if self._agreement.has_ranks or has_group():
            owners = [models.owner(unwrapped(module)) for module in step.pinned]
            self._agreement.after_backward(gradients, norms, filter(None, owners))
        models.count_backward()
        layers = step.sample.layers if step.sample else None
        if layers and step.backwards == 1:
            layers.note_parameters()
        if not self.in_line_search:
            check = gate.add_check(step, tape, goal, site, loss, is_scaled, parameters, norms)
            if self._agreement.is_open:
                gate.nonfinite.await_update(check)
        optimizer = models.newest_optimizer()
        # In a plain loop, what follows is no part of any loss.
        is_plain = steps.plain_steps >= STEPS_TO_LEARN_A_LOOP and step.backwards == 1 and not layers
        self._state.record_loose_code(not (optimizer and is_plain and step.batches))
        if optimizer is None:
            # The update may follow at any moment.
            gate.settle()
            gate.nonfinite.before_update(None)
            self._tracker.updated(step)
        else:
            # Under accumulation, no update will tell this step its rate.
            step.note_rate(optimizer, self._readings)
            if self._policy.sees_updates is False or not self._readings.waiting:
                gate.settle()
        if not step.batches:
            steps.next_tape()

    def stand_in_for(self, optimizer: Optimizer) -> None:
        """Before an update. A script that never calls backward may have set the gradients from `autograd.grad`."""
        step = self._tracker.current
        if not (step and step.built_graph and not step.backwards):
            return
        if all(parameter.grad is None for parameter in parameters_of(optimizer)):
            return
        self._models.see_optimizer(optimizer)
        step, tape, goal, site, loss, is_scaled = self._begin([], None, sites.here())
        call = next((call for call in reversed(tape.calls) if call.callee() is torch.autograd.grad), None)
        if call and call.operands:
            goal = Goal(call.operands[:1], backward=True)
            if tape.last_scalar and tape.last_scalar[0] == call.operands[0]:
                step.note_loss(loss := self._readings.scalar(tape.last_scalar[1]))
        self.end((step, tape, goal, site, loss, is_scaled))
        # The script may have left that loss out, so only bad gradients count as harm.
        self._tracker.gradients_cleared()

    def _begin(self, roots: list[Tensor], seeds: object, site: Site | None) -> Begun:
        steps, shared, gate = self._steps, self._shared, self._gate
        step, tape = self._tracker.backward_begins(), steps.tape
        if step.tape is not tape:
            step.use_tape(tape)
        batch, trains = step.batches[0] if step.batches else None, step.phase == "train"
        shared.progress.computing(step.number, step.epoch, trains, batch, trains and not step.backwards)
        numbers: list[Any] = [*map(tape.number_of, roots)]
        if None in numbers:
            # The loss was made by code that could not be recorded. The models' own calls are the next best thing.
            goal = Goal((), (), True, [call for call in tape.calls if call.training is not None and call.grad_enabled])
        elif seeds is None:
            goal = Goal(numbers, (), True)
        else:
            goal = Goal(
                numbers, [tape.operand(s, shared.loaders.marks, shared.budget) for s in trees.tensors_in(seeds)], True
            )
        scaled, self._scaled = self._scaled, None
        loss, scale = scaled or (self._readings.scalar(roots[0]) if roots else None, None)
        step.note_loss(loss, scale)
        if self._watch.leftovers:
            self._watch.before_backward()
        if step.number > steps.schedule.graph_due_at and not step.backwards:
            graph = steps.sample_of(step).inspect(roots, tape, thorough=steps.schedule.is_thorough)
            steps.schedule.note_graph(step.number, steps.latest_seconds, graph)
        if self._policy.refusal:
            self._policy.before_backward(numbers)
        if gate.bad_values.pending:
            # An update that passes no hook of ours may be made during the backward pass.
            gate.settle() if self._policy.may_miss_updates else gate.settle_if_free()
        if self._agreement.has_ranks or self._agreement.is_unanimous:
            self._begin_among_ranks(step, roots)
        return step, tape, goal, site, loss, scaled is not None

    def _begin_among_ranks(self, step: LiveStep, roots: list[Tensor]) -> None:
        if self._agreement.has_ranks and (comparison := self._replicas.before_backward()):
            step.note_oddity(comparison)
        if self._agreement.is_unanimous and roots:
            self._gate.ranges.settle()
            certain = [torch.tensor(True, device="cpu")] if self._policy.is_acting else None
            if flags := certain or self._gate.bad_values.unread_flags():
                spoil_gradients(roots[0], flags)


def roots_in(args: Args, kwargs: Kwargs) -> list[Tensor]:
    roots = args[0] if args else kwargs.get("tensors")
    return [roots] if type(roots) is Tensor else trees.tensors_in(roots)
