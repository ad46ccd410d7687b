"""Replaces attributes and functions for the time in which code is run again."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.patches import Function

Replacement = tuple[object, str, Function]
"""Its owner, its name, and what is called in its place with the original as the first argument."""


@contextlib.contextmanager
def swapped(owner: object, name: str, value: object) -> Iterator[None]:
    missing = object()
    before = vars(owner).get(name, missing)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is missing:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextlib.contextmanager
def swapped_here(replacements: Sequence[Replacement]) -> Iterator[None]:
    """For this thread, and only meanwhile: a module that is imported now may keep a function for good."""
    thread: int | None = threading.get_ident()

    def choice(original: Function, replacement: Function) -> Function:
        def either(*args: Any, **kwargs: Any) -> Any:
            is_here = threading.get_ident() == thread
            return replacement(original, *args, **kwargs) if is_here else original(*args, **kwargs)

        return either

    imports = _imported_by_name({id(getattr(owner, name)) for owner, name, _ in replacements})
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            original = getattr(owner, name)
            either = choice(original, replacement)
            for holder, alias in [(owner, name), *imports.get(id(original), ())]:
                stack.enter_context(swapped(holder, alias, either))
        try:
            yield
        finally:
            thread = None


def _imported_by_name(functions: set[int]) -> dict[int, list[tuple[object, str]]]:
    """Where the user's modules hold them, as after `from os import remove`."""
    found: dict[int, list[tuple[object, str]]] = {}
    for module in _users_modules(len(sys.modules)):
        for name, value in vars(module).copy().items():
            if id(value) in functions:
                found.setdefault(id(value), []).append((module, name))
    return found


@functools.lru_cache(maxsize=1)
def _users_modules(loaded: int) -> list[ModuleType]:
    """They are looked for again only after an import, since a diagnosis asks hundreds of times."""
    return sites.users_modules()
