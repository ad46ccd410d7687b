"""Whether a model took what it had learnt from one part of a dataset on to the next, or was reset in between."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import numpy as np
from torch.nn.parameter import is_lazy

from stepwatch.probe.capture.models import Model
from stepwatch.probe.stats.transfers import Reading, Readings

SAMPLED_VALUES = 256
MOST_MOVEMENT = 0.25
"""In one update, as a share of the movement over all of the earlier part."""


class Continuity:
    """It compares some values of the model's last matrix. A part is known by any object."""

    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        self._starts: dict[object, Reading | None] = {}
        self._ends: dict[object, Reading | None] = {}
        self._trained_last: weakref.WeakKeyDictionary[Model, object] = weakref.WeakKeyDictionary()

    def pass_began(self, models: Sequence[Model], part: object) -> None:
        """After its first step. `part` is None for any other data."""
        for model in models[:1]:
            self._trained_last[model] = part
            if part is not None and part not in self._starts:
                self._starts[part] = self._sample(model)

    def evaluation_began(self, model: Model) -> None:
        """Only the first after some training counts. A later one may follow a reset."""
        if (part := self._trained_last.pop(model, None)) is not None:
            self._ends[part] = self._sample(model)

    def went_on(self, earlier: object, later: object) -> bool:
        readings = self._starts.get(earlier), self._ends.get(earlier), self._starts.get(later)
        values = [each.values for each in readings if each and each.ready]
        if len(values) < len(readings) or len({each.shape for each in values}) > 1:
            return False
        start, end, next_start = values
        return bool(np.linalg.norm(next_start - end) < MOST_MOVEMENT * np.linalg.norm(end - start))

    def _sample(self, model: Model) -> Reading | None:
        matrices = (p for p in reversed(model.parameters) if p.requires_grad and not is_lazy(p) and p.dim() > 1)
        matrix = next(matrices, None)
        return None if matrix is None else self._readings.sample(matrix, SAMPLED_VALUES)
