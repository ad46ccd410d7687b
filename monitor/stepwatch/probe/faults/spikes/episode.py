"""The steps that follow an unusual loss or gradient, until the run is back to normal or has clearly been harmed."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field

from stepwatch.probe.diagnosis.explain.spike import Height
from stepwatch.probe.stats.levels import Level
from stepwatch.schema.records import Incident

QUIET_STEPS = 12
"""Momentum pays a gradient out slowly, so its harm may show only some steps later."""
LASTING_STEPS = 24
RATE_JUMP = 2


def raised(level: Level) -> float:
    """A loss above this is high for a run that is known to have been disturbed."""
    return min(level.bar, level.times(level.median, 4))


@dataclass
class Episode:
    began: int
    rate_before: float | None
    rate: float | None = None
    """The highest learning rate since."""
    steps_at_that_rate: int = 0
    heights: list[Height] = field(default_factory=list)
    quiet: int = 0
    high_steps: int = 0
    incident: Incident | None = None
    is_explained: bool = False
    """A batch of this rank has caused it."""
    was_harmful: bool = False

    def add(self, height: Height, rate: float | None, *, is_high: bool) -> None:
        self.heights.append(height)
        self.quiet = 0 if is_high else self.quiet + 1
        self.high_steps += is_high
        self.steps_at_that_rate += 1
        if rate is not None and rate > (self.rate or 0):
            self.rate, self.steps_at_that_rate = rate, 0

    def explain(self, incident: Incident) -> None:
        self.incident, self.is_explained = incident, True

    def note_harm(self, incident: Incident | None) -> None:
        self.incident, self.was_harmful = incident or self.incident, True

    @property
    def is_calm(self) -> bool:
        """Nothing so far gives reason to doubt the weights."""
        return not self.heights or (self.quiet >= QUIET_STEPS // 3 and not (self.is_explained or self.has_lasted))

    @property
    def has_lasted(self) -> bool:
        return self.high_steps >= 3

    @property
    def is_over(self) -> bool:
        return self.quiet >= QUIET_STEPS or len(self.heights) >= 2 * LASTING_STEPS

    @property
    def rate_has_jumped(self) -> bool:
        return bool(self.rate and self.rate_before and self.rate >= RATE_JUMP * self.rate_before)

    @property
    def losses(self) -> list[float]:
        return [height.loss for height in self.heights if not math.isnan(height.loss)]

    @property
    def latest_loss(self) -> float:
        return statistics.median(self.losses[-QUIET_STEPS:])

    @property
    def has_climbed(self) -> bool:
        """Weights go wrong over several updates. A change that the script makes is there at once."""
        return max(self.losses) > 10 * abs(self.losses[0])

    @property
    def is_still_climbing(self) -> bool:
        """Then it is no leap, but what the rule `divergence` is for."""
        if self.rate_has_jumped:
            return self.steps_at_that_rate < QUIET_STEPS
        earlier = statistics.median(self.losses[-2 * QUIET_STEPS : -QUIET_STEPS])
        return self.has_climbed and self.latest_loss > 2 * abs(earlier)

    def has_done_harm(self, level: Level, norms: Level, untrained: float) -> bool:
        """The loss has been well above an untrained model's, and is still many times what it was.

        A warm restart, a new task or a layer that is reset raises it too, but not that far.
        """
        if len(losses := self.losses) < LASTING_STEPS or not level.is_established:
            return False
        # A loss that only reports, as a policy's does, can rise from nothing while the gradient stays as it was.
        if not (self.is_explained or any(height.norm > norms.times(norms.top, 2) for height in self.heights)):
            return False
        # The snapshot is of the latest step, which has to show it.
        peak, latest = max(losses), min(self.latest_loss, losses[-1])
        if level.origin < 0 and latest <= level.limit():
            return False
        has_a_cause = self.rate_has_jumped or self.is_explained
        is_high = latest > (
            level.times(level.median, 4) if has_a_cause else max(level.bar, level.times(level.median, 10))
        )
        return is_high and peak > (3 if has_a_cause else 10) * untrained
