"""The recent course of a series, at several time scales. Summarising blocks of steps keeps lone spikes out."""

from __future__ import annotations

import itertools
import math
import operator
import statistics
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stepwatch.records import Stats

BLOCKS = 5
MOST_SERIES = 4096
MOST_PUT_OFF = 96
Summary = Callable[[Sequence[float]], float]
Column = tuple[str, list[Any], float]
"""A series' name, its value or None at each of some steps, and its alarming level."""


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
        if not self.levels[-1] > self.levels[0]:
            return False
        mean, rates = self.rise / self.span, self.rates
        return min(rates) >= slowest * mean and rates[-1] >= latest * mean

    def steps_until(self, level: float) -> tuple[int, int]:
        room, rates = max(level - self.levels[-1], 0), self.rates
        # The newest level describes its whole block, and growth that has been speeding up may go on doing so.
        lag, fastest = self.span / (BLOCKS - 1) / 2, max(rates) * min(max(1, rates[-1] / rates[0]), 1.5)
        return max(1, int(0.8 * (room / fastest - lag))), max(
            1, math.ceil(1.2 * room / max(min(rates), self.rise / self.span / 2))
        )


class Trends:
    """Many named series."""

    def __init__(self, sizes: Sequence[int], summary: Summary = statistics.median) -> None:
        self._sizes, self._summary = sizes, summary
        self._series: dict[str, _Series] = {}

    def add(self, name: str, step: int, value: float, alarming: float = -math.inf) -> Sequence[Window]:
        """The windows that this finite value completes. Those whose last level is below `alarming` may be left out.

        This runs for every quantity of every step, so a value is only noted until someone may want its window.
        """
        series = self._series.get(name)
        if series is None:
            if len(self._series) >= MOST_SERIES:
                return ()
            series = self._series[name] = _Series(self._sizes, self._summary)
        if step <= series.last_step:
            return ()
        series.last_step = step
        series.steps.append(step)
        series.values.append(value)
        if value > series.peak:
            series.peak = value
        if len(series.values) < (MOST_PUT_OFF if series.peak < alarming else series.due):
            return ()
        return series.catch_up()

    def add_quietly(self, steps: list[int], columns: Sequence[Column]) -> bool:
        """Add the logarithms of all these values at once, if none of them can complete an alarming window."""
        if not all(map(operator.lt, steps, steps[1:])):
            return False
        for name, values, alarming in columns:
            series = self._series.get(name)
            if series is None or series.last_step >= steps[0] or None in values:
                return False
            if not (min(values) > 0 and math.isfinite(sum(values))):
                return False
            if max(series.peak, math.log(max(values))) >= alarming:
                return False
        for name, values, _ in columns:
            series = self._series[name]
            series.last_step, series.peak = steps[-1], max(series.peak, math.log(max(values)))
            series.steps.fromlist(steps)
            series.values.fromlist([*map(math.log, values)])
            if len(series.values) >= MOST_PUT_OFF:
                series.catch_up()
        return True


class _Series:
    __slots__ = ("_scales", "_sizes", "_summary", "due", "last_step", "peak", "steps", "values")

    def __init__(self, sizes: Sequence[int], summary: Summary) -> None:
        self._sizes, self._summary = sizes, summary
        self._scales: list[tuple[int, array[float], list[tuple[int, float]]]] = []
        """Each size's unfinished block and latest points. Most layers' series are too short to need them."""
        self.steps, self.values = array("q"), array("d")
        self.last_step, self.due = -1, min(sizes)
        self.peak = -math.inf
        """No value in an unfinished block is higher."""

    def catch_up(self) -> list[Window]:
        steps, values, windows = self.steps, self.values, []
        self.steps, self.values, self.due = array("q"), array("d"), MOST_PUT_OFF
        self._scales = self._scales or [(size, array("d"), []) for size in self._sizes]
        for size, block, points in self._scales:
            earlier = len(block)
            block += values
            if len(block) >= size:
                for end in range(size, len(block) + 1, size)[-BLOCKS:]:
                    points.append((steps[end - earlier - 1], self._summary(block[end - size : end])))
                del block[:end], points[:-BLOCKS]
                if not block and len(points) == BLOCKS:
                    windows.append(Window(*zip(*points, strict=True)))
            if size - len(block) < self.due:
                self.due = size - len(block)
        if len(self._scales[-1][1]) < len(values):
            self.peak = max([max(block) for _, block, _ in self._scales if block], default=-math.inf)
        return windows


class Lapse:
    """Tells when a forecast has gone unconfirmed for long enough to be over."""

    def __init__(self) -> None:
        self._until: int | None = None

    def confirm(self, window: Window) -> None:
        self._until = max(self._until or 0, window.steps[-1] + max(2 * window.span, 200))

    @property
    def is_running(self) -> bool:
        return self._until is not None

    def is_over(self, step: int) -> bool:
        if self._until is None or step <= self._until:
            return False
        self._until = None
        return True


def magnitudes(tensors: Sequence[Stats | None]) -> list[float | None]:
    return [max(abs(stats.min), abs(stats.max)) if stats else None for stats in tensors]
