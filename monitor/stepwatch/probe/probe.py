"""Receives the events of the training loop from the hooks.

Each method here runs the user's call exactly once, outside any fence, and passes on its result or its exception.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from stepwatch.probe import internals, sites, trees
from stepwatch.probe.batches import Batch
from stepwatch.probe.containment import contained, device
from stepwatch.probe.diagnosis.finding import Workshop
from stepwatch.probe.diagnosis.rerun import Goal
from stepwatch.probe.diagnosis.sandbox import Abort
from stepwatch.probe.guards.kernels import Guards, Note
from stepwatch.probe.guards.violations import Violation
from stepwatch.probe.history import History
from stepwatch.probe.judges.errors import Failure
from stepwatch.probe.judges.values import Check
from stepwatch.probe.labels import LabelSample
from stepwatch.probe.loaders import Loaders
from stepwatch.probe.models import Model, Models
from stepwatch.probe.policy import Policy
from stepwatch.probe.readings import Reading, Readings, readable
from stepwatch.probe.recorder import Recorder
from stepwatch.probe.reporter import Reports
from stepwatch.probe.step import BufferCopy, LiveStep
from stepwatch.probe.steps import Steps
from stepwatch.probe.tape import Call, Tape
from stepwatch.records import Incident
from stepwatch.settings import Settings

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Probe:
    def __init__(self, settings: Settings, reports: Reports) -> None:
        self.readings = Readings()
        self.models = Models(self.readings)
        self.loaders = Loaders(settings.batch_memory_mb * 1e6)
        self.recorder = Recorder(self.loaders.origins, self)
        self.guards = Guards(self)
        self.policy = Policy(settings, self.models)
        self.workshop = Workshop(self.models, self.recorder, self.guards, History(), settings.diagnosis_seconds)
        self.steps = Steps(self.workshop, self.readings, self.loaders, reports, self.policy)
        self._training_thread: threading.Thread | None = None
        self._in_backward = self._in_line_search = False
        self._scaled: tuple[Reading | None, Reading | None] | None = None

    @property
    def on_training_thread(self) -> bool:
        return threading.get_ident() == self.recorder.thread

    def raise_if_asked(self) -> None:
        if self.policy.interruption and (error := self.policy.take_interruption()):
            raise error

    def unrecorded(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if not self.recorder.at_top_level:
            return function(*args, **kwargs)
        self.recorder.enter()
        try:
            return function(*args, **kwargs)
        finally:
            self.recorder.leave()

    def aside(self, activity: str, work: Callable[..., object], *args: object) -> None:
        """Our own work, from a hook that may be anywhere."""
        with contained(activity):
            self.unrecorded(work, args, {})

    # The loader

    def fetch(self, next_batch: Callable[[Any], Any], iterator: Any) -> Any:
        if self.recorder.rerunning and self.on_training_thread:
            raise Abort("the step fetches data in its forward pass")
        if not self.recorder.at_top_level:
            return self._take(next_batch, iterator)
        self.recorder.enter()
        try:
            with contained("ending a step"):
                self.steps.before_fetch()
            self.raise_if_asked()
            started = time.perf_counter()
            value = self._take(next_batch, iterator)
            with contained("beginning a step"):
                self.after_fetch(time.perf_counter() - started)
                feed = self.loaders.pass_of(iterator).feed
                self.recorder.wanted = feed.trains or (torch.is_grad_enabled() and not feed.evaluates)
            return value
        finally:
            self.recorder.leave()

    def after_fetch(self, seconds: float) -> None:
        self.steps.after_fetch(seconds)

    def keep(self, iterator: Any, value: Any, keys: object) -> None:
        self.loaders.delivered(iterator, value, keys)

    def _take(self, next_batch: Callable[[Any], Any], iterator: Any) -> Any:
        try:
            value = next_batch(iterator)
        except StopIteration:
            self.loaders.ended(iterator)
            raise
        except Exception as error:
            with contained("noting a loader's error"):
                batch = self.loaders.undelivered(iterator)
                if self.on_training_thread:
                    step = LiveStep(Tape(), batches=[batch])
                    self.steps.errors.failed(error, step, step.tape, self.steps.boundaries.looks_like_training(step))
            raise
        with contained("keeping a batch"):
            self.keep(iterator, value, self.loaders.answered_keys(iterator))
        if not self.on_training_thread and (step := self.steps.current):
            step.fetched_since = True
        return value

    # The forward pass

    def call(self, run: Callable[..., Any], callee: Any, args: Args, kwargs: Kwargs) -> Any:
        """A top-level call that is recorded as a whole: a module, or a custom autograd function."""
        if internals.is_tracing():
            return self.unrecorded(run, (callee, *args), kwargs)
        self.recorder.enter()
        try:
            begun = None
            with contained("beginning a forward pass"):
                args, kwargs = self.arguments_for(callee, args, kwargs)
                begun = self.begin_call(callee, args, kwargs)
            self.raise_if_asked()
            try:
                result = run(callee, *args, **kwargs)
            except Exception as error:
                if torch.is_grad_enabled() or self.steps.boundaries.steps:
                    self.failed(error)
                raise
            if begun:
                with contained("ending a forward pass"):
                    self.end_call(*begun, args, result)
            return result
        finally:
            self.recorder.observer = None
            self.recorder.leave()

    def arguments_for(self, callee: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return args, kwargs

    def begin_call(self, callee: Any, args: Args, kwargs: Kwargs) -> tuple[LiveStep, Call, Model | None]:
        arguments, tensors = trees.split((args, kwargs))
        model = self.models.see(callee) if isinstance(callee, nn.Module) else None
        step = self.steps.arrive(callee, tensors) if model or not self.steps.current else self.steps.current
        if model:
            self.before_model(model, step)
            model.last_used = self.models.tick
            if callee.training and model not in step.buffers_before and (buffers := model.buffers()):
                step.buffers_before[model] = BufferCopy(buffers)
            if step.layers and torch.is_grad_enabled() and not hasattr(callee, "_orig_mod"):
                self.recorder.observer = step.layers.observe
        call = self.recorder.begin(callee.apply if isinstance(callee, type) else callee, arguments, tensors)
        is_first = step.inputs is None or (
            torch.is_grad_enabled() and (not step.built_graph or id(callee) in step.called[:1])
        )
        if model and model.parameters and not step.batches and is_first and not any(t.grad_fn for t in tensors):
            step.inputs, step.inputs_call = Batch(self.as_one_value(args, kwargs)), call
            self.steps.measure(step, step.inputs)
        return step, call, model

    def before_model(self, model: Model, step: LiveStep) -> None:
        """For a replay."""

    def end_call(self, step: LiveStep, call: Call, model: Model | None, args: Args, result: object) -> None:
        callee, results = call.callee(), self.recorder.finish(call, result)
        has_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in results)
        if model and (model.parameters or not step.called):
            is_new = id(callee) not in step.called
            if is_new:
                step.called.append(id(callee))
            if (is_new and has_graph == step.built_graph) or has_graph > step.built_graph:
                self._measure_output(step, call, results)
            step.built_graph |= has_graph
            step.in_training_mode |= has_graph and bool(call.training)
            self.steps.errors.resumed(training=False)
        elif not model:
            self.recorder.follow_batch(trees.tensors_in(args), results)
        if isinstance(callee, nn.modules.loss._Loss) and len(args) > 1 and isinstance(args[1], Tensor):
            self.saw_target(args[1])
        if not has_graph and not step.built_graph and not step.losses and len(results) == 1 and results[0].dim() == 0:
            if "loss" in type(callee).__name__.lower() and (loss := self.readings.scalar(results[0])):
                step.losses, step.loss_call = [loss], call
        if step.layers and isinstance(callee, nn.Module) and model and not callee._modules and has_graph:
            step.layers.note_output(callee, result)
        self.recorder.wanted = step.built_graph or (self.recorder.wanted and not (model and self._is_evaluating(step)))

    def begin_compiled(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> tuple[LiveStep, Call]:
        """A compiled function is recorded as one call to the function that it was compiled from."""
        arguments, tensors = trees.split((args, kwargs))
        step = self.steps.arrive(function, tensors)
        if not step.batches and not step.inputs and tensors:
            step.inputs = Batch(self.as_one_value(args, kwargs))
        return step, self.recorder.begin(function, arguments, tensors)

    def end_compiled(self, step: LiveStep, call: Call, result: object) -> None:
        step.built_graph |= any(tensor.requires_grad for tensor in self.recorder.finish(call, result))
        step.in_training_mode |= step.built_graph
        if not step.called:
            step.called.append(id(call.callee()))

    def _measure_output(self, step: LiveStep, call: Call, results: list[Tensor]) -> None:
        """The last result before backward, where the network is called in pieces; but only once for each piece."""
        floats = [tensor for tensor in results if tensor.is_floating_point()]
        output = next((tensor for tensor in floats if tensor.dim()), floats[0] if floats else None)
        if output is not None and not step.backwards:
            step.output, step.output_call = self.readings.measure(output), call

    def _is_evaluating(self, step: LiveStep) -> bool:
        source = step.batches[0].source if step.batches else None
        return not source.feed.trains if source else False

    def switched_to_evaluation(self) -> None:
        if self.recorder.at_top_level and not (
            self.steps.current and self.steps.current.built_graph and not self.steps.current.backwards
        ):
            self.recorder.wanted = False
            internals.remove_function_mode(self.recorder)

    # What the recorder and the guards see

    def before_loose_call(self, tensors: list[Tensor]) -> None:
        step = self.steps.current
        if step and not step.batches and (marked := self.loaders.origins.of(tensors)):
            step.touched = marked[0]

    def used_parameter(self, tensors: list[Tensor]) -> None:
        step = self.steps.current
        if step is None or not step.built_graph or step.fetched_since or (step.backwards and not step.batches):
            step = self.steps.arrive(None, tensors)
            step.built_graph = step.in_training_mode = True
            if not step.batches and not step.inputs and (data := [t for t in tensors if not t.requires_grad]):
                step.inputs = Batch(self.as_one_value(tuple(data), {}))
                self.steps.measure(step, step.inputs)

    def saw_target(self, target: Tensor, classes: int | None = None, ignore: int | None = None) -> None:
        step = self.steps.current
        if step and step.labels is None and not target.requires_grad and (values := readable(target)) is not None:
            step.labels = LabelSample(values, self.readings, classes, ignore)

    def saw_class_targets(self, target: Tensor, classes: int, ignore: int) -> None:
        if self.on_training_thread:
            self.saw_target(target, classes, ignore)

    def may_repair(self, on_host: bool) -> bool:
        """Only where a check is sure to follow; elsewhere a repaired value would pass unnoticed."""
        if on_host:
            step = self.steps.current
            skipping = self.policy.settings.on_fault == "skip" and self.policy.skips and self.on_training_thread
            return skipping and (
                self._in_backward or (step is not None and self.steps.boundaries.looks_like_training(step))
            )
        return self._in_backward or (self.steps.current is not None and self.on_training_thread)

    def noted(self, note: Note) -> None:
        if self.on_training_thread and not self._in_backward:
            self.steps.errors.noted(note, self.steps.open(), self.recorder.tape)

    def rejected(self, violation: Violation, error: Exception) -> None:
        if self.on_training_thread and (failure := self.failed(error)):
            failure.violation = violation

    def loose_call_failed(self, error: Exception) -> None:
        # Libraries try things on tensors and catch the error. Only inside the loop can that have ended the training.
        step = self.steps.current
        source = step.batches[0].source if step and step.batches else None
        if step and (source.in_progress if source else not step.backwards and (step.built_graph or step.touched)):
            self.failed(error)

    def failed(self, error: BaseException) -> Failure | None:
        with contained("noting an error"):
            if error is not self.policy.raised:
                step = self.steps.current or LiveStep(self.recorder.tape)
                return self.steps.errors.failed(
                    error, step, self.recorder.tape, self.steps.boundaries.looks_like_training(step)
                )
        return None

    # The backward pass

    def scaling(self, scaler: object, loss: object) -> None:
        if isinstance(loss, Tensor) and (scale := internals.loss_scale(scaler)) is not None:
            self._scaled = self.readings.scalar(loss), self.readings.scalar(scale)

    def backward(self, run: Callable[..., Any], args: Args, kwargs: Kwargs, roots: object, seeds: object) -> Any:
        if self.recorder.rerunning and self.on_training_thread:
            raise Abort("the step calls backward inside a module")
        if self._in_backward or not self._claim_thread() or internals.is_tracing():
            return run(*args, **kwargs)
        result = self.unrecorded(
            self._backward, (run, args, kwargs, trees.tensors_in(roots), trees.tensors_in(seeds)), {}
        )
        self.raise_if_asked()
        return result

    def _backward(
        self, run: Callable[..., Any], args: Args, kwargs: Kwargs, roots: list[Tensor], seeds: list[Tensor]
    ) -> Any:
        check = None
        with contained("beginning a backward pass"):
            check = self._begin_backward(roots, seeds)
        self.raise_if_asked()
        self._in_backward = True
        try:
            result = run(*args, **kwargs)
        except Exception as error:
            if (failure := self.failed(error)) and check:
                with contained("noting an error"):
                    self.steps.errors.backward_failed(failure, check.goal, roots)
            raise
        finally:
            self._in_backward = False
        if check:
            with contained("checking the gradients"):
                self._end_backward(check)
        return result

    def _begin_backward(self, roots: list[Tensor], seeds: list[Tensor]) -> Check:
        steps, step = self.steps, self.steps.current
        if step and step.backwards and not step.batches:
            steps.close()
        step, tape = steps.open(), self.recorder.tape
        step.tape = tape
        if not step.batches:
            steps.bind(step, [step.touched] if step.touched else [])
        steps.boundaries.settle(step, "train")
        if all(tape.number_of(root) is not None for root in roots):
            goal = Goal([tape.operand(root) for root in roots], [tape.operand(seed) for seed in seeds], backward=True)
        else:
            # The loss was made by code that could not be recorded.
            goal = Goal(
                calls=[call for call in tape.calls if call.training is not None and call.grad_enabled], backward=True
            )
        scaled, self._scaled = self._scaled, None
        loss, step.loss_scale = scaled or (self.readings.scalar(roots[0]) if roots else None, None)
        if loss and len(step.losses) < 4:
            step.losses = [*(step.losses if step.backwards else []), loss]
        if steps.errors.backlog:
            steps.settle_if_free()
        return Check(step, tape, goal, sites.here(), loss=loss, scaled=scaled is not None)

    def _end_backward(self, check: Check) -> None:
        steps, step = self.steps, check.step
        step.backwards, steps.trained_last, self.recorder.wanted = step.backwards + 1, step, True
        step.built_graph = True
        steps.errors.resumed(training=True)
        loose = [p for tape in (check.tape, check.tape.earlier) if tape for p in tape.loose_parameters()]
        pairs = [(p, gradient) for p in self.models.trainable(loose) if (gradient := p.grad) is not None]
        check.parameters = [parameter for parameter, _ in pairs]
        # Taken now, because clipping would spread one NaN over every gradient.
        step.gradients = check.gradients = self.readings.norms([gradient for _, gradient in pairs])
        self.models.tick += 1
        optimizers = self.models.optimizers()
        if optimizers:
            self._note_learning_rate(step, optimizers[-1])
        if step.layers and step.backwards == 1:
            step.layers.note_parameters()
        if not self._in_line_search:
            steps.values.add(check)
        if optimizers:
            steps.settle_if_free()
        else:
            steps.settle()
            for batch in step.batches:
                batch.updates += 1
            step.updated = bool(step.batches) and step.batches[0].updates > 1
        if not step.batches:
            self.recorder.tape = Tape(check.tape)

    def _claim_thread(self) -> bool:
        """Training may run on a thread other than the one that began to watch, but on one at a time."""
        if self._training_thread is None or not self._training_thread.is_alive():
            if self.on_training_thread or not self.recorder.inside:
                self._training_thread, self.recorder.thread = threading.current_thread(), threading.get_ident()
        return self.on_training_thread

    # The update

    def gradients_cleared(self, owner: object) -> None:
        if isinstance(owner, Optimizer):
            self.models.see_optimizer(owner)
        self.steps.values.gradients_cleared()

    def before_update(self, optimizer: Optimizer) -> None:
        """The step's one wait."""
        self.models.see_optimizer(optimizer)
        if self.steps.trained_last:
            self._note_learning_rate(self.steps.trained_last, optimizer)
        if self.steps.values.backlog or self.steps.errors.backlog:
            self.steps.settle()
        self.steps.values.before_update(optimizer)

    def before_step(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        if self.recorder.rerunning and self.on_training_thread:
            raise Abort("the step updates weights inside a module")
        if self._in_backward or not self.on_training_thread:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._check_before_step(optimizer)
            return None
        self.models.see_optimizer(optimizer)
        self._in_line_search = False

        def checked_closure(*given: Any, **named: Any) -> Any:
            if self.recorder.at_top_level:
                self.recorder.leave()
            loss = closure(*given, **named)
            if not self._in_line_search:
                self._check_before_step(optimizer)
            # A line search tries points that it may then reject.
            self._in_line_search = isinstance(optimizer, LBFGS)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": checked_closure}
        return (args[0], checked_closure, *args[2:]), kwargs

    def _check_before_step(self, optimizer: Optimizer) -> None:
        self.aside("checking before the update", self.before_update, optimizer)
        self.raise_if_asked()
        # Not `enter`: if step() raises, no hook would leave again.
        internals.remove_function_mode(self.recorder)
        with contained("dropping an update"):
            self.policy.before_step(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        if not self._in_backward and self.on_training_thread:
            self._in_line_search = False
            self.aside("checking after the update", self._after_update, optimizer)
            self.raise_if_asked()

    def _after_update(self, optimizer: Optimizer) -> None:
        if step := self.steps.trained_last:
            step.updated = True
            for batch in step.batches:
                batch.updates += 1
            self.steps.state.after_update(optimizer, step, sites.here())
            self.steps.settle_if_free()

    def _note_learning_rate(self, step: LiveStep, optimizer: Optimizer) -> None:
        rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
        if not step.updated and isinstance(rate, int | float | Tensor):
            step.learning_rate = self.readings.scalar(rate) if isinstance(rate, Tensor) else float(rate)

    # The end

    def escaped(self, error: BaseException) -> Incident | None:
        """An exception has ended the run. Returns the incident that explains it, if one is still to be shown."""
        steps = self.steps
        if error is self.policy.raised:
            return None
        failure = steps.errors.known(error) or self.failed(error)
        if failure is None:
            return None
        steps.settle_phase(failure.step)
        steps.close()
        steps.settle()
        return steps.errors.escaped(failure)

    def finish(self, *, interrupted: bool) -> None:
        steps = self.steps
        self.recorder.wanted = False
        steps.close()
        steps.settle()
        steps.values.confirm_if_harmful()
        if not interrupted:
            steps.errors.run_ended(has_trained=steps.trained_last is not None)
            steps.values.confirm_as_final()
        if steps.trained_last and not device.lost and not steps.values.cause:
            steps.state.scan_everything(steps.trained_last)
            steps.settle()
        steps.send_late_metrics()

    @staticmethod
    def as_one_value(args: Sequence[Any], kwargs: Kwargs) -> object:
        if kwargs:
            return {**dict(enumerate(args)), **kwargs}
        return args[0] if len(args) == 1 and isinstance(args[0], Tensor) else tuple(args)
