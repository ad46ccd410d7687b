"""Whether a model still has what it has learnt, or was reset before its latest pass, as for the next fold."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import numpy as np
from torch.nn.parameter import is_lazy

from stepwatch.probe.capture.models import Model
from stepwatch.probe.stats.transfers import Reading, Readings

SAMPLED_VALUES = 256


class Course(NamedTuple):
    """Some values of a model's last matrix, as its first pass and its latest two began."""

    first: Reading
    before: Reading
    now: Reading

    @property
    def is_unbroken(self) -> bool:
        """New random weights lie far from the ones before, and restored ones lie near the first."""
        if not all(each.ready for each in self):
            return False
        first, before, now = (each.values for each in self)
        if not first.shape == before.shape == now.shape:
            return False
        moved = np.linalg.norm(now - before)
        return bool(0 < moved < np.linalg.norm(before) / 2 and np.linalg.norm(now - first) > 1.5 * moved)


class Courses:
    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        self._latest: weakref.WeakKeyDictionary[Model, Course] = weakref.WeakKeyDictionary()

    def pass_began(self, model: Model) -> Course | None:
        matrix = next(
            (p for p in reversed(model.parameters) if p.requires_grad and not is_lazy(p) and p.dim() > 1), None
        )
        if matrix is None or (now := self._readings.sample(matrix, SAMPLED_VALUES)) is None:
            return None
        known = self._latest.get(model)
        self._latest[model] = Course(known.first, known.now, now) if known else Course(now, now, now)
        return self._latest[model]
