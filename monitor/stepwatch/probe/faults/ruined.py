"""Weights, buffers and optimizer state that are known to be bad, until the script mends them."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch import Tensor

from stepwatch.probe.capture.models import Model
from stepwatch.probe.stats.transfers import has_nonfinite


class Ruined:
    def __init__(self) -> None:
        self._tensors: dict[str, Callable[[], Tensor | None]] = {}

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def add(self, name: str, tensor: Tensor) -> None:
        self._tensors[name] = weakref.ref(tensor)

    def add_buffer(self, model: Model, path: str) -> None:
        """A module may put a new tensor in its place on every step."""
        owner = weakref.ref(model)
        self._tensors[model.label(path)] = lambda: found.buffers().get(path) if (found := owner()) else None

    def forget_mended(self) -> None:
        """As after a checkpoint has been loaded. It waits for the device."""
        self._tensors = {n: get for n, get in self._tensors.items() if (t := get()) is not None and has_nonfinite(t)}
