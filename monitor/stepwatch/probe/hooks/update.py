"""The optimizer's step: the last moment at which the weights are unharmed, and the step's one wait."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from stepwatch.probe.capture.models import parameters_of
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.sampling import reach
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.probe.step.probe import Args, Kwargs, Probe

_NUMBERS = (int, float)


def zero_grad(probe: Probe, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    if not probe.on_training_thread:
        return run(*args, **kwargs)
    if probe.policy.agreement.is_open:
        probe.aside("checking a discarded update", _check_discarded, probe, args[0])
        probe.raise_if_asked()
    with contained("noting zero_grad"):
        if isinstance(args[0], Optimizer):
            probe.models.see_optimizer(args[0])
        if probe.policy.sees_updates is None and probe.steps.trained_last and not probe.steps.trained_last.updated:
            probe.policy.update_was_missed()
        probe.steps.values.gradients_cleared()
        probe.steps.habits.uncleared.cleared(args[0])
    return probe.unrecorded(run, args, kwargs)


def scaler_step(probe: Probe, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """On an overflow the scaler never calls the optimizer, so the optimizer's own hook would not do."""
    if not probe.on_training_thread or torch_compat.is_tracing():
        return run(*args, **kwargs)
    probe.aside("checking before the update", _check, probe, args[1] if len(args) > 1 else kwargs.get("optimizer"))
    probe.raise_if_asked()
    result = probe.unrecorded(run, args, kwargs)
    probe.policy.update_is_over()
    return result


def before_step(probe: Probe, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    probe.refuse_in_rerun("updates weights")
    if probe.in_backward or not probe.on_training_thread or torch_compat.is_tracing():
        return None
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        _check_and_act(probe, optimizer)
        return None
    with contained("noting an optimizer"):
        probe.models.see_optimizer(optimizer)
    probe.in_line_search = False

    # The gradients do not exist until the closure has run.
    def checked_closure(*given: Any, **named: Any) -> Any:
        probe.in_update = False
        if probe.recorder.at_top_level:
            probe.recorder.leave()
        loss = closure(*given, **named)
        if not probe.in_line_search:
            _check_and_act(probe, optimizer)
        probe.in_line_search = isinstance(optimizer, LBFGS)
        return loss

    if "closure" in kwargs:
        return args, kwargs | {"closure": checked_closure}
    return (args[0], checked_closure, *args[2:]), kwargs


def after_step(probe: Probe, optimizer: Optimizer) -> None:
    if not probe.in_backward and probe.on_training_thread and not torch_compat.is_tracing():
        probe.in_line_search = probe.in_update = False
        probe.aside("checking after the update", _check_afterwards, probe, optimizer)
        probe.raise_if_asked()


def note_learning_rate(probe: Probe, step: LiveStep, optimizer: Optimizer) -> None:
    rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
    if not step.updated and isinstance(rate, _NUMBERS):
        step.learning_rate = float(rate)
    elif not step.updated and isinstance(rate, Tensor):
        step.learning_rate = probe.readings.scalar(rate)


def _check(probe: Probe, optimizer: Optimizer) -> None:
    steps = probe.steps
    probe.director.before_update(optimizer)
    probe.models.see_optimizer(optimizer)
    probe.policy.sees_updates = True
    if probe.policy.agreement.is_open:
        probe.policy.agreement.before_update(optimizer)
    if steps.values.pending or steps.errors.pending or probe.policy.agreement.is_open:
        if steps.trained_last:
            note_learning_rate(probe, steps.trained_last, optimizer)
        steps.settle()
    steps.values.before_update(optimizer)
    if (step := steps.trained_last) and step.graph and step.graph.leaves and not step.updated:
        step.weights_before = reach.weight_sample(optimizer)


def _check_discarded(probe: Probe, owner: Optimizer | nn.Module) -> None:
    """This rank's script passes over the update. Another rank's may be about to apply the same gradients."""
    if probe.steps.values.are_all_cleared(parameters_of(owner) if isinstance(owner, Optimizer) else owner.parameters()):
        probe.steps.settle()
        probe.steps.values.decide(harmful=False)
        probe.policy.update_is_over()


def _check_and_act(probe: Probe, optimizer: Optimizer) -> None:
    recorder = probe.recorder
    # The recorder stays off, but is not left `inside`: if step() raises, no hook would leave again.
    torch_compat.remove_function_mode(recorder)
    was_inside, recorder.inside = recorder.inside, True
    try:
        with contained("checking before the update"):
            _check(probe, optimizer)
            if not probe.policy.interruption:
                probe.policy.before_step(optimizer)
    finally:
        recorder.inside = was_inside
    probe.raise_if_asked()
    probe.in_update = True


def _check_afterwards(probe: Probe, optimizer: Optimizer) -> None:
    if step := probe.steps.trained_last:
        note_learning_rate(probe, step, optimizer)
        if step.weights_before is not None:
            step.update_ratio, step.weights_before = (
                reach.update_ratio(step.weights_before, optimizer, probe.readings),
                None,
            )
        probe.steps.habits.uncleared.after_update(optimizer, step)
        probe.steps.habits.idle_updates.after_update(optimizer, step)
        if probe.policy.agreement.has_ranks:
            probe.steps.replicas.after_update(optimizer, step.number)
        step.count_update()
        probe.steps.state.after_update(optimizer, step)
        probe.steps.settle_if_free()
