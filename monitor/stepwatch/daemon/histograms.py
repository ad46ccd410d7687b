"""Steps' label histograms on a common grid, so that they can be added up."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec

from stepwatch.records import Labels, Step
from stepwatch.summaries import Histogram

MOST_CLASS_BINS = 1024
MOST_REGRESSION_BINS = 64
_MOST = 2**62


@dataclass(frozen=True)
class Histograms:
    """It has the methods of `Readings`, and is rolled up in the same way."""

    items: list[Histogram]

    def __len__(self) -> int:
        return len(self.items)

    @classmethod
    def of(cls, steps: Sequence[Step], width: int = 1) -> Histograms:
        labelled = [(step.step, step.labels) for step in steps if step.labels and 1e-300 < step.labels.width < 1e280]
        alike = itertools.groupby(labelled, lambda pair: (pair[0] // width, pair[1].kind, pair[1].width))
        return cls([_added_up(list(group)) for _, group in alike])

    @classmethod
    def joined(cls, parts: Sequence[Histograms]) -> Histograms:
        return cls([histogram for part in parts for histogram in part.items])

    @classmethod
    def decode(cls, data: bytes) -> Histograms:
        return cls(msgspec.msgpack.decode(data, type=list[Histogram]))

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self.items)

    def span(self) -> tuple[int, int]:
        return min(histogram.first for histogram in self.items), max(histogram.last for histogram in self.items)

    def within(self, first: int, last: int) -> Histograms:
        return Histograms([histogram for histogram in self.items if first <= histogram.first <= last])

    def grouped(self, width: int) -> Histograms:
        stretches: defaultdict[int, list[Histogram]] = defaultdict(list)
        for histogram in self.items:
            stretches[histogram.first // width].append(histogram)
        return Histograms([merge_histograms(stretches[stretch]) for stretch in sorted(stretches)])


def _added_up(alike: list[tuple[int, Labels]]) -> Histogram:
    numbers, histograms = zip(*alike, strict=True)
    totals: defaultdict[float, float] = defaultdict(float)
    for labels in histograms:
        for value, count in zip(labels.values, labels.counts, strict=False):
            totals[value] += count
    kind, width = histograms[0].kind, histograms[0].width
    # Each step bins its regression targets in its own way. On a grid of powers of two they can be added up.
    middle, width = (width / 2, 2.0 ** math.ceil(math.log2(width))) if kind == "regression" else (0, width)
    counts: defaultdict[int, float] = defaultdict(float)
    for value, count in totals.items():
        if abs(position := (value + middle) / width) < _MOST and abs(count) < _MOST:
            counts[math.floor(position)] += count
    return Histogram(
        first=min(numbers),
        last=max(numbers),
        kind=kind,
        width=width,
        counts=dict(counts),
        classes=max([labels.classes or 0 for labels in histograms]) or None,
        ignored=min(sum([labels.ignored for labels in histograms]), _MOST),
        out_of_range=min(sum([labels.out_of_range for labels in histograms]), _MOST),
    )


def merge_histograms(histograms: Sequence[Histogram]) -> Histogram:
    if len(histograms) == 1:
        return histograms[0]
    is_binned = any(histogram.kind == "regression" for histogram in histograms)
    width = max((histogram.width for histogram in histograms if histogram.counts), default=1)
    while len(counts := rebinned(histograms, width)) > (MOST_REGRESSION_BINS if is_binned else MOST_CLASS_BINS):
        width *= 2
    return Histogram(
        first=min(histogram.first for histogram in histograms),
        last=max(histogram.last for histogram in histograms),
        kind="regression" if is_binned else histograms[-1].kind,
        width=width,
        counts=counts,
        classes=max(histogram.classes or 0 for histogram in histograms) or None,
        ignored=min(sum(histogram.ignored for histogram in histograms), _MOST),
        out_of_range=min(sum(histogram.out_of_range for histogram in histograms), _MOST),
    )


def rebinned(histograms: Iterable[Histogram], width: float) -> dict[int, float]:
    counts: defaultdict[int, float] = defaultdict(float)
    for histogram in histograms:
        ratio = histogram.width / width
        for position, count in histogram.counts.items():
            counts[position if ratio == 1 else math.floor(position * ratio)] += count
    return dict(counts)
