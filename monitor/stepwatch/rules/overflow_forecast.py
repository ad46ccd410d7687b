"""A magnitude has been growing at a steady rate that will take it past the limit of its dtype."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from stepwatch.explanation import number
from stepwatch.records import Stats, Step
from stepwatch.rules import Rule

RULE = Rule(
    "overflow-forecast",
    "warning",
    "find what grows with every step: a learning rate, a temperature, a loss weight or an output without a bound",
)


class Limits(NamedTuple):
    largest: float
    alarming: float
    """Healthy runs grow fast too at their start, but not to this size."""


LIMITS = {"float16": Limits(65504, 2048), "bfloat16": Limits(3.39e38, 1e9), "float32": Limits(3.4e38, 1e9)}
BLOCK_SIZES = (3, 12, 96)
BLOCKS = 5
LEAST_GROWTH = 4
HORIZON_IN_WINDOWS = 25
MOST_SERIES = 8192


class Forecast(NamedTuple):
    summary: str
    module: str | None
    steps_left: tuple[int, int]


class _Trend:
    """The medians of the last few blocks of one series, on a log scale. Medians keep lone spikes out."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._block: list[float] = []
        self._medians: deque[tuple[int, float]] = deque(maxlen=BLOCKS)

    def add(self, step: int, level: float, limits: Limits) -> tuple[str, tuple[int, int]] | None:
        self._block.append(level)
        if len(self._block) < self._size:
            return None
        self._medians.append((step, statistics.median(self._block)))
        self._block.clear()
        return self._judge(limits) if len(self._medians) == BLOCKS else None

    def _judge(self, limits: Limits) -> tuple[str, tuple[int, int]] | None:
        (first_step, first), (step, level) = self._medians[0], self._medians[-1]
        if level < math.log(limits.alarming) or level - first < math.log(LEAST_GROWTH):
            return None
        rates = [(b - a) / (t - s) for (s, a), (t, b) in itertools.pairwise(self._medians)]
        mean = (level - first) / (step - first_step)
        # A jump, or growth that is levelling off, is not a trend to extend.
        if min(rates) < mean / 3 or rates[-1] < 0.7 * mean:
            return None
        room = math.log(limits.largest) - level
        if room / mean > HORIZON_IN_WINDOWS * (step - first_step):
            return None
        # The newest median describes the middle of its block.
        lag = (step - first_step) / (BLOCKS - 1) / 2
        soonest, latest = max(1, int(0.8 * (room / max(rates) - lag))), math.ceil(1.2 * room / min(rates))
        growth = f"grew from {number(math.exp(first))} to {number(math.exp(level))} in {step - first_step} steps"
        return growth, (soonest, latest)


class OverflowForecast:
    """Follows every magnitude in one process's training steps, in constant memory."""

    def __init__(self) -> None:
        self._trends: dict[str, list[_Trend]] = {}
        self._step = 0

    def observe(self, step: Step) -> Forecast | None:
        if step.phase != "train" or step.step <= self._step:
            return None
        self._step = step.step
        for subject, module, dtype, magnitude in _magnitudes(step):
            limits = LIMITS.get(dtype)
            if limits is None or not 0 < magnitude < limits.largest:
                continue
            if subject not in self._trends and len(self._trends) < MOST_SERIES:
                self._trends[subject] = [_Trend(size) for size in BLOCK_SIZES]
            for trend in self._trends.get(subject, ()):
                if found := trend.add(step.step, math.log(magnitude), limits):
                    growth, (soonest, latest) = found
                    outlook = (
                        f"at this rate it passes {dtype}'s {number(limits.largest)} in {soonest} to {latest} steps"
                    )
                    return Forecast(f"{subject} {growth}; {outlook}", module, (soonest, latest))
        return None


def _magnitudes(step: Step) -> Iterator[tuple[str, str | None, str, float]]:
    """In the order of the computation, so that the earliest place that grows is the one named."""
    tensors: list[tuple[str, str | None, Stats | None]] = [
        (f"batch field {n}", None, s) for n, s in step.fields.items()
    ]
    tensors += [(f"the output of {name}", name, layer.activation) for name, layer in step.layers.items()]
    tensors.append(("the model's output", None, step.output))
    for subject, module, stats in tensors:
        if stats:
            yield subject, module, stats.dtype, stats.magnitude
    for subject, value in (("the loss", step.loss), ("the gradient norm", step.gradient_norm)):
        if value is not None:
            yield subject, None, "float32", abs(value)
