"""Keeps a replayed script from destroying what the real run made.

It covers Python's own file functions and the usual checkpoint writers. It is a seat belt, not a sandbox.
"""

from __future__ import annotations

import builtins
import io
import os
import pathlib
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import wrapt

_started = time.time()
_spared_folders: list[str] = []


def protect_existing_files() -> None:
    real_open, real_rmtree, real_mkdir = io.open, shutil.rmtree, os.mkdir

    def guarded_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode) & set("wa+") and _is_older(file, stat.S_ISREG):
            _tell(f"writing to {file}")
            file = os.devnull if "w" in mode or "+" not in mode else _copy_of(file)
        return real_open(file, mode, *args, **kwargs)

    def guarded_rmtree(path: Any, *args: Any, **kwargs: Any) -> None:
        if _is_older(path, stat.S_ISDIR) or any(
            _is_older(inner, stat.S_ISREG) for inner in pathlib.Path(path).rglob("*")
        ):
            _tell(f"deleting {path}")
            _spared_folders.append(os.path.realpath(path))
        else:
            real_rmtree(path, *args, **kwargs)

    def guarded_mkdir(path: Any, *args: Any, **kwargs: Any) -> None:
        try:
            real_mkdir(path, *args, **kwargs)
        except FileExistsError:
            # The script believes that it has deleted this folder.
            if not os.path.realpath(path).startswith(tuple(_spared_folders)):
                raise

    builtins.open = io.open = guarded_open
    shutil.rmtree, os.mkdir = guarded_rmtree, guarded_mkdir  # type: ignore[assignment]
    for name in ("remove", "unlink", "rename", "replace"):
        setattr(os, name, _sparing(getattr(os, name)))
    # Python 3.10's pathlib holds on to the functions as they were when it was imported.
    if accessor := getattr(pathlib, "_normal_accessor", None):
        vars(accessor).update(open=io.open, mkdir=os.mkdir, unlink=os.unlink, rename=os.rename, replace=os.replace)
    wrapt.register_post_import_hook(_block_torch_save, "torch")
    wrapt.register_post_import_hook(_block_safetensors, "safetensors.torch")


def _copy_of(file: Any) -> int:
    """For a script that reads the file as well. The copy is gone once this descriptor is closed."""
    with tempfile.TemporaryFile() as copy, open(file, "rb") as original:  # noqa: PTH123
        shutil.copyfileobj(original, copy)
        copy.seek(0)
        return os.dup(copy.fileno())


def _sparing(function: Callable[..., None]) -> Callable[..., None]:
    def guarded(*paths: Any, **kwargs: Any) -> None:
        old = [] if kwargs.get("dir_fd") else [path for path in paths if _is_older(path, stat.S_ISREG)]
        if old and not os.fsdecode(old[0]).endswith((".pyc", ".lock")):
            _tell(f"{function.__name__} of {old[0]}")
        else:
            function(*paths, **kwargs)

    return guarded


def _block_torch_save(torch: Any) -> None:
    real_save = torch.save

    def save(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        # Saving into memory is how some code copies or sends a model.
        if isinstance(f, io.BytesIO):
            real_save(obj, f, *args, **kwargs)
        else:
            _tell("torch.save")

    torch.save = torch.serialization.save = save
    torch.jit.save = lambda *args, **kwargs: _tell("torch.jit.save")


def _block_safetensors(module: Any) -> None:
    module.save_file = lambda *args, **kwargs: _tell("safetensors' save_file")


def _is_older(path: Any, is_kind: Callable[[int], bool]) -> bool:
    try:
        found = None if isinstance(path, int) else os.stat(path)  # noqa: PTH116
    except (OSError, TypeError, ValueError):
        return False
    # File times lag the clock by a tick.
    return found is not None and is_kind(found.st_mode) and found.st_mtime < _started - 0.02


def _tell(what: str) -> None:
    print(f"stepwatch: replay blocked {what}", file=sys.stderr)
