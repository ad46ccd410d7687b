"""Most batches have no part in any update. This happens when `backward()` or `optimizer.step()` stands outside the
loop over the batches, or when a loop that accumulates gradients clears them after every batch. A `zero_grad` is checked
only for torch's own optimizers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from stepwatch.rules import Rule
from stepwatch.rules.loop.facts import Discarded, LoopFacts, LoopWarning, needed

RULE = Rule(
    "gradients-discarded",
    "warning",
    "call backward() and step() for every batch; to accumulate gradients, call zero_grad() only after a step()",
)

UPDATES, BATCHES = 3, 30
LEAST_SHARE = 0.75
"""The batches that are left over at an epoch's end add to one update's count."""
_CLEARED = "this line clears the others' gradients unused", None
_NEVER_COMPUTED = (
    "this line is not reached for the others",
    "call backward() for every batch: check that this line is indented as far as the one that computes the loss",
)


class GradientsDiscarded:
    def __init__(self, patience: float) -> None:
        self._updates_needed, self._batches_needed = needed(UPDATES, patience), needed(BATCHES, patience)
        self._latest: Discarded | None = None
        self._updates: Counter[int] = Counter()
        """Of the latest updates in a row that have all lost batches, how many have lost each number of them."""

    def observe(self, facts: LoopFacts) -> Iterator[LoopWarning]:
        if (now := facts.discarded) is None:
            return
        # A script that passes over bad batches does so at odd times.
        if not (self._latest and (self._latest.update + 1, self._latest.site) == (now.update, now.site)):
            self._updates.clear()
        self._latest = now
        self._updates[now.batches] += 1
        alike = self._updates[now.batches]
        is_regular = alike >= max(self._updates_needed, LEAST_SHARE * self._updates.total())
        if is_regular and alike * now.batches >= self._batches_needed:
            why, fix = _CLEARED if now.had_a_backward_pass else _NEVER_COMPUTED
            yield LoopWarning(f"only 1 batch in {now.batches + 1:,} is learnt from: {why}", fix, site=now.site)


DETECTOR = GradientsDiscarded
