"""Replaces functions of the standard library in a way that our own code can get past."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

Function = Callable[..., Any]
_thread = threading.local()


@contextlib.contextmanager
def unpatched(wanted: bool = True) -> Iterator[None]:
    before, _thread.is_unpatched = getattr(_thread, "is_unpatched", False), wanted
    try:
        yield
    finally:
        _thread.is_unpatched = before


class _Patched:
    """Not a function, which unlike a built-in would become a method in a class that stores it."""

    def __init__(self, original: Function, replacement: Function) -> None:
        functools.update_wrapper(self, original)
        self._original, self._replacement = original, replacement

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "is_unpatched", False):
            return self._original(*args, **kwargs)
        with unpatched():
            return self._replacement(self._original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._original.__name__


def patch(module: Any, name: str, replacement: Function) -> None:
    """`replacement` gets the original as its first argument. A function that this system lacks is skipped."""
    if original := getattr(module, name, None):
        patched = _Patched(original, replacement)
        # Pickle looks it up there.
        patched.__module__ = module.__name__
        setattr(module, name, patched)
        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if original in functions:
                functions.add(patched)


def wrap_on_import(module: str, name: str, wrapper: Function) -> None:
    """`wrapper` is one of wrapt's. A name that the library's version lacks is skipped."""
    import wrapt

    def wrap(imported: Any) -> None:
        with contextlib.suppress(AttributeError, TypeError):
            wrapt.wrap_function_wrapper(imported, name, wrapper)

    wrapt.register_post_import_hook(wrap, module)
