"""How long a process may go without progress. It is told the time, and reads nothing."""

from __future__ import annotations

from typing import NamedTuple

from stepwatch.schema.vitals import Activity
from stepwatch.watchdog.stacks import Region
from stepwatch.watchdog.status_dir import Pace

WAITING_SECONDS = 5
LEAST_SECONDS = 60
TIMES_THE_LONGEST = 10
TIMES_A_STALL = 2
UNFAMILIAR = 5
"""The least limit's multiple between epochs and in the first steps, where slow things happen for the first time."""
BUSY = 10
FIRST_STEPS = 3


class Observation(NamedTuple):
    step: int
    """Counted from the first that this process has trained."""
    progressed: bool = False
    paused: bool = False
    busy: bool = False
    region: Region | None = None
    """None while there is no stack to tell by."""


class StallDetector:
    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        self.activity: Activity = "starting"
        self.quiet = 0.0
        self.limit: float | None = None
        self._idle = 0.0
        self._step = 0

    def observe(self, seconds: float, seen: Observation, tuning: float = 1) -> None:
        """`seconds` have passed since the last sighting, not counting any for which the observer itself slept."""
        if seen.progressed:
            self._learn(seconds)
            self._step, self.activity, self.quiet, self._idle = seen.step, "training", 0, 0
        elif seen.paused:
            self.activity, self.quiet, self._idle = "paused", 0, 0
        else:
            self.quiet += seconds
            self._idle = 0 if seen.busy else self._idle + seconds
            self.activity = self._judge(seen, tuning)

    def is_due(self, tuning: float = 1) -> bool:
        """Whether the shortest of the limits has passed."""
        return self.quiet > self._limit(1, tuning)

    def _judge(self, seen: Observation, tuning: float) -> Activity:
        if seen.region == "outside":
            self._idle = 0
            return "elsewhere"
        if self.activity == "stalled":
            return "stalled"
        familiar = seen.region != "epoch" and seen.step >= FIRST_STEPS
        self.limit = self._limit(1 if familiar else UNFAMILIAR, tuning)
        # Work between epochs, or a first compilation, may take any time. Within a step, it is more likely a spin.
        if seen.region and familiar and self.quiet > self._limit(BUSY, tuning):
            self.limit = self._limit(BUSY, tuning)
            return "stalled"
        if seen.region and self._idle > self.limit:
            return "stalled"
        return "waiting" if self.quiet > WAITING_SECONDS * min(tuning, 1) else "training"

    def _limit(self, multiple: float, tuning: float) -> float:
        pace = self.pace
        least = max(LEAST_SECONDS * multiple, TIMES_THE_LONGEST * pace.longest)
        return max(tuning * least, TIMES_A_STALL * pace.longest_stall)

    def _learn(self, seconds: float) -> None:
        # The first step's compilation says nothing of the later ones.
        if self._step < FIRST_STEPS - 1 or not self.quiet:
            return
        pace, spell = self.pace, self.quiet + seconds
        if self.activity == "stalled":
            self.pace = Pace(pace.longest, max(pace.longest_stall, spell))
        elif self.activity != "elsewhere":
            self.pace = Pace(max(pace.longest, spell), pace.longest_stall)
