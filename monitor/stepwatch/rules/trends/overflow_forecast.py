"""A magnitude is growing at a steady rate that will take it past its dtype's limit, or the argument of a log, a square
root or a division is shrinking toward 0 in the same way. Large values that are stable do not count. Where the
growth is slowing down or uneven, no number of steps is given."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from stepwatch.rules import ENDED, NONFINITE, Condition, Rule
from stepwatch.rules.trends._series import Lapse, Trends, Window
from stepwatch.schema.records import Step
from stepwatch.text.explanation import number

RULE = Rule(
    "overflow-forecast",
    "warning",
    "find what grows with every step: a learning rate, a temperature, a loss weight or an output without a bound",
    foretells=NONFINITE,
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
_FLOOR = "keep it away from 0, as with x.clamp_min(1e-12); in float16, use 1e-6"
FIXES = {
    "the argument of log": f"use log_softmax or logsigmoid in place of softmax or sigmoid and log, or {_FLOOR}",
    "the result of sqrt": _FLOOR,
    "the denominator of div": _FLOOR,
    "the largest result of": "scale the factors before the product, or work it out in float32, outside autocast",
}
"""By how the subject begins."""


_ALARMING_LEVELS = {
    (dtype, shrinks): math.log(limits.alarming)
    for shrinks, table in ((False, LIMITS), (True, LIMITS_NEAR_ZERO))
    for dtype, limits in table.items()
}
_Value = tuple[str, str | None, str, float, bool]
"""Its subject, module, dtype and size, and whether the danger is that it shrinks."""


class OverflowForecast:
    def __init__(self, patience: float = 1) -> None:
        self._least_rise = math.log(LEAST_GROWTH) * patience
        self._trends, self._lapse = Trends((3, 6, 12, 96)), Lapse()

    def observe(self, step: Step) -> Condition | None:
        found = None
        for value in _values(step) if step.phase == "train" else ():
            subject, _, dtype, size, shrinks = value
            alarming = _ALARMING_LEVELS.get((dtype, shrinks))
            if alarming is None or not 0 < size < math.inf:
                continue
            level = -math.log(size) if shrinks else math.log(size)
            for window in self._trends.add(subject, step.step, level, alarming):
                if window.levels[-1] >= alarming and (condition := self._forecast(value, window)):
                    found = condition if found is None or _ends_much_sooner(condition, found) else found
        return found or (ENDED if self._lapse.is_over(step.step) else None)

    def _forecast(self, value: _Value, window: Window) -> Condition | None:
        subject, module, dtype, _, shrinks = value
        largest = (LIMITS_NEAR_ZERO if shrinks else LIMITS)[dtype].largest
        level, edge = window.levels[-1], math.log(largest)
        if level >= edge or window.rise < self._least_rise or edge - level > HORIZON_IN_WINDOWS * window.rise:
            return None
        # float16 is so narrow that healthy values come near its limit, and the trend has to be cleaner.
        if not (window.rises_steadily() if dtype == "float16" else window.rises_steadily(0.1, 0.5)):
            return None
        self._lapse.confirm(window)
        then, now = (number(math.exp(-window.levels[at] if shrinks else window.levels[at])) for at in (0, -1))
        end = f"rounds to 0 in {dtype}" if shrinks else f"passes {dtype}'s {number(largest)}"
        course = f"{subject} {'shrank' if shrinks else 'grew'} from {then} to {now} in {window.span} steps"
        fix = next((fix for words, fix in FIXES.items() if subject.startswith(words)), None)
        if window.is_slowing or window.is_noisy:
            pace = "slowing down" if window.is_slowing else "uneven"
            return Condition(f"{course}; that is {pace}, but if it goes on the value {end}", module, fix=fix)
        left = window.steps_until(edge)
        summary = f"{course}; at this rate it {end} in {left[0]} to {left[1]} steps"
        return Condition(summary, module, steps_left=left, fix=fix)


def _ends_much_sooner(later_place: Condition, first: Condition) -> bool:
    """A squared error overflows long before the output that it is made from."""
    return bool(later_place.steps_left and first.steps_left and 1.5 * later_place.steps_left[1] < first.steps_left[1])


def _values(step: Step) -> Iterator[_Value]:
    """In the order of the computation, so that the earliest place that grows is the one named."""
    for name, stats in step.fields.items():
        if stats.dtype in LIMITS:
            yield f"batch field {name}", None, stats.dtype, stats.magnitude, False
    for name, layer in step.layers.items():
        if layer.activation:
            yield f"the output of {name}", name, layer.activation.dtype, layer.activation.magnitude, False
    if step.output:
        yield "the model's output", None, step.output.dtype, step.output.magnitude, False
    for name, edge in step.edges.items():
        yield name, None, edge.dtype, edge.value, edge.toward_zero
    if step.loss is not None:
        yield "the loss", None, "float32", abs(step.loss), False
    if step.gradient_norm is not None:
        yield "the gradient norm", None, "float32", abs(step.gradient_norm), False


DETECTOR = OverflowForecast
