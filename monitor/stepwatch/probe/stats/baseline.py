"""What has been usual in this run, kept in constant memory as evidence for a diagnosis."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepwatch.schema.records import Memory, Phase, Step

OUTLYING_WIDTHS = 10
_FIRST_BATCHES = 5
_RARE_COUNT, _RARE_SHARE = 3, 0.05
_WARM_UP_BATCHES = 3
_MOST_FIELDS = 1024


class Outline(NamedTuple):
    """What is remembered of a batch once it has gone."""

    names: list[str]
    shapes: list[tuple[int, ...] | None]
    nbytes: int


@dataclass
class Span:
    low: float = math.inf
    high: float = -math.inf
    count: int = 0

    def add(self, low: float, high: float, count: int = 1) -> None:
        self.count += count
        if low < self.low:
            self.low = low
        if high > self.high:
            self.high = high


@dataclass
class OrdinarySpan(Span):
    """A field's range without its rare outliers, so that one of them cannot hide the next."""

    _first: list[tuple[float, float]] = field(default_factory=list)
    _outliers: int = 0

    def add(self, low: float, high: float, count: int = 1) -> None:
        if self.low <= low and high <= self.high:
            self.count += count
        elif not math.isfinite(high - low):
            return
        elif not self.count:
            self._first.append((low, high))
            if len(self._first) == _FIRST_BATCHES:
                lows, highs = zip(*self._first, strict=True)
                super().add(statistics.median(lows), statistics.median(highs), 0)
                self.count = sum(self._take(*each) for each in self._first)
        else:
            self.count += self._take(low, high)

    def distance(self, value: Any) -> Any:
        """How far outside it a value lies, or each value of a tensor, in multiples of its width."""
        # A field that has been constant, such as a reward that is rarely given, has shown nothing of its scale.
        width, middle = (self.high - self.low) or max(abs(self.high), 10), (self.high + self.low) / 2
        return (abs(value - middle) - (self.high - middle)) / width

    def _take(self, low: float, high: float) -> bool:
        if max(self.distance(low), self.distance(high)) > OUTLYING_WIDTHS:
            self._outliers += 1
            if self._outliers <= _RARE_COUNT + _RARE_SHARE * self.count:
                return False
        super().add(low, high, 0)
        return True


@dataclass
class Usual:
    batches: int = 0
    total_bytes: int = 0
    largest_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    fields: dict[str, Span] = field(default_factory=dict)
    ordinary: dict[str, OrdinarySpan] = field(default_factory=dict)
    labels: Span = field(default_factory=Span)
    output_had_nan: bool = False
    first_nonfinite: tuple[int, str] | None = None
    """The first step whose batch held NaN or Inf, and the field."""
    early_memory: tuple[int, Memory] | None = None
    latest_memory: Memory | None = None
    latest_outline: Outline | None = None


class History:
    def __init__(self) -> None:
        self._phases: dict[Phase, Usual] = {"train": Usual(), "eval": Usual()}

    def of(self, phase: Phase | None) -> Usual:
        return self._phases[phase or "eval"]

    def add(self, record: Step, batch: Outline | None) -> None:
        usual = self.of(record.phase)
        usual.batches += 1
        usual.total_bytes += batch.nbytes if batch else 0
        if batch and batch is not usual.latest_outline and len(usual.largest_shapes) < _MOST_FIELDS:
            usual.latest_outline = batch
            for name, shape in zip(batch.names, batch.shapes, strict=False):
                largest = usual.largest_shapes.get(name, (0,))
                if shape is not None and shape != largest and math.prod(shape) > math.prod(largest):
                    usual.largest_shapes[name] = tuple(shape)
        for name, stats in record.fields.items():
            if name not in usual.fields and len(usual.fields) < _MOST_FIELDS:
                usual.fields[name], usual.ordinary[name] = Span(), OrdinarySpan()
            if span := usual.fields.get(name):
                span.add(stats.min, stats.max)
                usual.ordinary[name].add(stats.min, stats.max)
            if stats.nan or stats.inf:
                usual.first_nonfinite = usual.first_nonfinite or (record.step, name)
        labels = record.labels
        if labels and labels.kind == "classes" and labels.values and not labels.out_of_range:
            top = min(labels.values[-1] + labels.width, labels.classes or math.inf) - 1
            usual.labels.add(labels.values[0], top, int(sum(labels.counts)))
        if record.output and record.output.nan:
            # It is meant only if the script has masked it out, and learnt from the rest.
            usual.output_had_nan |= all(v is not None and math.isfinite(v) for v in (record.loss, record.gradient_norm))
        usual.latest_memory = record.memory
        if usual.batches == _WARM_UP_BATCHES and record.memory:
            usual.early_memory = (record.step, record.memory)
