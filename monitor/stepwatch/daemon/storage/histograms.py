"""Steps' label histograms on a common grid, so that they can be added up."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from stepwatch.schema.records import Step
from stepwatch.schema.summaries import Histogram

MOST_CLASS_BINS = 1024
MOST_REGRESSION_BINS = 64
_MOST = 2**62


@dataclass(frozen=True)
class Histograms:
    """It has the methods of `SeriesArrays`, and is rolled up in the same way."""

    items: list[Histogram]

    def __len__(self) -> int:
        return len(self.items)

    @property
    def breadth(self) -> int:
        """How many bins a wide stretch may have."""
        return min(max(max(item.classes or 0, len(item.counts)) for item in self.items), MOST_CLASS_BINS)

    @classmethod
    def of(cls, steps: Sequence[Step], width: int = 1) -> Histograms:
        """One for each stretch of `width` steps, or more where the steps' bins differ."""
        alike: defaultdict[tuple[int, str, float], list[Step]] = defaultdict(list)
        for step in steps:
            if (labels := step.labels) and 1e-300 < labels.width < 1e280 and len(labels.values) == len(labels.counts):
                # Each step bins its regression targets in its own way. On a grid of powers of two they can be added up.
                grid = 2.0 ** math.ceil(math.log2(labels.width)) if labels.kind == "regression" else labels.width
                alike[step.step // width, labels.kind, grid].append(step)
        return cls(_added_up(list(alike.values()), [grid for _, _, grid in alike]) if alike else [])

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


def _added_up(groups: list[list[Step]], grids: list[float]) -> list[Histogram]:
    every = [step.labels for group in groups for step in group if step.labels]
    sizes, lengths = [len(group) for group in groups], [len(labels.values) for labels in every]
    values = np.fromiter(itertools.chain.from_iterable([labels.values for labels in every]), np.float64)
    counts = np.fromiter(itertools.chain.from_iterable([labels.counts for labels in every]), np.float64)
    middles = np.repeat([labels.width / 2 if labels.kind == "regression" else 0 for labels in every], lengths)
    owners = np.repeat(np.repeat(np.arange(len(groups)), sizes), lengths)
    with np.errstate(all="ignore"):
        positions = np.floor((values + middles) / np.array(grids)[owners])
    usable = (np.abs(positions) < _MOST) & (np.abs(counts) < _MOST)
    bins, bin_of = distinct(positions[usable].astype(np.int64))
    cells, cell_of = distinct(owners[usable] * len(bins) + bin_of)
    totals, numbers = np.bincount(cell_of, counts[usable]).tolist(), bins[cells % max(len(bins), 1)].tolist()
    edges = itertools.pairwise(np.searchsorted(cells, np.arange(len(groups) + 1) * len(bins)).tolist())
    starts = np.cumsum([0, *sizes[:-1]])

    def of_groups(ufunc: np.ufunc, numbers: list[int]) -> list[int]:
        return [min(int(n), _MOST) for n in ufunc.reduceat(np.array(numbers, np.float64), starts).tolist()]

    classes = of_groups(np.maximum, [labels.classes or 0 for labels in every])
    ignored = of_groups(np.add, [labels.ignored for labels in every])
    out_of_range = of_groups(np.add, [labels.out_of_range for labels in every])
    return [
        Histogram(
            first=min([step.step for step in groups[n]]),
            last=max([step.step for step in groups[n]]),
            kind=every[starts[n]].kind,
            width=grids[n],
            counts=dict(zip(numbers[start:end], totals[start:end], strict=True)),
            classes=classes[n] or None,
            ignored=ignored[n],
            out_of_range=out_of_range[n],
        )
        for n, (start, end) in enumerate(edges)
    ]


def distinct(numbers: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The distinct numbers in order, and each number's place among them. Those that lie close need no sorting."""
    if not len(numbers) or numbers.min() < 0 or numbers.max() > 16 * len(numbers):
        return np.unique(numbers, return_inverse=True)
    is_present = np.bincount(numbers) > 0
    return np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[numbers]


def merge_histograms(histograms: Sequence[Histogram]) -> Histogram:
    if len(histograms) == 1:
        return histograms[0]
    is_binned = any(histogram.kind == "regression" for histogram in histograms)
    width = max((histogram.width for histogram in histograms if histogram.counts), default=1)
    while len(counts := _rebinned(histograms, width)) > (MOST_REGRESSION_BINS if is_binned else MOST_CLASS_BINS):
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


def _rebinned(histograms: Iterable[Histogram], width: float) -> dict[int, float]:
    counts: defaultdict[int, float] = defaultdict(float)
    for histogram in histograms:
        ratio, own = histogram.width / width, histogram.counts
        positions = own if ratio == 1 else [math.floor(position * ratio) for position in own]
        for position, count in zip(positions, own.values(), strict=True):
            counts[position] += count
    return dict(counts)
