"""Redirects the usual libraries that open files in C, C++ or Rust, where Python's file functions are not involved."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stepwatch.sandbox.patching import Function, unpatched, wrap_on_import
from stepwatch.sandbox.redirect import Files, is_path

Translate = Callable[[Files, Any, tuple[Any, ...], dict[str, Any]], Any]
"""Takes the path, and the call's other arguments."""
_UPDATE = os.O_RDWR | os.O_CREAT


def _read(files: Files, path: Any, *_: object) -> Any:
    return files.locate(path)


def _overwrite(files: Files, path: Any, *_: object) -> Any:
    return files.writable(path, _UPDATE | os.O_TRUNC)


def _by_mode(files: Files, path: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    mode = (args[0] if args else kwargs.get("mode")) or "r"
    if mode in ("r", "rb"):
        return files.locate(path)
    is_new = not Path(files.locate(path)).exists()
    location = files.writable(path, _UPDATE | (os.O_TRUNC if mode in ("w", "wb") else 0))
    if is_new:
        # An empty file is no HDF5 file.
        Path(location).unlink()
    return location


def _database(files: Files, path: Any, *_: object) -> Any:
    if os.fsdecode(path).startswith((":memory:", "file:")):
        return path
    original = os.path.realpath(files.locate(path))
    location = files.writable(path, _UPDATE)
    if os.path.realpath(location) != original:
        # The newest rows of a database that is in use are in its log.
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(f"{original}-wal", f"{location}-wal")
    return location


_FUNCTIONS: list[tuple[str, str, int, str, Translate]] = [
    # The module, the function, and the position and name of its path.
    ("subprocess", "Popen.__init__", 9, "cwd", _read),
    ("torch", "save", 1, "f", _overwrite),
    ("torch", "load", 0, "f", _read),
    ("torch.jit", "save", 1, "f", _overwrite),
    ("torch.jit", "load", 0, "f", _read),
    ("safetensors", "serialize_file", 1, "filename", _overwrite),
    ("safetensors", "safe_open", 0, "filename", _read),
    ("tokenizers", "Tokenizer.save", 0, "path", _overwrite),
    ("sqlite3.dbapi2", "connect", 0, "database", _database),
    ("h5py", "File.__init__", 0, "name", _by_mode),
    ("pyarrow", "memory_map", 0, "path", _by_mode),
    ("pyarrow", "OSFile", 0, "path", _by_mode),
    ("pyarrow.parquet", "ParquetWriter.__init__", 0, "where", _overwrite),
    ("pyarrow.parquet", "read_table", 0, "source", _read),
    ("cv2", "imwrite", 0, "filename", _overwrite),
]


def install(files: Files) -> None:
    for module, function, position, name, translate in _FUNCTIONS:
        wrap_on_import(module, function, functools.partial(_call, files, position, name, translate))


def _call(
    files: Files, position: int, name: str, translate: Translate, real: Function, _: object, args: Any, kwargs: Any
) -> Any:
    is_positional = len(args) > position
    path = args[position] if is_positional else kwargs.get(name)
    if is_path(path) and "://" not in os.fsdecode(path):
        with unpatched():
            path = translate(files, path, args[position + 1 :], kwargs)
        if is_positional:
            args = (*args[:position], path, *args[position + 1 :])
        else:
            kwargs = kwargs | {name: path}
    return real(*args, **kwargs)
