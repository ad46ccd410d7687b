"""How high a run's loss or gradient norm usually is, and how much it varies.

Variation is measured in ratios, not in standard deviations. On that scale even a heavy tail is short.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections import deque
from collections.abc import Sequence

WINDOW = 128
SPREADS_TO_THE_LIMIT = 5
SPREAD_DECAY = 0.98
"""For each block. A run that was once erratic gets the benefit of the doubt for some thousands of steps."""
_SHORT_BLOCK = 8
_SIGNED_SPREAD = math.log(2)


class Level:
    def __init__(self, margin: float, patience: float) -> None:
        """A value is unusual once it is `margin` times the highest of the recent ordinary ones."""
        self._margin, self._patience = margin * patience, patience
        self._window: deque[float] = deque(maxlen=WINDOW)
        self._spread = 0.0
        self.origin = 0.0
        """Ratios are taken from here. It is below 0 for a loss that can be negative."""
        self.start = self.median = self.top = math.inf
        """The size of the run's first values, the median of its latest, and its highest recent ordinary one."""
        self.bar = self.limit = math.inf
        """A value above the bar is unusual. One above the limit is far beyond the run's own variation."""

    def learn(self, block: Sequence[float]) -> None:
        if not block:
            return
        is_first = not self._window
        self._window.extend(block)
        window, latest = sorted(self._window), sorted(block)
        self.median, low, high = _quantile(latest, 0.5), _quantile(window, 0.1), _quantile(window, 0.9)
        if is_first:
            self.start = statistics.median(map(abs, block))
        is_signed = window[0] < 0 or low == 0 or self.median == 0
        self.origin = min(low, self.median) - ((high - low) or window[-1] - low or self.start) if is_signed else 0.0
        if not is_signed:
            # From each value to the next, so that a trend does not count as variation.
            rises = sorted(later / value for value, later in itertools.pairwise(block) if value > 0)
            # Two spikes in a short first block would pass for its variation, which must not be remembered.
            earlier = self._spread * SPREAD_DECAY if len(window) - len(block) > _SHORT_BLOCK else 0
            self._spread = max(math.log(max(_quantile(rises or [1], 0.9), 1)), earlier)
        spread = max(self._spread, _SIGNED_SPREAD * is_signed)
        reach = self.times(self.median, max(math.exp(min(SPREADS_TO_THE_LIMIT * spread, 100)), 1.5) * self._patience)
        reach = min(reach, max(self.times(_quantile(window, 0.6), 1000), 10 * self.start) * self._patience)
        self.top = next((value for value in reversed(window) if value <= reach), self.median)
        # Nothing can be said of a series that has been 0 throughout.
        self.bar = self.times(self.top, self._margin) if self.top > self.origin else math.inf
        self.limit = max(reach, self.bar)

    @property
    def is_established(self) -> bool:
        """Until then, what looks far beyond the run's variation may only be a kind of batch that has not come yet."""
        return len(self._window) >= WINDOW // 3

    def times(self, value: float, factor: float) -> float:
        return self.origin + (value - self.origin) * factor

    def exceeds(self, value: float, factor: float) -> bool:
        """Whether it is unusual, and at least `factor` times the highest ordinary value."""
        return value > max(self.bar, self.times(self.top, factor * self._patience))

    def halfway_to(self, value: float) -> float:
        """On the scale of ratios, from the highest ordinary value."""
        return self.origin + math.sqrt(self.top - self.origin) * math.sqrt(value - self.origin)


def _quantile(ordered: Sequence[float], share: float) -> float:
    return ordered[round(share * (len(ordered) - 1))]
