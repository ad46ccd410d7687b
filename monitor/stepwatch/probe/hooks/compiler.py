"""Sees a compiled function being called. Dynamo switches itself on and off around each, whenever it was compiled."""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import Any, NamedTuple

from stepwatch.probe.core.forward_passes import Begun
from stepwatch.probe.core.probe import Probe
from stepwatch.probe.hooks.threads import Threads
from stepwatch.probe.runtime import sites, torch_compat
from stepwatch.probe.runtime.call_state import BACKWARD, COMPILED, Activity, Observer
from stepwatch.probe.runtime.containment import contain, contained
from stepwatch.probe.runtime.patches import Patches
from stepwatch.probe.runtime.torch_compat import compiled_call


class _Call(NamedTuple):
    probe: Probe
    before: Activity | None
    observer: Observer | None
    begun: Begun | None


class _Here(threading.local):
    frame: FrameType | None = None
    call: _Call | None = None


def hook_compiler(patches: Patches, threads: Threads, eval_frame: Any) -> None:
    name = next((name for name in torch_compat.COMPILER_SWITCHES if name in vars(eval_frame)), None)
    if name is None:
        return
    switch, here = vars(eval_frame)[name], _Here()

    def switching(callback: object) -> Any:
        frame, call = sys._getframe(1), here.call
        try:
            if here.frame is frame:
                here.frame = here.call = None
                compiled_call.note(False)
                if call:
                    _leave(call, frame)
            elif not here.frame and callback is not None and frame.f_code.co_name in torch_compat.COMPILED_CALLERS:
                here.frame = frame
                compiled_call.note(True)
                here.call = _enter(probe, frame) if (probe := threads.here.probe) else None
        except Exception as error:
            contain(error, "recording a compiled call")
        return switch(callback)

    def hook(*_: object, **__: object) -> None:
        if vars(eval_frame)[name] is switch:
            patches.replace(eval_frame, name, switching)

    # Every optimizer's zero_grad passes the switch too, so a script that compiles nothing is spared.
    if torch_compat.may_have_compiled(eval_frame):
        hook()
    else:
        patches.after(eval_frame.OptimizeContext, "__init__", hook)


def _enter(probe: Probe, frame: FrameType) -> _Call:
    state, begun = probe.state, None
    observer, before = state.observer, state.enter(BACKWARD if state.within is BACKWARD else COMPILED)
    state.observe(None)
    with contained("recording a compiled call"):
        if before is None and not torch_compat.is_tracing():
            given = frame.f_locals
            begun = probe.forward.begin_compiled(given["fn"], given["args"], given["kwargs"], sites.here())
    return _Call(probe, before, observer, begun)


def _leave(call: _Call, frame: FrameType) -> None:
    try:
        if call.begun and "result" in (given := frame.f_locals):
            call.probe.forward.end_compiled(call.begun, given["result"])
    finally:
        call.probe.state.observe(call.observer)
        call.probe.state.leave(call.before, call.probe.bad_values.pending)
