"""The backward pass: it shows which tensor is the loss, and that the step trains."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.probe.capture.models import parameters_of
from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.diagnosis.rerun import Goal
from stepwatch.probe.distributed.agreement import spoil_gradients
from stepwatch.probe.faults.nonfinite import Check
from stepwatch.probe.hooks.update import note_learning_rate
from stepwatch.probe.runtime import sites, torch_compat, trees
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.stats.transfers import Reading
from stepwatch.probe.step.probe import Args, Kwargs, Probe
from stepwatch.probe.step.training_thread import Claim

MOST_LOSSES = 4
_gradient_of = operator.attrgetter("grad")


class BackwardEvents:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._has_seen_backward = False
        self._scaled: tuple[Reading | None, Reading | None] | None = None

    def scaling(self, scaler: object, loss: object) -> None:
        if (
            isinstance(loss, Tensor)
            and not torch_compat.is_tracing()
            and (scale := torch_compat.loss_scale(scaler)) is not None
        ):
            self._scaled = self._probe.readings.scalar(loss), self._probe.readings.scalar(scale)

    def backward(self, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Serves both Tensor.backward and torch.autograd.backward."""
        probe = self._probe
        if probe.recorder.rerunning:
            probe.refuse_in_rerun("calls backward")
        if probe.in_backward or not probe.claim_thread(Claim.TRAINS) or torch_compat.is_tracing():
            return run(*args, **kwargs)
        self._has_seen_backward = True
        result = probe.unrecorded(self._run, (run, args, kwargs, sites.here(beyond=3)), {})
        if probe.policy.interruption:
            probe.raise_if_asked()
        return result

    def before_update(self, optimizer: Optimizer) -> None:
        """A script that never calls backward may have set the gradients itself, from `autograd.grad`."""
        probe, step = self._probe, self._probe.steps.current
        if (
            self._has_seen_backward
            or probe.recorder.rerunning
            or not probe.on_training_thread
            or torch_compat.is_tracing()
        ):
            return
        is_waiting = step and step.built_graph and not step.backwards
        if is_waiting and any(parameter.grad is not None for parameter in parameters_of(optimizer)):
            probe.aside("checking the gradients", self._end_without_backward, optimizer)

    def _end_without_backward(self, optimizer: Optimizer) -> None:
        probe = self._probe
        probe.models.see_optimizer(optimizer)
        check = self._begin([], [], sites.here())
        call = next((call for call in reversed(check.tape.calls) if call.callee() is torch.autograd.grad), None)
        if call and call.operands:
            check.goal = Goal(call.operands[:1], backward=True)
            if check.tape.last_scalar and check.tape.last_scalar[0] == call.operands[0]:
                check.loss = probe.readings.scalar(check.tape.last_scalar[1])
                check.step.losses = [check.loss] if check.loss else []
        self._end(check)
        # The script may have left that loss out, so only bad gradients count as harm.
        probe.steps.values.gradients_cleared()

    def _run(self, run: Callable[..., Any], args: Args, kwargs: Kwargs, site: sites.Site | None) -> Any:
        probe, check = self._probe, None
        with contained("beginning a backward pass"):
            roots = trees.tensors_in(args[0] if args else kwargs.get("tensors"))
            seeds = trees.tensors_in(args[1] if len(args) > 1 else kwargs.get("gradient", kwargs.get("grad_tensors")))
            check = self._begin(roots, seeds, site)
        if probe.policy.interruption:
            probe.raise_if_asked()
        probe.in_backward = True
        try:
            result = run(*args, **kwargs)
        except Exception as error:
            if (failure := probe.failed(error)) and check:
                with contained("noting an error"):
                    probe.steps.errors.backward_failed(failure, check.goal, roots)
            raise
        finally:
            probe.in_backward = False
        if check:
            with contained("checking the gradients"):
                self._end(check)
        return result

    def _begin(self, roots: list[Tensor], seeds: list[Tensor], site: sites.Site | None) -> Check:
        probe, steps, step = self._probe, self._probe.steps, self._probe.steps.current
        if step and step.backwards and not step.batches:
            steps.close()
        step, tape = steps.open(), probe.recorder.tape
        step.tape = tape
        if not step.batches:
            steps.bind(step, [step.touched] if step.touched else [])
        steps.boundaries.settle(step, "train")
        probe.loaders.whereabouts.computing(step)
        numbers: list[Any] = [*map(tape.number_of, roots)]
        if None not in numbers:
            goal = Goal(numbers, [tape.operand(seed, probe.budget) for seed in seeds], backward=True)
        else:
            # The loss was made by code that could not be recorded. The models' own calls are the next best thing.
            modules = [call for call in tape.calls if call.training is not None and call.grad_enabled]
            goal = Goal(calls=modules, backward=True)
        scaled, self._scaled = self._scaled, None
        loss, step.loss_scale = scaled or (probe.readings.scalar(roots[0]) if roots else None, None)
        if loss and len(step.losses) < MOST_LOSSES:
            step.losses = [*(step.losses if step.backwards else []), loss]
        if steps.habits.uncleared.leftovers:
            steps.habits.uncleared.before_backward()
        if step.graph_is_due and step.graph is None:
            step.loss_site = step.loss_site or next((call.site for call in reversed(tape.calls)), None)
            steps.inspect(step, roots)
        probe.policy.before_backward(numbers)
        if steps.errors.pending:
            # An update that passes no hook of ours may be made during the backward pass.
            steps.settle() if probe.policy.may_miss_updates else steps.settle_if_free()
        if probe.policy.agreement.has_ranks and (diverged := steps.replicas.before_backward()):
            steps.habits.warner.warn(diverged, step)
        if probe.policy.agreement.is_unanimous and roots:
            steps.ranges.settle()
            if flags := [torch.tensor(True, device="cpu")] if probe.policy.is_acting else steps.errors.unread_flags():
                spoil_gradients(roots[0], flags)
        return Check(step, tape, goal, site, loss, scaled is not None)

    def _end(self, check: Check) -> None:
        probe, steps, step = self._probe, self._probe.steps, check.step
        step.backwards += 1
        step.built_graph = probe.recorder.wanted = True
        steps.trained_last = step
        steps.errors.resumed(training=True)
        if steps.habits.uncleared.leftovers:
            steps.habits.uncleared.after_backward()
        parameters = probe.models.trainable(check.tape.all_loose_parameters())
        gradients = [*map(_gradient_of, parameters)]
        if type(None) in map(type, gradients):
            exist = [*map(operator.is_not, gradients, itertools.repeat(None))]
            parameters, gradients = [*itertools.compress(parameters, exist)], [*itertools.compress(gradients, exist)]
        # Taken now, because clipping would spread one NaN over every gradient.
        check.parameters = parameters
        step.gradients = check.gradients = probe.readings.gradient_norms(gradients)
        probe.policy.agreement.after_backward(gradients, step.gradients, step.modes if step.backwards == 1 else ())
        probe.models.tick += 1
        if step.layers and step.backwards == 1:
            step.layers.note_parameters()
        if not probe.in_line_search:
            steps.values.add(check)
        if optimizer := probe.models.newest_optimizer():
            probe.recorder.wanted = not (step.batches and steps.needs_no_more_tape(step))
            note_learning_rate(probe, step, optimizer)
            if probe.policy.sees_updates is False:
                steps.settle()
            else:
                steps.settle_if_free()
        else:
            # With no optimizer, the update may follow at any moment.
            steps.settle()
            steps.values.before_update(None)
            step.count_update()
        if not step.batches:
            probe.recorder.tape = Tape(check.tape)
