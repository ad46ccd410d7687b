"""Remembers, in the home, how a training began until its first pass is over. A later process may begin alike."""

from __future__ import annotations

import contextlib
import hashlib
import weakref
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from stepwatch.home.paths import ID, Home, entries, private
from stepwatch.probe.runtime.torch_compat import is_cpu

MOST_KEPT = 200
_loaded: weakref.WeakSet[Optimizer] = weakref.WeakSet()


class Beginning:
    """A file whose name is a digest of the first batches, and which holds the optimizer's count of updates."""

    def __init__(self, digests: Sequence[int], updates: int) -> None:
        self._path = Home.current().first_batches / hashlib.sha256(repr(digests).encode()).hexdigest()[:12]
        self.updates_since = 0
        with contextlib.suppress(OSError, ValueError):
            self.updates_since = updates - int(self._path.read_text())
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            with open(self._path, "w", opener=private) as file:
                file.write(str(updates - max(self.updates_since, 0)))
            if len(kept := entries(self._path.parent, ID)) > MOST_KEPT:
                for path in sorted(kept, key=lambda path: path.stat().st_mtime)[: MOST_KEPT // 2]:
                    path.unlink()

    def forget(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()


def note_loaded(optimizer: Optimizer) -> None:
    if optimizer.state:
        _loaded.add(optimizer)


def was_loaded(optimizer: Optimizer) -> bool:
    return optimizer in _loaded


def count_of_updates(optimizer: Optimizer | None) -> int | None:
    """As Adam and its kin keep it. A checkpoint carries it over."""
    state = next(iter(optimizer.state.values()), None) if optimizer and isinstance(optimizer.state, dict) else None
    count = state.get("step") if isinstance(state, dict) else None
    is_readable = type(count) is int or (type(count) is Tensor and is_cpu(count) and not count.dim())
    return int(count) if is_readable else None  # type: ignore[arg-type]
