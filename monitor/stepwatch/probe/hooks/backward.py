"""Wraps the backward pass, and the scaling of the loss before it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stepwatch.probe.hooks.threads import Threads
from stepwatch.probe.hooks.wrapping import Function, install, refusal_to_rerun
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.call_state import BACKWARD, CLOSED
from stepwatch.probe.runtime.containment import contain, contained
from stepwatch.probe.runtime.patches import Patches
from stepwatch.probe.runtime.torch_compat import is_compiling


def hook_backward(patches: Patches, threads: Threads) -> None:
    scale_loss, hooks = torch_compat.GradScaler.scale, torch.autograd.graph.saved_tensors_hooks
    enter_hooks = hooks.__enter__

    def scale(scaler: object, outputs: object) -> Any:
        scaled = scale_loss(scaler, outputs)
        if not is_compiling() and (probe := threads.here.probe):
            probe.aside("reading the loss scale", probe.backward.scaling, outputs, torch_compat.loss_scale(scaler))
        return scaled

    def hook_saved_tensors(self: Any) -> None:
        if not (is_compiling() or ((probe := threads.here.probe) and probe.state.rerunning)):
            torch_compat.note_unpack_hooks()
        return enter_hooks(self)

    if not torch_compat.SHOWS_UNPACK_HOOKS:
        install(patches, hooks, "__enter__", hook_saved_tensors)
    install(patches, Tensor, "backward", _wrapped(Tensor.backward, threads))
    install(patches, torch.autograd, "backward", _wrapped(torch.autograd.backward, threads))
    install(patches, torch_compat.GradScaler, "scale", scale)


def _wrapped(run: Function, threads: Threads) -> Function:
    def backward(*args: Any, **kwargs: Any) -> Any:
        probe = None if is_compiling() else threads.here.probe or threads.claim()
        if probe is None or (before := probe.state.within) is BACKWARD or before is CLOSED:
            return run(*args, **kwargs)
        if probe.state.rerunning:
            raise refusal_to_rerun("calls backward")
        policy, begun, records = probe.policy, None, None
        try:
            try:
                probe.state.enter(BACKWARD)
                begun = probe.backward.begin(args, kwargs)
            except Exception as error:
                contain(error, "beginning a backward pass")
            if policy.interruption:
                raise policy.take_interruption()
            try:
                result = run(*args, **kwargs)
            except Exception as error:
                with contained("noting an error"):
                    probe.backward.failed(error, begun, args, kwargs)
                raise
            try:
                if begun:
                    records = probe.backward.end(begun)
            except Exception as error:
                contain(error, "checking the gradients")
            if policy.interruption:
                raise policy.take_interruption()
            return result
        finally:
            try:
                probe.state.leave(before, probe.bad_values.pending, records)
            except Exception as error:
                contain(error, "checking the gradients")

    return backward
