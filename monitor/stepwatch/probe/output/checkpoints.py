"""The checkpoints that the script has saved, and whether each holds NaN."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from stepwatch.probe.capture.models import Model
from stepwatch.probe.stats.transfers import is_spoilt
from stepwatch.schema.records import SavedWeights

MOST_REMEMBERED = 100
_DEEPEST = 3
_STATISTICS = ("running_mean", "running_var")


class _Checkpoint(NamedTuple):
    path: Path
    identity: tuple[int, int, int]
    step: int
    is_finite: bool
    was_open: bool
    """Its file may have grown since."""


class Checkpoints:
    def __init__(self) -> None:
        self._saved: dict[Path, _Checkpoint] = {}
        self._without_a_path: bool | None = None
        """Whether the latest weights that went into memory were finite. A trainer writes those to a file itself."""
        self._count, self._lock = 0, threading.RLock()

    def note(self, target: object, step: int, *, is_finite: bool) -> None:
        """`target` is a path or an open file."""
        name = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
        self._without_a_path = None if isinstance(name, str | os.PathLike) else is_finite
        if isinstance(name, str | os.PathLike) and (identity := _identity(path := Path(name).absolute())):
            with self._lock:
                self._follow_renames()
                self._saved.pop(path, None)
                self._saved[path] = _Checkpoint(path, identity, step, is_finite, was_open=name is not target)
                self._count += 1
                if len(self._saved) > MOST_REMEMBERED:
                    good = self._last_good()
                    del self._saved[next(path for path, each in self._saved.items() if each is not good)]

    def note_path(self, path: object, step: int) -> None:
        if self._without_a_path is not None:
            self.note(path, step, is_finite=self._without_a_path)

    def summary(self, *, in_snapshot: bool) -> SavedWeights:
        with self._lock:
            self._follow_renames()
            good, ruined = self._last_good(), [str(each.path) for each in self._saved.values() if not each.is_finite]
            return SavedWeights(in_snapshot, good and str(good.path), good and good.step, ruined, self._count)

    def _last_good(self) -> _Checkpoint | None:
        return next((each for each in reversed(self._saved.values()) if each.is_finite), None)

    def _follow_renames(self) -> None:
        """Many scripts write under another name first. A file that has been rewritten or deleted is forgotten."""
        found = ((each, _now_at(each)) for each in self._saved.values())
        self._saved = {path: each._replace(path=path) for each, path in found if path}


def are_finite(saved: object, models: Iterable[Model]) -> bool | None:
    """Of the weights among what is being saved. None if there are none: it may be predictions, or a cache."""
    # Other buffers may hold Inf on purpose, as an observer's minimum or a best loss does.
    names = {
        path
        for model in models
        for path, tensor in model.state().items()
        if isinstance(tensor, nn.Parameter) or path.endswith(_STATISTICS)
    }
    weights = [*_weights_in(saved, names, _DEEPEST)]
    return not any(map(is_spoilt, weights)) if weights else None


def _weights_in(value: object, names: set[str], depth: int) -> Iterator[Tensor]:
    if isinstance(value, nn.Module):
        yield from value.parameters()
        yield from (buffer for path, buffer in value.named_buffers() if path.endswith(_STATISTICS))
    elif depth and isinstance(value, Mapping | list | tuple) and len(value) < 100_000:
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value[:16]):
            if not isinstance(part, Tensor):
                yield from _weights_in(part, names, depth - 1)
            elif _is_a_weight(str(key), names):
                yield part


def _is_a_weight(key: str, names: set[str]) -> bool:
    """A wrapper puts a prefix before each name, and an adapter's file takes a part out of it."""
    parts = key.split(".")
    return key.endswith(".weight") or any(".".join(parts[start:]) in names for start in range(len(parts)))


def _identity(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _now_at(checkpoint: _Checkpoint) -> Path | None:
    inode = checkpoint.identity[0]
    if (now := _identity(checkpoint.path)) and now[0] == inode:
        return checkpoint.path if checkpoint.was_open or now == checkpoint.identity else None
    with contextlib.suppress(OSError), os.scandir(checkpoint.path.parent) as entries:
        renamed = (Path(entry.path) for entry in entries if inode and entry.inode() == inode)
        # A new file may have been given the number of one that was deleted.
        return next((path for path in renamed if _identity(path) == checkpoint.identity), None)
    return None
