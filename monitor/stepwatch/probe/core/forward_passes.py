"""A top-level call that is recorded as a whole: a module, a custom autograd function, or a compiled or scripted one."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch.probe.capture.batches import as_one_value
from stepwatch.probe.capture.host_reads import Exposure, exposure_of
from stepwatch.probe.capture.models import Model
from stepwatch.probe.capture.tape import Call, Outside
from stepwatch.probe.core.losses import Losses
from stepwatch.probe.core.rollouts import Rollouts
from stepwatch.probe.core.shared import Args, Kwargs, Shared
from stepwatch.probe.core.steps import Steps
from stepwatch.probe.distributed.replicas import Replicas
from stepwatch.probe.faults.exceptions import ExceptionDetector
from stepwatch.probe.runtime import torch_compat, trees
from stepwatch.probe.runtime.copies import bytes_of
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.runtime.torch_compat import is_tracing, requires_grad
from stepwatch.probe.sampling import inventory
from stepwatch.probe.sampling.sample import STEPS_BETWEEN_TABLE_LOOKS
from stepwatch.probe.stats.memory import GRAPH_TOKEN
from stepwatch.probe.stats.tensors import LARGEST_COPIED_BYTES, OfCopy, measure
from stepwatch.probe.step.live_step import LiveStep

CALLS_WITH_ALL_GENERATORS = 64
"""A model may draw from Python's or NumPy's generator, as for teacher forcing. Each state takes 25 kB."""
CALLS_WITH_CHECKED_OUTPUTS = 128
"""Of one evaluation batch. Generating a long text calls the model for each token."""
CALLS_BEFORE_A_GRAPH = 128
"""A first step that has built none by then is generating, and is not worth recording."""
Begun = tuple[LiveStep, Call, Model | None]


class ForwardPasses:
    def __init__(
        self, shared: Shared, steps: Steps, losses: Losses, exceptions: ExceptionDetector, replicas: Replicas
    ) -> None:
        context = steps.context
        self._shared, self._marks, self._steps, self._tracker = shared, shared.loaders.marks, steps, steps.tracker
        self._models, self._state, self._readings = context.models, context.call_state, context.readings
        self._losses, self._exceptions, self._bad_values = losses, exceptions, steps.gate.bad_values
        self._agreement, self._replicas = context.policy.agreement, replicas
        self._rollouts = Rollouts(steps.tracker, context.call_state)
        self.exposure: Exposure | None = None
        """Of the latest call."""

    def begin(self, callee: Any, args: Args, kwargs: Kwargs, site: Site | None) -> Begun | None:
        self.exposure = None
        if is_tracing():
            return None
        steps, shared = self._steps, self._shared
        is_flat = not kwargs and trees.TENSORS.issuperset(map(type, args))
        skeleton, tensors = (None, args) if is_flat else trees.split((args, kwargs))
        is_module = isinstance(callee, nn.Module)
        model = self._models.see(callee) if is_module else None
        training = callee.training if is_module else None
        # A loss, a metric or a transform belongs to the step that is under way.
        step = (None if model else self._tracker.current) or steps.arrive(callee, tensors, training is False)
        if model:
            self.exposure = model.exposure
            is_plain = training and not (model.has_buffers or model.sliced_tables or step.sample)
            if not is_plain or model.carried.places or shared.injector or self._agreement.has_ranks:
                self._model_called(step, model, callee, tensors)
        elif is_module and self._bad_values.pending:
            self.exposure = exposure_of([callee])
        function = callee if is_module else getattr(callee, "apply", callee)
        # `nn.MSELoss()(a, b)` leaves no other owner, but a model must stay free to go.
        target = weakref.ref(callee) if model and model.parameters else function
        tape, random = steps.tape, None
        if not steps.random.is_torch_enough and model and len(tape.calls) < CALLS_WITH_ALL_GENERATORS:
            random = steps.random.take()
        call = tape.record(
            target, skeleton, kwargs, tensors, site, self._marks, shared.budget, True, training, False, random
        )
        if model and (not (training and call.grad_enabled) or self._tracker.steps >= steps.audit.due_at):
            steps.audit.model_called(step, call, model, callee, tensors, self._tracker.steps)
        if not step.batches and model and model.parameters and not any(tensor.grad_fn for tensor in tensors):
            starts_over = call.grad_enabled and (
                not step.built_graph or id(callee) == step.first_called or _follows_a_move(step, tensors)
            )
            if step.inputs is None or starts_over:
                steps.take_as_batch(step, as_one_value(args, kwargs), call)
        if self.exposure and self.exposure is Exposure.WRITES_OUT and self._bad_values.pending:
            steps.gate.settle(wait=True)
        return step, call, model

    def end(self, begun: Begun, callee: Any, args: Args, result: object) -> None:
        (step, call, model), state = begun, self._state
        results = self._steps.tape.returned(call, result)
        has_graph = call.grad_enabled and any(map(requires_grad, results))
        if model and (model.parameters or not step.called):
            self._model_returned(step, call, model, callee, results, has_graph)
        else:
            if not model:
                self._marks.pass_on(trees.tensors_in(args), results)
            if isinstance(callee, torch_compat.Loss) and len(args) > 1 and isinstance(args[1], Tensor):
                self._losses.saw_loss(args[0], args[1])
        if type(result) is not Tensor:
            self._losses.saw_terms(step, result, not (has_graph or step.built_graph))
        is_evaluation = not (has_graph or step.built_graph)
        if not (is_evaluation or model or step.in_training_mode) and step.batches:
            is_evaluation = self._losses.in_evaluation.evaluates(step)
        is_a_number = is_evaluation and len(results) == 1 and results[0].dim() == 0
        if is_a_number and self._losses.in_evaluation.is_the_loss(callee, model is not None):
            if not step.losses:
                step.note_loss(self._readings.scalar(results[0]), call=call)
                evaluation = self._losses.in_evaluation
                if evaluation.is_on_another_scale(callee) or evaluation.is_one_term(lambda: call.site):
                    step.note_loss_is_not_the_scripts()
            elif has_graph or step.built_graph or self._losses.in_evaluation.trains_on_several_modules:
                # With gradients, the first may have been an attack's.
                step.note_loss_is_not_the_scripts()
        if step.built_graph:
            if state.records_loose_code == self._steps.tape.is_full:
                state.record_loose_code(not self._steps.tape.is_full)
        elif model and step.batches and (source := step.batches[0].source) and not source.feed.training_passes:
            # The first step's graph may be yet to come, as after a teacher's call, or be hidden in a distribution.
            may_train = (call.grad_enabled and call.training) or not (self._tracker.steps or source.feed.evaluates)
            is_short = len(self._steps.tape.calls) < CALLS_BEFORE_A_GRAPH
            state.record_loose_code(state.records_loose_code and bool(may_train) and is_short)
        elif model and not (step.batches or call.grad_enabled):
            self._rollouts.model_returned(step, id(callee), results)
        if self._bad_values.pending and (self.exposure or not (state.records_loose_code or self._readings.may_lag)):
            self._steps.gate.settle(wait=True)

    def failed(self, error: Exception, begun: Begun | None) -> None:
        step, call, model = begun or (None, None, None)
        if step and call and not step.batches:
            # An augmentation or a custom function has come before any model.
            for batch in [each.batch for each in call.operands if isinstance(each, Outside) and each.batch][:1]:
                self._tracker.touched(batch)
        is_trained = call and call.grad_enabled and call.training and model and model.parameters
        if step and step.called and is_trained:
            # What has returned before it, such as a frozen encoder, made the step look like an evaluation.
            self._tracker.call_returned(step, None, True, True)
        # Without gradients and before any training, raising is a common way to leave a forward pass early.
        if torch.is_grad_enabled() or self._tracker.steps:
            self._exceptions.note(error, self._tracker.current, self._steps.tape)
            if step := self._tracker.current:
                # A guard may have noted it under the model's own `no_grad`.
                self._tracker.failed(step)

    def begin_compiled(self, function: Callable[..., Any], args: Args, kwargs: Kwargs, site: Site | None) -> Begun:
        """A compiled function is recorded as one call to the function that it was compiled from."""
        steps, (skeleton, tensors) = self._steps, trees.split((args, kwargs))
        step = steps.arrive(function, tensors)
        target = weakref.ref(function) if isinstance(function, nn.Module) else function
        call = steps.tape.record(target, skeleton, kwargs, tensors, site, self._marks, self._shared.budget)
        if not step.batches and not step.inputs and tensors:
            steps.take_as_batch(step, as_one_value(args, kwargs), call)
        return step, call, None

    def end_compiled(self, begun: Begun, result: object) -> None:
        step, call, _ = begun
        has_graph = any(map(requires_grad, self._steps.tape.returned(call, result))) or step.built_graph
        self._tracker.call_returned(step, None if step.called else id(call.callee()), has_graph, True)

    def switched_to_evaluation(self, module: nn.Module) -> None:
        if (model := self._models.owner(module)) and model.key == id(module):
            model.note_mode_was_set()
        step = self._tracker.current
        if not (step and step.built_graph and not step.backwards):
            self._state.record_loose_code(False)
            if step and step.backwards and not step.updated:
                # It may take a metric between the parts of one batch.
                step.note_unrecorded_code()
            if self._bad_values.pending and not self._readings.may_lag:
                self._steps.gate.settle(wait=True)

    def _model_called(self, step: LiveStep, model: Model, module: nn.Module, tensors: Any) -> None:
        grad_enabled = torch.is_grad_enabled()
        if self._shared.injector:
            self._shared.injector.before_model(model, step)
        if self._agreement.has_ranks and grad_enabled:
            self._replicas.called(module)
        if not self._models.tick and grad_enabled and self._steps.context.policy.recovers:
            self._steps.recovery.before_first_backward(step)
        if model.has_buffers and module.training:
            step.save_buffers(model)
        if model.carried.places:
            step.save_attributes(model, module, may_skip=self._steps.context.policy.skips)
        if not (grad_enabled or module.training):
            if model.is_learning:
                self._losses.in_evaluation.evaluation_begins()
            model.note_evaluation()
        elif model.sliced_tables and self._tracker.steps % STEPS_BETWEEN_TABLE_LOOKS == 0:
            self._steps.sample_of(step).note_sliced_tables(model.sliced_tables, tensors)
        if step.sample and step.sample.layers and grad_enabled:
            self._state.observe(step.sample.layers)

    def _model_returned(
        self, step: LiveStep, call: Call, model: Model, module: nn.Module, results: list[Tensor], has_graph: bool
    ) -> None:
        is_new, had_graph = id(module) not in step.called, step.built_graph
        # Where a network is called in pieces, its output is the last piece's. A teacher's does not count.
        is_the_output = not step.backwards and ((is_new and has_graph == had_graph) or has_graph > had_graph)
        to_pin = module if has_graph and not step.backwards and (is_new or not had_graph) else None
        is_again = not (is_new or has_graph or had_graph) and _evaluates_again(step, module)
        if (is_the_output or is_again) and (floats := [*filter(Tensor.is_floating_point, results)]):
            output = floats[0] if len(floats) == 1 else next(filter(Tensor.dim, floats), floats[0])
            copy = bytes_of(output, LARGEST_COPIED_BYTES)
            taken = OfCopy(copy, output.dtype) if copy else measure(output, self._readings)
            if is_again:
                step.note_later_output(taken, call)
            else:
                step.note_model(to_pin, taken, call)
        elif to_pin is not None:
            step.note_model(to_pin, None, None)
        if has_graph:
            if module.training and not model.is_learning:
                model.note_learning()
            elif model.was_left_in_eval_mode and (is_new or not had_graph):
                step.note_oddity(inventory.in_eval_mode(model, self._models))
            if (node := next(filter(requires_grad, results)).grad_fn) is not None:
                node.metadata["stepwatch"] = GRAPH_TOKEN  # type: ignore[index]
            if step.sample and step.sample.layers:
                step.sample.layers.module_returned(module, results)
        elif not step.built_graph:
            self._losses.in_evaluation.model_returned(step, module, results)
        self._tracker.call_returned(step, id(module), has_graph, module.training)
        if self._exceptions.failure:
            self._exceptions.resumed(training=False)


def _evaluates_again(step: LiveStep, module: nn.Module) -> bool:
    is_checked = bool(step.batches) and len(step.tape.calls) <= CALLS_WITH_CHECKED_OUTPUTS
    return is_checked and step.output_call is not None and step.output_call.callee() is module


def _follows_a_move(step: LiveStep, tensors: Sequence[Tensor]) -> bool:
    """An agent may choose its action with gradients on, for one row, before it trains on a batch of many."""
    shapes = step.inputs.shapes if step.inputs else ()
    if not (shapes and shapes[0] and shapes[0][0] == 1 and tensors) or torch_compat.is_nested(tensors[0]):
        return False
    return tensors[0].dim() > 1 and len(tensors[0]) > 1
