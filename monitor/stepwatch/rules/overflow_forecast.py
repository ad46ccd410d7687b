"""A magnitude is growing at a steady rate that will take it past its dtype's limit, or the argument of a log, a square
root or a division is shrinking toward 0 in the same way. Large values that are stable do not count."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from stepwatch.explanation import number
from stepwatch.records import Step
from stepwatch.rules import ENDED, Condition, Rule
from stepwatch.rules._trend import Lapse, Trends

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
# Of the reciprocal. The usual epsilons put a floor under a value before it is alarming.
LIMITS_NEAR_ZERO = {"float16": Limits(1.6e7, 2e6), "bfloat16": Limits(1e38, 1e15), "float32": Limits(1e38, 1e15)}
LEAST_GROWTH = 4
HORIZON_IN_WINDOWS = 25


class _Value(NamedTuple):
    subject: str
    module: str | None
    dtype: str
    size: float
    shrinks: bool = False


class OverflowForecast:
    def __init__(self, patience: float = 1) -> None:
        self._least_rise = math.log(LEAST_GROWTH) * patience
        self._trends, self._lapse = Trends((3, 6, 12, 96)), Lapse()

    def observe(self, step: Step) -> Condition | None:
        found = None
        for value in _values(step) if step.phase == "train" else ():
            limits = (LIMITS_NEAR_ZERO if value.shrinks else LIMITS).get(value.dtype)
            if limits is None or not 0 < value.size < math.inf:
                continue
            sign, edge = -1 if value.shrinks else 1, math.log(limits.largest)
            for window in self._trends.add(value.subject, step.step, sign * math.log(value.size)):
                level = window.levels[-1]
                is_large = math.log(limits.alarming) <= level < edge and window.rise >= self._least_rise
                # float16 is so narrow that healthy values come near its limit, and the trend has to be cleaner.
                is_steady = window.rises_steadily() if value.dtype == "float16" else window.rises_steadily(0.1, 0.5)
                if is_large and is_steady and edge - level <= HORIZON_IN_WINDOWS * window.rise:
                    self._lapse.confirm(window)
                    then, now = (number(math.exp(sign * window.levels[at])) for at in (0, -1))
                    left = window.steps_until(edge)
                    end = (
                        f"rounds to 0 in {value.dtype}"
                        if value.shrinks
                        else f"passes {value.dtype}'s {number(limits.largest)}"
                    )
                    course = f"{'shrank' if value.shrinks else 'grew'} from {then} to {now} in {window.span} steps"
                    summary = f"{value.subject} {course}; at this rate it {end} in {left[0]} to {left[1]} steps"
                    found = found or Condition(summary, value.module, steps_left=left)
        return found or (ENDED if self._lapse.is_over(step.step) else None)


def _values(step: Step) -> Iterator[_Value]:
    """In the order of the computation, so that the earliest place that grows is the one named."""
    for name, stats in step.fields.items():
        yield _Value(f"batch field {name}", None, stats.dtype, stats.magnitude)
    for name, layer in step.layers.items():
        if layer.activation:
            yield _Value(f"the output of {name}", name, layer.activation.dtype, layer.activation.magnitude)
    if step.output:
        yield _Value("the model's output", None, step.output.dtype, step.output.magnitude)
    for name, edge in step.edges.items():
        yield _Value(name, None, edge.dtype, edge.value, edge.toward_zero)
    for subject, size in (("the loss", step.loss), ("the gradient norm", step.gradient_norm)):
        if size is not None:
            yield _Value(subject, None, "float32", abs(size))
