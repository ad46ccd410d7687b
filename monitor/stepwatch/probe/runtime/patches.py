"""The one way to change another library's function, and to take the change back. This module does not import torch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from stepwatch.probe.runtime.containment import contained
from stepwatch.text.explanation import say

Function = Callable[..., Any]
_missing: set[str] = set()


class Patches:
    def __init__(self, applies: Callable[[], bool] = lambda: True) -> None:
        """A call for which `applies` says no goes straight to the original."""
        self._undo: list[Callable[[], object]] = []
        self._applies = applies
        self._active = True

    def applies(self) -> bool:
        """For a hook that a library calls without any patch, and that must keep to the same rule."""
        return self._active and self._applies()

    def around(self, owner: Any, name: str, handle: Function) -> None:
        """Have `handle(original, *args, **kwargs)` stand in for a function. One that this version lacks is left out."""
        original = vars(owner).get(name)
        if original is None:
            if name not in _missing:
                _missing.add(name)
                say(f"stepwatch: this version of {owner.__name__} has no {name}, so calls to it are not followed")
            return

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # Someone may have kept the wrapper, or wrapped it again.
            return handle(original, *args, **kwargs) if self._active and self._applies() else original(*args, **kwargs)

        if isinstance(owner, ModuleType):
            # So that it pickles, by the name under which it is found: `os._exit` calls itself `posix._exit`.
            wrapper.__module__ = owner.__name__
        self.replace(owner, name, wrapper)

    def replace(self, owner: Any, name: str, value: object) -> None:
        """It is not taken back if someone has replaced it again, since their change would go with it."""
        before = vars(owner)[name]
        setattr(owner, name, value)
        self.on_removal(lambda: setattr(owner, name, before) if vars(owner).get(name) is value else None)

    def before(self, owner: Any, name: str, note: Function) -> None:
        """Have `note` called with the function's arguments first."""

        def handle(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            with contained(f"following {name}"):
                note(*args, **kwargs)
            return original(*args, **kwargs)

        self.around(owner, name, handle)

    def after(self, owner: Any, name: str, note: Function) -> None:
        """Have `note` called with the function's result, and then its arguments."""

        def handle(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            with contained(f"following {name}"):
                note(result, *args, **kwargs)
            return result

        self.around(owner, name, handle)

    def once_imported(self, name: str, patch: Callable[[ModuleType], object]) -> None:
        """Call `patch` if and when the script has imported a module."""
        # A hook cannot be taken back, so it must let go of the session.
        waiting = [patch]
        self.on_removal(waiting.clear)

        def imported(module: ModuleType) -> None:
            if waiting:
                with contained(f"following {name}"):
                    waiting.pop()(module)

        if not _is_loading(name):
            wrapt.register_post_import_hook(imported, name)
            return
        # This module's own import of torch has begun the session. It is complete by the time a model is built.
        retry = Patches()
        self.on_removal(retry.remove)

        def module_built(*args: object, **kwargs: object) -> None:
            if not _is_loading(name):
                retry.remove()
                wrapt.register_post_import_hook(imported, name)

        retry.before(sys.modules["torch"].nn.Module, "__init__", module_built)

    def on_removal(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def remove(self) -> None:
        self._active = False
        while self._undo:
            self._undo.pop()()


def _is_loading(name: str) -> bool:
    return bool(getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False))
