"""Keeps code that we run again from printing, logging or changing files. Other threads carry on as they were."""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import logging
import os
import shutil
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from stepwatch.probe.diagnosis.reachable import Abort

Function = Callable[..., Any]
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_TEMPORARY_FOLDERS_MODE = 0o700
_CHANGES = ("rename", "replace", "link", "symlink", "remove", "unlink", "rmdir", "truncate")
_WRITERS_IN_C = (("torch", "save", 1), ("cv2", "imwrite", 0), ("safetensors.torch", "save_file", 1))
"""The module, the function and the position of its path."""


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


def swapped_here(owner: object, name: str, replacement: Function) -> contextlib.AbstractContextManager[None]:
    """For this thread. `replacement` gets the original as its first argument."""
    original, thread = getattr(owner, name), threading.get_ident()

    def either(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if threading.get_ident() == thread else original(*args, **kwargs)

    return swapped(owner, name, either)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    files = _Files()
    replacements: list[tuple[object, str, Function]] = [
        (logging.Logger, "handle", lambda *_: None),
        (builtins, "open", files.open_stream),
        (io, "open", files.open_stream),
        (os, "open", files.open),
        (os, "mkdir", files.mkdir),
        (shutil, "rmtree", files.change),
        *((os, name, files.change) for name in _CHANGES),
    ]
    for module, name, position in _WRITERS_IN_C:
        if name in getattr(sys.modules.get(module), "__dict__", ()):
            replacements.append((sys.modules[module], name, functools.partial(files.write, position)))
    with contextlib.ExitStack() as stack:
        stack.callback(files.remove_temporary)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for name in ("stdout", "stderr"):
            stack.enter_context(swapped(sys, name, _MutedHere(getattr(sys, name))))
        for replacement in replacements:
            stack.enter_context(swapped_here(*replacement))
        yield


class _Files:
    """Only temporary files are real. A cache on disk that was filled early would change the script's random numbers.

    Each method takes the real function, and then that function's arguments.
    """

    def __init__(self) -> None:
        self._temporary: list[Path] = []

    def open_stream(self, real: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        # An opener goes through `os.open`. "r+" is how `np.memmap` opens a file to read it.
        if set(mode) & set("wax") and not kwargs.get("opener") and self._is_the_users(file):
            file, mode = os.devnull, mode.replace("x", "w")
        return real(file, mode, *args, **kwargs)

    def open(self, real: Function, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if not (flags & _WRITE_FLAGS and self._is_the_users(path)):
            return real(path, flags, *args, **kwargs)
        # That is how `tempfile` makes one. `Path.touch` and a lock file are opened for writing only.
        if not (flags & os.O_EXCL and flags & os.O_RDWR):
            return real(os.devnull, os.O_RDWR)
        descriptor = real(path, flags, *args, **kwargs)
        self._temporary.append(_absolute(path))
        return descriptor

    def mkdir(self, real: Function, path: Any, mode: int = 0o777, **kwargs: Any) -> None:
        is_new = self._is_the_users(path) and not _absolute(path).exists()
        if not is_new or mode == _TEMPORARY_FOLDERS_MODE:
            real(path, mode, **kwargs)
            self._temporary += [_absolute(path)] if is_new else []

    def change(self, real: Function, *args: Any, **kwargs: Any) -> Any:
        # With a descriptor it comes from `shutil.rmtree`, whose folder has been looked at.
        if kwargs.get("dir_fd") is None and any(map(self._is_the_users, (*args, *kwargs.values()))):
            raise Abort("it moves or deletes files")
        return real(*args, **kwargs)

    def write(self, position: int, real: Function, *args: Any, **kwargs: Any) -> Any:
        paths = args[position : position + 1] or kwargs.values()
        return any(map(self._is_the_users, paths)) or real(*args, **kwargs)

    def remove_temporary(self) -> None:
        for path in self._temporary:
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                path.unlink()

    def _is_the_users(self, value: object) -> bool:
        is_a_path = isinstance(value, str | bytes | os.PathLike)
        return is_a_path and not any(map(_absolute(value).is_relative_to, self._temporary))


def _absolute(path: Any) -> Path:
    return Path(os.fsdecode(path)).absolute()


class _MutedHere:
    def __init__(self, stream: TextIO) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
