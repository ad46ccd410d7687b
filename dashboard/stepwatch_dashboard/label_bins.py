"""The bins in which the Labels tab shows histograms, and which classes have come or gone between two of them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from stepwatch.schema.summaries import Histogram
from stepwatch.text.explanation import number
from stepwatch_dashboard.axis import steps_text

LEAST_MISSED = 10
"""Where this many labels of a class were to be expected, chance leaves none once in 22,000 times."""
NEARLY_WHOLE = 0.9


@dataclass(frozen=True)
class Bins:
    width: float
    kind: str
    low: float
    high: float
    """The values shown are those from `low` up to, but without, `high`."""

    @classmethod
    def fitting(cls, histograms: Sequence[Histogram], most: float = math.inf, opened: range | None = None) -> Bins:
        filled = [histogram for histogram in histograms if histogram.counts]
        width = max((histogram.width for histogram in filled), default=1)
        low = min((min(histogram.counts) * histogram.width for histogram in filled), default=0)
        high = max((_end(histogram) for histogram in filled), default=0)
        if opened:
            low, high = opened.start, opened.stop
        while (high - low) / width > most:
            width *= 2
        return cls(width, histograms[-1].kind, low, high)

    def counts(self, histogram: Histogram) -> dict[int, float]:
        counts: defaultdict[int, float] = defaultdict(float)
        for position, count in histogram.counts.items():
            if count and self.low <= position * histogram.width < self.high:
                counts[math.floor(position * histogram.width / self.width)] += count
        return counts

    def edges(self, position: int) -> tuple[float, float]:
        return max(position * self.width, self.low), min((position + 1) * self.width, self.high)

    def name(self, position: int) -> str:
        low, high = self.edges(position)
        if self.kind == "regression":
            return f"{number(low)} to {number(high)}"
        return steps_text(round(low), round(high) - 1)


def _end(histogram: Histogram) -> float:
    start = max(histogram.counts) * histogram.width
    classes = histogram.classes or 0
    return min(start + histogram.width, classes if classes > start else math.inf)


def total(histogram: Histogram) -> float:
    return sum(histogram.counts.values()) + histogram.ignored + histogram.out_of_range or 1


def changes(first: Histogram, latest: Histogram, bins: Bins) -> dict[int, str]:
    """The bins that are "new" or "gone" in the latest epoch."""
    if bins.kind != "classes":
        return {}
    before, now, progress = bins.counts(first), bins.counts(latest), total(latest) / total(first)
    # An epoch that has just begun lacks many classes by chance.
    missed = (p for p, count in before.items() if progress >= NEARLY_WHOLE or count * progress >= LEAST_MISSED)
    # Where the class count is unknown, a label that the first epoch never had is the best sign of a stray.
    return {p: "new" for p in now if p not in before} | {p: "gone" for p in missed if p not in now}
