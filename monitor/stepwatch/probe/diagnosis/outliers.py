"""A batch field that holds a value far outside everything that the run has seen in it."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from torch import Tensor

from stepwatch.probe.diagnosis.rerun import Field
from stepwatch.probe.stats.baseline import Span, Usual
from stepwatch.probe.step.live_step import LiveStep, prefix_at
from stepwatch.text.explanation import number, rounded

WIDTHS_OUTSIDE = 10
LEAST_BATCHES = 4


class Outlier(NamedTuple):
    field: Field
    name: str
    """In the step's records."""
    value: float
    span: Span

    @property
    def distance(self) -> float:
        return _distance(self.value, self.span)

    def marks(self, tensor: Tensor) -> Tensor:
        values, room = tensor.cpu().double(), WIDTHS_OUTSIDE * _width(self.span)
        return (values < self.span.low - room) | (values > self.span.high + room)

    def __str__(self) -> str:
        span = self.span
        earlier = f"the {span.count:,} batches before it lay in {rounded(span.low)}..{rounded(span.high)}"
        return f"batch field {self.field.name} holds {number(self.value)}, where {earlier}"


class Outliers:
    def __init__(self) -> None:
        self._spans: dict[str, Span] = {}
        """From before a field's first outlier, which has stretched the run's own record of it."""

    def in_step(self, step: LiveStep, usual: Usual) -> Outlier | None:
        """The farthest. It is read from the step's statistics, so no tensor is touched."""
        found = []
        for position, batch in enumerate(step.batches or step.all_batches()):
            for own in batch.names:
                name = prefix_at(position) + own
                span = self._spans.get(name) or usual.fields.get(name)
                stats = step.fields[name].stats() if name in step.fields else None
                if stats and span and span.count >= LEAST_BATCHES and math.isfinite(span.high - span.low):
                    found += [Outlier(Field(batch, own), name, value, span) for value in (stats.min, stats.max)]
        return max((each for each in found if each.distance > WIDTHS_OUTSIDE), key=lambda o: o.distance, default=None)

    def remember(self, outlier: Outlier) -> None:
        self._spans.setdefault(outlier.name, dataclasses.replace(outlier.span))


def _width(span: Span) -> float:
    # A field that has been constant, such as a reward that is rarely given, has shown nothing of its scale.
    return (span.high - span.low) or max(abs(span.high), 10)


def _distance(value: float, span: Span) -> float:
    return max(span.low - value, value - span.high) / _width(span)
