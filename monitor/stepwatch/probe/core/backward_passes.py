"""The backward pass: it shows which tensor is the loss, and that the step trains."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any, SupportsFloat

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from stepwatch.probe.capture.models import parameters_of, unwrapped
from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.core.shared import Args, Kwargs, Shared
from stepwatch.probe.core.steps import STEPS_TO_LEARN_A_LOOP, Steps
from stepwatch.probe.diagnosis.tracing.rerun import Goal, graph_leaves
from stepwatch.probe.distributed.agreement import spoil_gradients
from stepwatch.probe.distributed.kv_store import has_group
from stepwatch.probe.distributed.replicas import Replicas
from stepwatch.probe.faults.exceptions import ExceptionDetector
from stepwatch.probe.faults.own_repairs import reworks_its_gradients
from stepwatch.probe.runtime import sites, torch_compat, trees
from stepwatch.probe.runtime.torch_compat import COMPILED_MODULE, gradient_of
from stepwatch.probe.sampling.hand_written_updates import HandWrittenUpdates
from stepwatch.probe.sampling.updates import UpdateWatch
from stepwatch.probe.stats.transfers import Reading
from stepwatch.probe.step.live_step import LiveStep

Begun = tuple[LiveStep, Tape, Goal, Reading | None, bool]
"""With the loss, and whether a scaler has multiplied it."""


class BackwardPasses:
    def __init__(
        self, shared: Shared, steps: Steps, exceptions: ExceptionDetector, watch: UpdateWatch, replicas: Replicas
    ) -> None:
        context = steps.context
        self._shared, self._steps, self._tracker, self._gate = shared, steps, steps.tracker, steps.gate
        self._models, self._state, self._readings = context.models, context.call_state, context.readings
        self._policy, self._agreement = context.policy, context.policy.agreement
        self._exceptions, self._watch, self._replicas = exceptions, watch, replicas
        self._by_hand = HandWrittenUpdates(self._readings)
        self._scaled: tuple[Reading | None, Reading | None] | None = None
        self.has_run = self.in_line_search = False
        self._may_lack_weights = True

    def scaling(self, loss: object, scale: SupportsFloat | None) -> None:
        if isinstance(loss, Tensor) and scale is not None and not torch_compat.is_tracing():
            factor = self._readings.scalar(scale) if isinstance(scale, Tensor) else Reading([float(scale)])
            self._scaled = self._readings.scalar(loss), factor

    def note_line_search(self, is_searching: bool) -> None:
        """An optimizer is trying points that it may then reject."""
        self.in_line_search = is_searching
        if is_searching and (step := self._tracker.current) and step.backwards:
            step.note_discarded_gradients()

    def begin(self, args: Args, kwargs: Kwargs, is_real: bool = True) -> Begun | None:
        """Serves both Tensor.backward and torch.autograd.backward."""
        roots = [args[0]] if args and type(args[0]) is Tensor else roots_in(args, kwargs)
        numbers: list[Any] = [*map(self._steps.tape.number_of, roots)]
        # What has been recorded was not traced.
        if (None in numbers or torch_compat.cuda_has_started()) and torch_compat.is_tracing():
            return None
        self.has_run |= is_real
        seeds = args[1] if len(args) > 1 else kwargs.get("gradient", kwargs.get("grad_tensors"))
        steps, shared, gate = self._steps, self._shared, self._gate
        step, tape = self._tracker.backward_begins(), steps.tape
        if step.tape is not tape:
            step.use_tape(tape)
        trains = step.phase == "train"
        shared.progress.computing(self._tracker, step, trains, trains and not step.backwards)
        if None in numbers:
            # The loss was made by code that could not be recorded. The models' own calls are the next best thing.
            goal = Goal((), (), True, [call for call in tape.calls if call.training is not None and call.grad_enabled])
        elif seeds is None:
            goal = Goal(numbers, (), True)
        else:
            goal = Goal(numbers, [tape.operand(s, shared.budget) for s in trees.tensors_in(seeds)], True)
        if step.models_loss is not None:
            step.note_differentiated(numbers)
        if self._may_lack_weights:
            self._look_for_weights(tape, roots)
        scaled, self._scaled = self._scaled, None
        loss, scale = scaled or (self._readings.scalar(roots[0]) if roots else None, None)
        step.note_loss(loss, scale)
        unused = steps.unused_losses
        if unused.count and (lost := unused.backward_begins(roots, tape, step.batches, self._tracker.updates + 1)):
            step.note_oddity(lost)
        if self._watch.leftovers:
            self._watch.before_backward()
        if self._by_hand.is_watching:
            self._by_hand.before_backward(self._models.trainable(tape.all_loose_parameters()))
        if step.number > steps.schedule.graph_due_at and not step.backwards:
            graph = steps.sample_of(step).inspect(roots, tape, steps.schedule, step.batch.shapes if step.batch else ())
            steps.schedule.note_graph(step.number, steps.latest_seconds, graph)
        if self._policy.refusal:
            self._policy.before_backward(numbers)
        if gate.bad_values.pending:
            # An update that passes no hook of ours may be made during the backward pass.
            gate.settle() if self._policy.may_miss_updates else gate.settle_if_free()
        if self._agreement.has_ranks or self._agreement.is_unanimous:
            self._begin_among_ranks(step, roots)
        return step, tape, goal, loss, scaled is not None

    def failed(self, error: Exception, begun: Begun | None, args: Args, kwargs: Kwargs) -> None:
        self._exceptions.note(error, self._tracker.current, self._steps.tape)
        if begun:
            self._exceptions.note_backward(error, begun[2], roots_in(args, kwargs))

    def end(self, begun: Begun) -> bool:
        """Returns whether the loose code that follows is to be recorded."""
        step, tape, goal, loss, is_scaled = begun
        steps, gate, models = self._steps, self._gate, self._models
        self._tracker.backward_ended(step)
        if self._exceptions.failure:
            self._exceptions.resumed(training=True)
        if self._watch.leftovers:
            self._watch.after_backward()
        parameters = models.trainable(
            tape.all_loose_parameters() if tape.parameters or tape.earlier else (), is_after_backward=True
        )
        gradients = [*map(gradient_of, parameters)]
        if type(None) in map(type, gradients):
            exist = [*map(operator.is_not, gradients, itertools.repeat(None))]
            parameters, gradients = [*itertools.compress(parameters, exist)], [*itertools.compress(gradients, exist)]
        if step.backwards == 2:
            # An attack may make many backward passes before the first update. They are no hand-written updates.
            models.look_for_optimizers()
        # Taken now, because clipping would spread one NaN over every gradient.
        norms, optimizer = self._readings.norms_in_use(gradients), models.newest() or models.newest_optimizer()
        pinned = step.note_backward(norms, optimizer)
        if self._agreement.has_ranks or has_group():
            owners = [models.owner(unwrapped(module)) for module in pinned]
            is_wrapped = any(isinstance(getattr(m, COMPILED_MODULE, m), DistributedDataParallel) for m in pinned)
            self._agreement.after_backward(gradients, norms, filter(None, owners), is_wrapped=is_wrapped)
        elif optimizer is None and gradients:
            site = sites.here()
            self._policy.note_backward_with_no_optimizer(may_zero=not (site and reworks_its_gradients(site)))
        layers = step.sample.layers if step.sample else None
        if layers and step.backwards == 1:
            layers.note_parameters()
        check = None
        if not self.in_line_search:
            check = gate.add_check(step, tape, goal, sites.here, pinned, loss, is_scaled, parameters, norms)
        if check and self._agreement.is_open:
            gate.nonfinite.await_update(check)
        # In a plain loop, what follows is no part of any loss.
        is_plain = steps.plain_steps >= STEPS_TO_LEARN_A_LOOP and step.backwards == 1 and not layers
        if optimizer is None:
            self._before_unseen_update(step, parameters)
        else:
            if step.learning_rate is None:
                step.note_rate(optimizer, self._readings)
            if check and (self._policy.sees_updates is False or not self._readings.waiting):
                gate.settle()
        if not step.batches:
            steps.next_tape()
        source = step.batches[0].source if step.batches else None
        return not (optimizer and is_plain and source and len(source.waiting) <= 1)

    def _before_unseen_update(self, step: LiveStep, parameters: Sequence[Tensor]) -> None:
        """With no torch optimizer, it may follow at any moment."""
        policy = self._policy
        if step.batches and self._shared.exclusions.is_active:
            self._check_the_list_to_exclude()
        if stale := self._by_hand.after_backward(parameters):
            step.note_oddity(stale)
        self._gate.settle()
        self._gate.nonfinite.before_update(None)
        if policy.recovers and not policy.interruption:
            self._steps.recovery.before_update(step, None)
        policy.before_unseen_update(parameters)
        self._tracker.updated(step, is_seen=False)

    def _check_the_list_to_exclude(self) -> None:
        """An optimizer that has not been called yet does so at its update, when more of the loaders are known."""
        shared = self._shared
        self._models.look_for_optimizers()
        if not self._models.newest_optimizer() and (refusal := shared.exclusions.refusal(shared.setups.datasets)):
            self._policy.interrupt(refusal)

    def stand_in_for(self, optimizer: Optimizer) -> None:
        """Before an update. A script that never calls backward may have set the gradients from `autograd.grad`."""
        step = self._tracker.current
        # Under `torch.func`, not even the forward pass is seen.
        if not (step and (step.built_graph or self._steps.queue.fresh) and not step.backwards):
            return
        if all(parameter.grad is None for parameter in parameters_of(optimizer)):
            return
        self._models.see_optimizer(optimizer)
        if (begun := self.begin(([],), {}, is_real=False)) is None:
            return
        step, tape, goal, loss, is_scaled = begun
        call = next((call for call in reversed(tape.calls) if call.callee() is torch.autograd.grad), None)
        if call and call.operands:
            goal = Goal(call.operands[:1], backward=True)
            if tape.last_scalar and tape.last_scalar[0] == call.operands[0]:
                step.note_loss(loss := self._readings.scalar(tape.last_scalar[1]))
        self._state.record_loose_code(self.end((step, tape, goal, loss, is_scaled)))
        # The script may have left that loss out, so only bad gradients count as harm.
        self._tracker.gradients_cleared()

    def _look_for_weights(self, tape: Tape, roots: list[Tensor]) -> None:
        """A module may hold its weights as plain tensors, which only the graph shows."""
        self._may_lack_weights = not self._models.trainable(tape.all_loose_parameters())
        for leaf in graph_leaves(roots) if self._may_lack_weights else ():
            tape.operand(leaf, self._shared.budget)

    def _begin_among_ranks(self, step: LiveStep, roots: list[Tensor]) -> None:
        if self._agreement.has_ranks and (comparison := self._replicas.before_backward()):
            step.note_oddity(comparison)
        if self._agreement.is_unanimous and roots:
            self._gate.ranges.settle()
            certain = [torch.tensor(True, device="cpu")] if self._policy.is_acting else None
            if flags := certain or self._gate.bad_values.unread_flags():
                spoil_gradients(roots[0], flags)


def roots_in(args: Args, kwargs: Kwargs) -> list[Tensor]:
    return trees.tensors_in(args[0] if args else kwargs.get("tensors"))
