"""What a diagnosis starts from."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass

from stepwatch.probe.capture.models import Models
from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.call_state import CallState
from stepwatch.probe.runtime.torch_compat import forward_hooks_of
from stepwatch.probe.stats.baseline import Usual
from stepwatch.probe.step.live_step import LiveStep


@dataclass
class Scene:
    step: LiveStep
    tape: Tape
    models: Models
    state: CallState
    usual: Callable[[], Usual]
    """What the earlier steps of its phase were like."""
    deadline: float
    calls_own_hooks: bool = False
    """Whether a second run calls the forward hooks that the script has written."""

    def has_own_hooks(self) -> bool:
        modules = (module for model in self.models if (module := model.module()) is not None)
        hooks = (hook for module in modules for member in module.modules() for hook in forward_hooks_of(member))
        return any(map(is_the_scripts, hooks))


def is_the_scripts(hook: object) -> bool:
    """A library's hook may send what it sees to a tracker."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    code = getattr(function if inspect.isroutine(function) else type(function).__call__, "__code__", None)
    return code is not None and sites.is_users(code.co_filename)
