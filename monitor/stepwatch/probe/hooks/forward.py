"""A top-level call that is recorded as a whole: a module, a custom autograd function or a compiled function."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn

from stepwatch.probe.capture.batches import as_one_value
from stepwatch.probe.capture.host_reads import Exposure, exposure_of
from stepwatch.probe.capture.models import Model
from stepwatch.probe.capture.tape import Call
from stepwatch.probe.runtime import sites, torch_compat, trees
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.sampling import reach
from stepwatch.probe.sampling.autograd_graph import HeldGraph
from stepwatch.probe.stats.tensors import measure
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.probe.step.probe import Args, Kwargs, Probe
from stepwatch.probe.step.training_thread import Claim

_FRAMES_OF_OURS = 50
"""Room for a guard or a measurement beneath the deepest frame of a model."""
_requires_grad = operator.attrgetter("requires_grad")


class Begun(Struct):
    step: LiveStep
    call: Call
    model: Model | None = None


def call(probe: Probe, run: Callable[..., Any], callee: Any, args: Args, kwargs: Kwargs) -> Any:
    if torch_compat.is_tracing():
        return probe.unrecorded(run, (callee, *args), kwargs)
    probe.recorder.enter()
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + _FRAMES_OF_OURS)
    try:
        begun = None
        with contained("beginning a forward pass"):
            args, kwargs = probe.director.arguments_for(callee, args, kwargs)
            begun = _begin(probe, callee, args, kwargs, sites.here(beyond=3))
        if probe.policy.interruption:
            probe.raise_if_asked()
        if probe.exposure is Exposure.WRITES_OUT:
            probe.refuse_repairs()
        try:
            result = run(callee, *args, **kwargs)
        except Exception as error:
            # Without gradients and before any training, raising is a common way to leave a forward pass early.
            if torch.is_grad_enabled() or probe.steps.boundaries.steps:
                probe.failed(error)
            raise
        if begun:
            with contained("ending a forward pass"):
                _end(probe, begun, callee, args, result)
        if probe.recorder.has_unread_repairs and (
            probe.exposure or not (probe.recorder.wanted or probe.readings.may_lag())
        ):
            probe.refuse_repairs()
        return result
    finally:
        if sys.getrecursionlimit() == limit + _FRAMES_OF_OURS:
            sys.setrecursionlimit(limit)
        probe.recorder.observer, probe.exposure, probe.in_update = None, Exposure.NONE, False
        probe.recorder.leave()


def called_elsewhere(probe: Probe, module: nn.Module) -> bool:
    """A top-level call on a thread that is not the watched one. Returns whether it is from now on."""
    with contained("following another thread"):
        torch_compat.remove_function_mode(probe.recorder)
        if not torch_compat.is_tracing() and (first := next(module.parameters(), None)) is not None:
            learns = torch.is_grad_enabled() and module.training and first.requires_grad
            return probe.claim_thread(Claim.BEGINS if learns else Claim.NONE)
    return False


def begin_compiled(probe: Probe, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Begun:
    """A compiled function is recorded as one call to the function that it was compiled from."""
    arguments, tensors = trees.split_call(args, kwargs)
    step = probe.steps.arrive(function, tensors)
    weakly = isinstance(function, nn.Module)
    begun = Begun(step, probe.recorder.begin(function, arguments, tensors, sites.here(), weakly=weakly))
    if not step.batches and not step.inputs and tensors:
        _take_as_batch(probe, begun, args, kwargs)
    return begun


def end_compiled(probe: Probe, begun: Begun, result: object) -> None:
    step = begun.step
    step.built_graph |= any(tensor.requires_grad for tensor in probe.recorder.finish(begun.call, result))
    step.in_training_mode |= step.built_graph
    if not step.called:
        step.called[id(begun.call.callee())] = None


def switched_to_evaluation(probe: Probe) -> None:
    step = probe.steps.current
    if probe.recorder.at_top_level and not (step and step.built_graph and not step.backwards):
        probe.recorder.wanted = False
        probe.unrecorded(bool if probe.readings.may_lag() else probe.refuse_repairs, (), {})


def _begin(probe: Probe, callee: Any, args: Args, kwargs: Kwargs, site: sites.Site | None) -> Begun:
    arguments, tensors = trees.split_call(args, kwargs)
    is_module = isinstance(callee, nn.Module)
    model = probe.models.see(callee) if is_module else None
    # A loss, a metric or a transform belongs to the step that is under way.
    step = probe.steps.arrive(callee, tensors) if model or not probe.steps.current else probe.steps.current
    if model:
        probe.director.before_model(model, step)
        probe.exposure = model.exposure
        if probe.policy.agreement.has_ranks and torch.is_grad_enabled():
            probe.steps.replicas.called(callee)
        if callee.training and model.has_buffers:
            step.save_buffers(model)
        if not torch.is_grad_enabled() and not callee.training:
            probe.steps.habits.eval_mode.evaluated(model)
        elif model.sliced_tables and probe.steps.boundaries.steps % reach.STEPS_BETWEEN_LOOKS == 0:
            reach.note_sliced_tables(step, model.sliced_tables, tensors)
        if step.layers and torch.is_grad_enabled():
            probe.recorder.observer = step.layers
    elif is_module and probe.recorder.has_unread_repairs:
        probe.exposure = exposure_of([callee])
    # `nn.MSELoss()(a, b)` leaves no other owner, but a model must stay free to go.
    weakly = bool(model and model.parameters)
    recorded = probe.recorder.begin(callee if is_module else callee.apply, arguments, tensors, site, weakly=weakly)
    recorded.training = getattr(callee, "training", None) if is_module else None
    begun = Begun(step, recorded, model)
    if model and model.parameters and not step.batches and not any(tensor.grad_fn for tensor in tensors):
        starts_over = torch.is_grad_enabled() and (not step.built_graph or id(callee) == step.first_called)
        if step.inputs is None or starts_over:
            _take_as_batch(probe, begun, args, kwargs)
    return begun


def _take_as_batch(probe: Probe, begun: Begun, args: Args, kwargs: Kwargs) -> None:
    step = begun.step
    step.inputs, step.inputs_call = probe.loaders.inputs_as_batch(as_one_value(args, kwargs)), begun.call
    if begun.call.grad_enabled:
        probe.steps.measure(step, step.inputs)


def _end(probe: Probe, begun: Begun, callee: Any, args: Args, result: object) -> None:
    step, recorded, model = begun.step, begun.call, begun.model
    results = probe.recorder.finish(recorded, result)
    has_graph = recorded.grad_enabled and any(map(_requires_grad, results))
    if model and (model.parameters or not step.called):
        _model_returned(probe, begun, callee, results, has_graph)
    elif not model:
        probe.recorder.follow_batch(trees.tensors_in(args), results)
    if isinstance(callee, torch_compat.Loss) and len(args) > 1 and isinstance(args[1], Tensor):
        probe.ops.saw_loss(args[0], args[1])
    is_scalar = len(results) == 1 and results[0].dim() == 0
    if is_scalar and not (has_graph or step.built_graph or step.losses) and "loss" in type(callee).__name__.lower():
        loss = probe.readings.scalar(results[0])
        step.losses, step.loss_call = [loss] if loss else [], recorded
    source = step.batches[0].source if step.batches else None
    if step.built_graph:
        probe.recorder.wanted = True
    elif model and source and not source.feed.trains:
        probe.recorder.wanted = False


def _model_returned(probe: Probe, begun: Begun, module: nn.Module, results: list[Tensor], has_graph: bool) -> None:
    step = begun.step
    is_new = id(module) not in step.called
    step.called[id(module)] = None
    # Where a network is called in pieces, its output is the last piece's. A teacher's does not count.
    is_the_output = not step.backwards and ((is_new and has_graph == step.built_graph) or has_graph > step.built_graph)
    if is_the_output and (floats := [*filter(Tensor.is_floating_point, results)]):
        output = next(filter(Tensor.dim, floats), floats[0])
        step.output, step.output_call = measure(output, probe.readings), begun.call
    if has_graph and not step.backwards and (is_new or not step.built_graph):
        step.pinned.append(module)
    if has_graph and begun.model:
        step.modes[begun.model] = step.modes.get(begun.model, False) or module.training
        HeldGraph(next(filter(_requires_grad, results)))
    step.built_graph |= has_graph
    step.in_training_mode |= has_graph and module.training
    if step.layers and has_graph and not torch_compat.children_of(module):
        step.layers.note_output(module, results)
    probe.steps.errors.resumed(training=False)
