"""The recent course of a series, at several time scales. Summarising blocks of steps keeps lone spikes out."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

BLOCKS = 5
MOST_SERIES = 4096


class Window(NamedTuple):
    steps: tuple[int, ...]
    levels: tuple[float, ...]

    @property
    def span(self) -> int:
        return self.steps[-1] - self.steps[0]

    @property
    def rise(self) -> float:
        return self.levels[-1] - self.levels[0]

    @property
    def rates(self) -> list[float]:
        points = zip(self.steps, self.levels, strict=True)
        return [(b - a) / (t - s) for (s, a), (t, b) in itertools.pairwise(points)]

    def rises_steadily(self, slowest: float = 1 / 3, latest: float = 0.7) -> bool:
        """A jump, or growth that is levelling off, is not a trend to extend."""
        mean, rates = self.rise / self.span, self.rates
        return mean > 0 and min(rates) >= slowest * mean and rates[-1] >= latest * mean

    def steps_until(self, level: float) -> tuple[int, int]:
        room, rates = max(level - self.levels[-1], 0), self.rates
        # The newest level describes its whole block, and growth that has been speeding up may go on doing so.
        lag, fastest = self.span / (BLOCKS - 1) / 2, max(rates) * min(max(1, rates[-1] / rates[0]), 1.5)
        return max(1, int(0.8 * (room / fastest - lag))), max(
            1, math.ceil(1.2 * room / max(min(rates), self.rise / self.span / 2))
        )


class Trends:
    """Many named series."""

    def __init__(self, sizes: Sequence[int], summary: Callable[[list[float]], float] = statistics.median) -> None:
        self._sizes, self._summary = sizes, summary
        self._series: dict[str, list[tuple[list[float], deque[tuple[int, float]]]]] = {}

    def add(self, name: str, step: int, value: float) -> Iterator[Window]:
        """The windows that this value completes."""
        if name not in self._series and len(self._series) < MOST_SERIES:
            self._series[name] = [([], deque(maxlen=BLOCKS)) for _ in self._sizes]
        windows = []
        for size, (block, points) in zip(self._sizes, self._series.get(name, ()), strict=False):
            if math.isfinite(value) and not (points and points[-1][0] >= step):
                block.append(value)
            if len(block) >= size:
                points.append((step, self._summary(block)))
                block.clear()
                if len(points) == BLOCKS:
                    windows.append(Window(*zip(*points, strict=True)))
        return iter(windows)


class Lapse:
    """Tells when a forecast has gone unconfirmed for long enough to be over."""

    def __init__(self) -> None:
        self._until: int | None = None

    def confirm(self, window: Window) -> None:
        self._until = max(self._until or 0, window.steps[-1] + max(2 * window.span, 200))

    def is_over(self, step: int) -> bool:
        if self._until is None or step <= self._until:
            return False
        self._until = None
        return True
