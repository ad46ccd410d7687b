"""Wraps the update, the clearing of gradients, and what scales or clips them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer

from stepwatch.probe.core.probe import Probe
from stepwatch.probe.core.shared import Args, Kwargs
from stepwatch.probe.core.updates import Updates
from stepwatch.probe.hooks.threads import Threads
from stepwatch.probe.hooks.wrapping import Function, install, refusal_to_rerun, unrecorded
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.call_state import BACKWARD, UNRECORDED
from stepwatch.probe.runtime.containment import contain, contained
from stepwatch.probe.runtime.patches import Patches
from stepwatch.probe.runtime.torch_compat import GradScaler, is_compiling, is_tracing
from stepwatch.rules import NONFINITE


def hook_updates(patches: Patches, threads: Threads) -> None:
    step_scaler = GradScaler.step

    def before_step(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        if is_compiling() or (probe := threads.here.probe) is None or probe.state.within is BACKWARD:
            return None
        if probe.state.rerunning:
            raise refusal_to_rerun("updates weights")
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if callable(closure):
            checked = _checked(probe, optimizer, closure)
            return (
                (args, kwargs | {"closure": checked})
                if "closure" in kwargs
                else ((args[0], checked, *args[2:]), kwargs)
            )
        try:
            if probe.backward.has_run and not probe.policy.interruption and probe.updates.begin_if_routine(optimizer):
                return None
        except Exception as error:
            contain(error, "checking before the update")
        # One that is not torch's may fail on a missing gradient, or move the weights without one.
        if _before_update(probe, optimizer) and not torch_compat.has_torchs_step(optimizer):
            probe.aside("dropping an update", torch_compat.leave_out_own_step, optimizer)
        return None

    def after_step(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
        if is_compiling() or (probe := threads.here.probe) is None or (before := probe.state.within) is BACKWARD:
            return
        try:
            try:
                if not probe.state.in_update:
                    probe.state.enter(UNRECORDED)
                if probe.backward.in_line_search:
                    probe.backward.note_line_search(False)
                probe.updates.after(optimizer)
                if probe.policy.withheld.taken:
                    probe.policy.withheld.give_back_zeros()
            finally:
                probe.state.leave(before, probe.bad_values.pending)
        except Exception as error:
            contain(error, "checking after the update")
        if probe.policy.interruption:
            raise probe.policy.take_interruption()

    def scaler_step(scaler: object, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """On an overflow the scaler never calls the optimizer, so the optimizer's own hook would not do."""
        if is_compiling() or (probe := threads.here.probe) is None or is_tracing():
            return step_scaler(scaler, optimizer, *args, **kwargs)
        probe.aside("checking before the update", lambda: probe.updates.before(optimizer, scaler))
        if probe.policy.interruption:
            raise probe.policy.take_interruption()
        result = unrecorded(probe, step_scaler, (scaler, optimizer, *args), kwargs)
        probe.policy.update_is_over()
        return result

    hooks = (torch_compat.hidden_from_compiler(hook, with_callees=True) for hook in (before_step, after_step))
    torch_compat.hook_every_update(patches, *hooks)
    install(patches, GradScaler, "step", scaler_step)
    for owner in (Optimizer, nn.Module):
        install(patches, owner, "zero_grad", _clearing(owner.zero_grad, threads))
    # These touch every parameter, and none of it belongs to the loss.
    install(patches, GradScaler, "update", _left_out(GradScaler.update, threads))
    install(patches, GradScaler, "unscale_", _left_out(GradScaler.unscale_, threads, Updates.gradients_unscaled))
    install(patches, nn.utils, "clip_grad_norm_", _clipping(nn.utils.clip_grad_norm_, threads))


def _before_update(probe: Probe, optimizer: Optimizer) -> bool:
    """Returns whether the update has been dropped."""
    before, is_dropped = probe.state.within, False
    try:
        try:
            probe.state.enter(UNRECORDED)
            if not is_tracing():
                if not probe.backward.has_run:
                    probe.backward.stand_in_for(optimizer)
                is_dropped = probe.updates.before(optimizer)
        finally:
            probe.state.leave_for_update(before)
    except Exception as error:
        contain(error, "checking before the update")
    if probe.policy.interruption:
        raise probe.policy.take_interruption()
    return is_dropped


def _checked(probe: Probe, optimizer: Optimizer, closure: Function) -> Function:
    """The gradients do not exist until the closure has run."""
    probe.aside("noting an optimizer", probe.models.see_optimizer, optimizer)
    probe.backward.note_line_search(False)

    def checked_closure(*args: Any, **kwargs: Any) -> Any:
        # Nothing to do, but the mode is on again afterwards.
        probe.aside("running a closure", bool)
        loss = closure(*args, **kwargs)
        if not probe.backward.in_line_search:
            _before_update(probe, optimizer)
        probe.backward.note_line_search(isinstance(optimizer, LBFGS))
        return loss

    return checked_closure


def _clearing(clear: Function, threads: Threads) -> Function:
    def zero_grad(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (probe := threads.here.probe) is None:
            return clear(owner, *args, **kwargs)
        before = probe.state.within
        try:
            try:
                probe.state.enter(before or UNRECORDED)
                probe.updates.gradients_cleared(owner)
            except Exception as error:
                contain(error, "noting zero_grad")
            if probe.policy.interruption:
                raise probe.policy.take_interruption()
            return clear(owner, *args, **kwargs)
        finally:
            try:
                probe.state.leave(before, probe.bad_values.pending)
            except Exception as error:
                contain(error, "noting zero_grad")

    return zero_grad


def _left_out(function: Function, threads: Threads, note: Callable[[Updates], None] | None = None) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return function(*args, **kwargs)
        if (probe := threads.here.probe) and note:
            with contained("noting a scaler's call"):
                note(probe.updates)
        return unrecorded(probe, function, args, kwargs)

    return wrapper


def _clipping(clip: Function, threads: Threads) -> Function:
    def clip_grad_norm_(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (probe := threads.here.probe) is None:
            return clip(*args, **kwargs)
        if (step := probe.tracker.trained_last) and step.loss_scale:
            with contained("noting a clipping"):
                probe.updates.gradients_clipped(args[1] if len(args) > 1 else kwargs.get("max_norm"))
        try:
            return unrecorded(probe, clip, args, kwargs)
        except RuntimeError:
            # Fabric asks for this error by default. It comes before the update can be skipped.
            if not (kwargs.get("error_if_nonfinite") and _will_be_skipped(probe)):
                raise
        return torch.tensor(torch.nan)

    return clip_grad_norm_


def _will_be_skipped(probe: Probe) -> bool:
    """By us or by a scaler, as the backward pass itself has given bad gradients."""
    if not probe.policy.skips or any(map(probe.policy.is_off, NONFINITE)):
        return False
    probe.aside("checking before the update", probe.gate.settle)
    step = probe.tracker.trained_last
    is_watched = step and (step.loss_scale or probe.gate.nonfinite.suspect or probe.policy.is_acting)
    return bool(is_watched and step and step.gradients and step.gradients.suspicious())
