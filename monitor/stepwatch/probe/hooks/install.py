"""Patches torch so that the probe hears of every fetch, forward pass, backward pass and update.

Nothing is attached to the user's own objects, so models pickle, copy and compile as before.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from stepwatch.probe.hooks import fetch, forward, update
from stepwatch.probe.hooks.backward import BackwardEvents
from stepwatch.probe.runtime import sites, torch_compat
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.runtime.patches import Patches
from stepwatch.probe.step.probe import Args, Kwargs, Probe
from stepwatch.probe.step.recorder import Observer
from stepwatch.text.explanation import say

Function = Callable[..., Any]
is_compiling = torch_compat.is_compiling


class _CompiledCall(NamedTuple):
    frame: FrameType
    at_top_level: bool
    begun: forward.Begun | None
    observer: Observer | None


@functools.cache
def _say_what_is_off() -> None:
    if notice := torch_compat.notice():
        say(notice)


class Hooks:
    def __init__(self, probe: Probe, in_loader_worker: Callable[[], None]) -> None:
        self._probe, self._in_loader_worker = probe, in_loader_worker
        self._patches = Patches()
        self._installed = False
        self._compiled_call: _CompiledCall | None = None

    def install(self) -> None:
        self._installed = True
        _say_what_is_off()
        self._hook_forward()
        backward = BackwardEvents(self._probe)
        self._hook_backward(backward)
        self._hook_updates(backward)
        if torch_compat.Feature.LOADERS not in torch_compat.missing:
            self._hook_loaders()
        self._hook_process_group()
        self._probe.guards.install()
        self._patches.once_imported(torch_compat.COMPILER_MODULE, self._hook_compiler)

    def remove(self) -> None:
        self._installed = self._probe.recorder.wanted = self._probe.recorder.has_unread_repairs = False
        torch_compat.remove_function_mode(self._probe.recorder)
        # A wrapper that someone has kept, or wrapped again, passes calls straight on from now.
        self._probe.thread.give_up()
        self._probe.recorder.inside = True
        self._probe.guards.remove()
        self._patches.remove()

    def _patch(self, owner: Any, name: str, wrapper: Function, kind: Callable[[Function], Any] | None = None) -> None:
        before = vars(owner)[name]
        functools.update_wrapper(wrapper, getattr(before, "__func__", before))
        self._patches.replace(owner, name, kind(wrapper) if kind else wrapper)

    def _around(self, owner: Any, name: str, handle: Callable[[Function, Args, Kwargs], Any]) -> None:
        original = getattr(owner, name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not self._installed:
                return original(*args, **kwargs)
            return handle(original, args, kwargs)

        self._patch(owner, name, torch_compat.hidden_from_compiler(wrapper, with_callees=True))

    def _hook_forward(self) -> None:
        probe, recorder, thread = self._probe, self._probe.recorder, self._probe.thread
        call_module = nn.Module.__call__
        direct_call = torch_compat.direct_call(call_module)
        apply_function: Any = getattr(torch.autograd.Function.apply, "__func__", None)

        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return call_module(module, *args, **kwargs)
            if not recorder.inside and (get_ident() == thread.ident or forward.called_elsewhere(probe, module)):
                return forward.call(probe, call_module, module, args, kwargs)
            # Modules may nest as deeply as the stack allows, so from here on this frame must be the only one added.
            if (observer := recorder.observer) is None or get_ident() != thread.ident:
                return direct_call(module)(*args, **kwargs)
            observer.module_called(module)
            result = direct_call(module)(*args, **kwargs)
            observer.module_returned(module, result)
            return result

        def apply(function: type, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or recorder.inside or not recorder.wanted or not probe.on_training_thread:
                return apply_function(function, *args, **kwargs)
            return forward.call(probe, apply_function, function, args, kwargs)

        def train(original: Function, args: Args, kwargs: Kwargs) -> Any:
            if not (args[1] if len(args) > 1 else kwargs.get("mode", True)):
                forward.switched_to_evaluation(probe)
            return original(*args, **kwargs)

        for function in (__call__, apply, vars(Probe)["on_training_thread"].fget):
            torch_compat.hidden_from_compiler(function, with_callees=False)
        self._patch(nn.Module, "__call__", __call__)
        if apply_function:
            self._patch(torch.autograd.Function, "apply", apply, classmethod)
        self._around(nn.Module, "train", train)

    def _hook_backward(self, events: BackwardEvents) -> None:
        def scale(original: Function, args: Args, kwargs: Kwargs) -> Any:
            scaled = original(*args, **kwargs)
            loss = args[1] if len(args) > 1 else kwargs.get("outputs")
            if self._probe.on_training_thread:
                self._probe.aside("reading the loss scale", events.scaling, args[0], loss)
            return scaled

        def hook_saved_tensors(original: Function, args: Args, kwargs: Kwargs) -> Any:
            torch_compat.may_have_unpack_hooks |= not self._probe.recorder.rerunning
            return original(*args, **kwargs)

        if not torch_compat.SHOWS_UNPACK_HOOKS:
            self._around(torch.autograd.graph.saved_tensors_hooks, "__enter__", hook_saved_tensors)
        self._around(Tensor, "backward", events.backward)
        self._around(torch.autograd, "backward", events.backward)
        self._around(torch_compat.GradScaler, "scale", scale)

    def _hook_updates(self, backward: BackwardEvents) -> None:
        probe = self._probe

        def before_step(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
            if is_compiling():
                return None
            backward.before_update(optimizer)
            return update.before_step(probe, optimizer, args, kwargs)

        def after_step(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
            if not is_compiling():
                update.after_step(probe, optimizer)

        hooks = (torch_compat.hidden_from_compiler(hook, with_callees=True) for hook in (before_step, after_step))
        torch_compat.hook_every_update(self._patches, *hooks)
        self._around(Optimizer, "zero_grad", functools.partial(update.zero_grad, probe))
        self._around(nn.Module, "zero_grad", functools.partial(update.zero_grad, probe))
        self._around(torch_compat.GradScaler, "step", functools.partial(update.scaler_step, probe))
        # These touch every parameter, and none of it belongs to the loss.
        self._around(torch_compat.GradScaler, "unscale_", probe.unrecorded)
        self._around(torch_compat.GradScaler, "update", probe.unrecorded)
        self._around(nn.utils, "clip_grad_norm_", probe.unrecorded)

    def _hook_loaders(self) -> None:
        probe, base = self._probe, torch_compat.LoaderIterator
        create_fetcher: Function = torch_compat.DatasetKind.create_fetcher

        def begin(original: Function, args: Args, kwargs: Kwargs) -> Any:
            with contained("following a loader"):
                probe.loaders.began(args[1] if len(args) > 1 else kwargs["loader"], args[0])
            frame = sys._getframe(2)
            call = sites.caller_at(
                sites.Site(frame.f_code.co_filename, frame.f_lineno), frame.f_globals.get("__name__")
            )
            return probe.unrecorded(call, (original, args, kwargs), {})

        def next_index(original: Function, args: Args, kwargs: Kwargs) -> Any:
            keys = original(*args, **kwargs)
            with contained("following a loader"):
                probe.loaders.requested(args[0], keys)
            return keys

        def fetcher(*args: Any, **kwargs: Any) -> Any:
            # A spawned worker imports the script again, and with it the probe.
            if get_worker_info() is not None:
                self._in_loader_worker()
            return create_fetcher(*args, **kwargs)

        self._around(base, "__init__", begin)
        self._around(torch_compat.WorkersIterator, torch_compat.RESET, begin)
        self._around(base, torch_compat.NEXT_INDEX, next_index)
        self._around(base, "__next__", functools.partial(fetch.fetch, probe))
        self._patch(torch_compat.DatasetKind, "create_fetcher", fetcher, staticmethod)

    def _hook_process_group(self) -> None:
        def destroy(original: Function, args: Args, kwargs: Kwargs) -> Any:
            self._probe.aside("reporting an error", self._probe.leaving_the_group, sys.exc_info()[1])
            return original(*args, **kwargs)

        if torch.distributed.is_available():
            self._around(torch.distributed, "destroy_process_group", destroy)

    def _hook_compiler(self, eval_frame: Any) -> None:
        """Dynamo switches itself on and off around every compiled call, whenever the function was compiled."""
        name = next((name for name in torch_compat.COMPILER_SWITCHES if name in vars(eval_frame)), None)
        if not self._installed or name is None:
            return
        switch = vars(eval_frame)[name]

        def switching(callback: object) -> Any:
            frame = sys._getframe(1)
            if self._compiled_call:
                if self._compiled_call.frame is frame:
                    self._leave_compiled(self._compiled_call)
            elif callback is not None and frame.f_code.co_name in torch_compat.COMPILED_CALLERS:
                self._enter_compiled(frame)
            return switch(callback)

        self._patches.replace(eval_frame, name, switching)

    def _enter_compiled(self, frame: FrameType) -> None:
        probe, recorder = self._probe, self._probe.recorder
        if not probe.on_training_thread:
            return
        at_top_level, begun, probe.in_compiled_call = recorder.at_top_level, None, True
        if at_top_level:
            recorder.enter()
            with contained("recording a compiled call"):
                given = frame.f_locals
                if not torch_compat.is_tracing():
                    begun = forward.begin_compiled(probe, given["fn"], given["args"], given["kwargs"])
        self._compiled_call, recorder.observer = _CompiledCall(frame, at_top_level, begun, recorder.observer), None

    def _leave_compiled(self, call: _CompiledCall) -> None:
        self._compiled_call, self._probe.recorder.observer, self._probe.in_compiled_call = None, call.observer, False
        if call.at_top_level:
            with contained("recording a compiled call"):
                given = call.frame.f_locals
                if call.begun and "result" in given:
                    forward.end_compiled(self._probe, call.begun, given["result"])
            self._probe.recorder.leave()
