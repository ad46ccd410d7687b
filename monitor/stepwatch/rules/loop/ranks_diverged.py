"""Ranks that train copies of one model no longer hold the same weights."""

from __future__ import annotations

import math
from collections.abc import Iterator

from stepwatch.rules import Rule
from stepwatch.rules.loop.facts import LoopFacts, LoopWarning, needed
from stepwatch.text.explanation import listed

RULE = Rule(
    "ranks-diverged",
    "warning",
    "call the DistributedDataParallel wrapper, not its .module, and give every rank the same updates",
)

LOOKS_IN_A_ROW = 2
# Replicas agree to the bit on like hardware. Unlike GPUs round differently.
TOLERANCE = 1e-4
HALF_TOLERANCE = 2e-2


class RanksDiverged:
    def __init__(self, patience: float) -> None:
        self._needed, self._looks = needed(LOOKS_IN_A_ROW, patience), 0

    def observe(self, facts: LoopFacts) -> Iterator[LoopWarning]:
        if (replica := facts.replica) is None:
            return
        tolerance = HALF_TOLERANCE if replica.is_half_precision else TOLERANCE
        apart = [name for name, gap in replica.gaps.items() if tolerance < gap < math.inf]
        self._looks = self._looks + 1 if apart else 0
        if self._looks == self._needed:
            ranks = f"rank {replica.rank} and rank {replica.other_rank}"
            yield LoopWarning(
                f"after {replica.updates} updates, {ranks} hold different weights",
                module=apart[0].rpartition(".")[0] or None,
                evidence=[f"{len(apart)} of {len(replica.gaps)} differ: {listed('parameter', apart)}"],
            )


DETECTOR = RanksDiverged
