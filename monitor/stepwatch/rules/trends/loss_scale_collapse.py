"""GradScaler's scale has sunk below 1: the gradients overflow even unscaled. Its routine skips do not count."""

from __future__ import annotations

from stepwatch.rules import ENDED, NONFINITE, Condition, Rule
from stepwatch.schema.records import Step
from stepwatch.text.explanation import number

RULE = Rule(
    "loss-scale-collapse",
    "warning",
    "look for a loss term that keeps growing or a gradient that is always NaN, or use bfloat16, which needs no scaler",
    foretells=NONFINITE,
)


class LossScaleCollapse:
    def __init__(self, patience: float = 1) -> None:
        self._floor, self._highest, self._is_open = 1 / patience, (0.0, 0), False

    def observe(self, step: Step) -> Condition | None:
        scale = step.loss_scale
        if scale is None:
            return None
        self._highest = highest, when = max(self._highest, (scale, step.step))
        if scale < self._floor and highest >= 8 * scale:
            self._is_open = True
            return Condition(f"the loss scale has sunk from {number(highest)} at step {when} to {number(scale)}")
        if self._is_open and scale >= 4 * self._floor:
            self._is_open = False
            return ENDED
        return None


DETECTOR = LossScaleCollapse
