"""Several updates in a row used gradients that still include the earlier ones. Gradient accumulation does not count."""

from __future__ import annotations

from collections.abc import Iterator

from stepwatch.rules import Rule
from stepwatch.rules.loop.facts import LoopFacts, LoopWarning, needed

RULE = Rule("gradients-not-cleared", "warning", "call optimizer.zero_grad() after each optimizer.step()")

UPDATES_IN_A_ROW = 10


class GradientsNotCleared:
    def __init__(self, patience: float) -> None:
        self._needed = needed(UPDATES_IN_A_ROW, patience)
        self._streaks: dict[int, tuple[int, int]] = {}
        """For each optimizer, its latest such update and how many there were in a row."""

    def observe(self, facts: LoopFacts) -> Iterator[LoopWarning]:
        for update in (update for update in facts.updates if update.reused_gradients):
            latest, streak = self._streaks.get(update.key, (0, 0))
            streak = streak + 1 if update.number == latest + 1 else 1
            self._streaks[update.key] = update.number, streak
            if streak >= self._needed:
                summary = f"the last {streak} updates by {update.optimizer} each used the sum of all gradients so far"
                yield LoopWarning(summary, site=update.site)


DETECTOR = GradientsNotCleared
