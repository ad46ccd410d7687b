"""Keeps code that we run again from changing files."""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stepwatch.probe.diagnosis.side_effects.stand_ins import Unwritable, refuse_to_write
from stepwatch.probe.diagnosis.side_effects.swapping import Replacement, swapped_here
from stepwatch.probe.runtime.patches import Function

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_WRITERS_IN_C = (("torch", "save", 1), ("cv2", "imwrite", 0), ("safetensors.torch", "save_file", 1))
"""The module, the function and the position of its path."""
_WRITERS_OF_H5PY = {
    "Dataset": ("__setitem__", "resize", "write_direct"),
    "Group": ("create_dataset", "create_group", "__setitem__", "__delitem__", "copy", "move"),
    "AttributeManager": ("create", "modify", "__delitem__"),
}


def in_place_of_open(replacement: Function) -> list[Replacement]:
    return [(builtins, "open", replacement), (io, "open", replacement)]


@contextlib.contextmanager
def discarding_writes() -> Iterator[list[str]]:
    """Gives the names of the files whose writing or deletion has been discarded."""
    discarded: list[str] = []
    openers = in_place_of_open(functools.partial(_open_to_discard, discarded))
    # A draft that is moved into place would be empty, since what was written to it has been discarded.
    moves = [(os, name, refuse_to_write) for name in ("rename", "replace", "link")]
    in_place = [(np.memmap, "__new__", _map_privately), *_refusals_for_h5py()]
    with swapped_here([*openers, *moves, *in_place, *_Deletions(discarded).replacements()]):
        yield discarded


def without_saving() -> contextlib.AbstractContextManager[None]:
    """A model may save the batch that gave it a NaN. An experiment's batch must not take that file's place."""
    return swapped_here(_writers_in_c(lambda: True))


def refusing_writes() -> contextlib.AbstractContextManager[None]:
    """For a sample that the script has not come to. A cache that was filled early would change its random numbers."""
    changes = [(os, name, refuse_to_write) for name in ("remove", "unlink", "rmdir", "symlink", "truncate")]
    openers = [*in_place_of_open(_open_to_read), (os, "open", _descriptor_to_read), (os, "mkdir", _mkdir_if_there)]
    return swapped_here([*changes, *openers, *_writers_in_c(refuse_to_write)])


def _open_to_discard(names: list[str], real: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    """What the code writes, it has written once already."""
    if _writes(file, mode):
        # With an opener, as from `tempfile`, the file is real.
        names += [] if kwargs.get("opener") else [Path(os.fsdecode(file)).name]
        file, mode = os.devnull, mode.replace("x", "w")
    elif "+" in mode and not isinstance(file, int):
        return Unwritable(real(file, mode, *args, **kwargs))
    return real(file, mode, *args, **kwargs)


def _map_privately(
    real: Function, kind: type, filename: Any, dtype: Any = np.uint8, mode: str = "r+", *args: Any, **kwargs: Any
) -> Any:
    return real(kind, filename, dtype, "c" if mode in ("r+", "readwrite") else mode, *args, **kwargs)


def _refusals_for_h5py() -> list[Replacement]:
    def open_file(real: Function, own: object, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_a_path = isinstance(name, str | bytes | os.PathLike)
        makes_it = is_a_path and (mode in ("w", "w-", "x") or (mode == "a" and not os.path.lexists(name)))
        return refuse_to_write() if makes_it else real(own, name, mode, *args, **kwargs)

    h5py: Any = sys.modules.get("h5py")
    if not hasattr(h5py, "File"):
        return []
    writers = [
        (getattr(h5py, kind), name, refuse_to_write) for kind, names in _WRITERS_OF_H5PY.items() for name in names
    ]
    return [(h5py.File, "__init__", open_file), *writers]


def _open_to_read(real: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    return refuse_to_write() if _writes(file, mode) else real(file, mode, *args, **kwargs)


def _writes(file: object, mode: str) -> bool:
    """Not "r+", which may be only for reading."""
    return not isinstance(file, int) and bool(set(mode) & set("wax"))


def _descriptor_to_read(real: Function, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    return refuse_to_write() if flags & _WRITE_FLAGS else real(path, flags, *args, **kwargs)


def _mkdir_if_there(real: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
    """Then it only raises the error that `exist_ok` expects."""
    return real(path, *args, **kwargs) if os.path.isdir(path) else refuse_to_write()  # noqa: PTH112


def _writers_in_c(instead: Callable[[], object]) -> list[Replacement]:
    def write(position: int, real: Function, *args: Any, **kwargs: Any) -> Any:
        return instead() if _path_in(position, args, kwargs) else real(*args, **kwargs)

    return [(owner, name, functools.partial(write, position)) for owner, name, position in _imported_writers()]


def _imported_writers() -> list[tuple[object, str, int]]:
    return [
        (sys.modules[module], name, position)
        for module, name, position in _WRITERS_IN_C
        if name in getattr(sys.modules.get(module), "__dict__", ())
    ]


def _path_in(position: int, args: Sequence[Any], kwargs: dict[str, Any]) -> Path | None:
    given = args[position : position + 1] or kwargs.values()
    return next((Path(os.fsdecode(p)).resolve() for p in given if isinstance(p, str | bytes | os.PathLike)), None)


class _Deletions:
    """The code may delete only what it makes now. One that drops its oldest file would otherwise drop another."""

    def __init__(self, discarded: list[str]) -> None:
        self._discarded = discarded
        self._made: set[Path] = set()
        self._spared: set[Path] = set()
        self._in_own_folder = False

    def replacements(self) -> list[Replacement]:
        makers = [(os, "open", 0), (os, "mkdir", 0), *_imported_writers()]
        deleters = [(os, "remove"), (os, "unlink"), (os, "rmdir"), (shutil, "rmtree")]
        return [
            *((owner, name, functools.partial(self._make, name, position)) for owner, name, position in makers),
            *((owner, name, self._delete) for owner, name in deleters),
        ]

    def _make(self, name: str, position: int, /, real: Function, *args: Any, **kwargs: Any) -> Any:
        path = None if kwargs.get("dir_fd") else _path_in(position, args, kwargs)
        is_new = path and not os.path.lexists(path)
        if path in self._spared:
            self._spared.remove(path)
            if name == "mkdir":
                # The code takes the folder to be gone.
                return None
        result = real(*args, **kwargs)
        if path and is_new:
            self._made.add(path)
        return result

    def _delete(self, real: Function, *args: Any, **kwargs: Any) -> Any:
        if self._in_own_folder or (path := _path_in(0, args, kwargs)) is None:
            return real(*args, **kwargs)
        is_own = not self._made.isdisjoint([path, *path.parents])
        if kwargs.get("dir_fd") is None and (is_own or not os.path.lexists(path)):
            # `rmtree` deletes by names that are relative to an open folder.
            self._in_own_folder = True
            try:
                return real(*args, **kwargs)
            finally:
                self._in_own_folder = False
        # A loop that deletes until the file is gone would never end.
        if path in self._spared:
            refuse_to_write()
        self._spared.add(path)
        self._discarded.append(path.name)
        return None
