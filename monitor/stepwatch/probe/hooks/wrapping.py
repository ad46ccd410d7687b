"""What the wrappers around torch's functions have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ClassMethodDescriptorType
from typing import Any

from stepwatch.probe.core.probe import Probe
from stepwatch.probe.core.shared import Args, Kwargs
from stepwatch.probe.diagnosis.side_effects.stand_ins import Abort
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.call_state import UNRECORDED
from stepwatch.probe.runtime.containment import contain
from stepwatch.probe.runtime.patches import Patches

Function = Callable[..., Any]


def install(patches: Patches, owner: Any, name: str, wrapper: Function, *, with_callees: bool = True) -> None:
    """Inside a compiled region, Dynamo would otherwise compile the wrapper's frame, and those that it calls."""
    before = vars(owner)[name]
    wrapper = torch_compat.hidden_from_compiler(wrapper, with_callees=with_callees)
    functools.update_wrapper(wrapper, getattr(before, "__func__", before))
    kind = classmethod if isinstance(before, ClassMethodDescriptorType) else type(before)
    patches.replace(owner, name, kind(wrapper) if kind in (classmethod, staticmethod) else wrapper)


def unrecorded(probe: Probe | None, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """For a call that is no part of any loss."""
    if probe is None or probe.state.within:
        return function(*args, **kwargs)
    try:
        probe.state.enter(UNRECORDED)
    except Exception as error:
        contain(error, "leaving a call out")
    try:
        return function(*args, **kwargs)
    finally:
        try:
            probe.state.leave(None, probe.bad_values.pending)
        except Exception as error:
            contain(error, "leaving a call out")


def refusal_to_rerun(deed: str) -> Abort:
    return Abort(f"the step {deed} inside a module")
