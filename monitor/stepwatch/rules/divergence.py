"""The loss, the gradient norm, the logits, the attention scores or the size of the updates has kept growing, to far
beyond where the run began. A spike that recovers does not count."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from stepwatch.explanation import number
from stepwatch.records import Step
from stepwatch.rules import ENDED, Condition, Rule
from stepwatch.rules._trend import Trends, Window

RULE = Rule("divergence", "warning", "lower the learning rate or check its schedule, and clip the gradients")

START_VALUES = 15


class _Series(NamedTuple):
    subject: str
    value: float
    floor: float
    """Below this it is never alarming, however much it has grown."""
    times_the_start: float
    must_accelerate: bool = True
    """Values in reinforcement learning and in GANs grow a long way when all is well, but ever more slowly."""


class Divergence:
    def __init__(self, patience: float = 1) -> None:
        self._patience = patience
        self._trends = Trends((3, 8, 32, 128))
        self._starts: dict[str, list[float]] = {}
        self._open: tuple[str, float] | None = None

    def observe(self, step: Step) -> Condition | None:
        found = None
        for series in _series(step) if step.phase == "train" else ():
            if not 0 < series.value < math.inf:
                continue
            start = self._starts.setdefault(series.subject, [])
            if len(start) < START_VALUES:
                start.append(series.value)
            for window in self._trends.add(series.subject, step.step, math.log(series.value)):
                # The lower of the two, so that a run that diverges from its first step has a start to compare with.
                began = min(statistics.median(start), max(start[:3]))
                bar = math.log(max(series.floor, series.times_the_start * began) * self._patience)
                if window.levels[-1] > bar and _keeps_growing(window, bar, series.must_accelerate):
                    self._open = self._open or (series.subject, bar)
                    then, now = number(math.exp(window.levels[0])), number(math.exp(window.levels[-1]))
                    course = f"grew from {then} to {now} in {window.span} steps; it began at {number(began)}"
                    found = found or Condition(f"{series.subject} {course}")
                elif self._open and self._open[0] == series.subject and max(window.levels) < self._open[1] - 0.7:
                    self._open = None
                    return ENDED
        return found


def _keeps_growing(window: Window, bar: float, must_accelerate: bool) -> bool:
    if window.rise >= math.log(4) and window.rises_steadily(slowest=0.1, latest=0.8):
        return True
    # A classifier that has been far worse than chance for dozens of steps is not having a spike.
    return not must_accelerate and window.span >= 32 and min(window.levels[-3:]) > bar and window.rise > 0


def _series(step: Step) -> Iterator[_Series]:
    classes = step.labels.classes if step.labels and step.labels.kind == "classes" else None
    if step.loss is not None:
        if classes and step.loss > 0:
            yield _Series("the loss", step.loss, 4 * math.log(max(classes, 2)), 4, must_accelerate=False)
        else:
            yield _Series("the loss", abs(step.loss), 10 if step.epoch else 1000, 50)
    if step.gradient_norm is not None:
        yield _Series("the gradient norm", step.gradient_norm, 1000, 1000)
    if classes and step.output:
        yield _Series("the largest logit", step.output.magnitude, 300, 100)
    if step.attention_score is not None:
        yield _Series("the bound on the attention scores", step.attention_score, 2000, 100)
    if step.update_ratio is not None:
        yield _Series("the ratio of an update to the weights", step.update_ratio, 0.3, 30)
