"""Has all ranks take the same action under `recover`, with no collective and no message on an ordinary update.

The averaged gradient's norm is the same on every rank. So all ranks find the same updates unusual, and vote on those.
"""

from __future__ import annotations

import math

from stepwatch.probe.distributed.kv_store import Board
from stepwatch.probe.stats.levels import Level
from stepwatch.text.explanation import say

UNSETTLED_UPDATES = 64
"""After an unusual gradient, a rank may still find that the loss has stayed high."""
UPDATES_BETWEEN_VOTES = 4
_BLOCK = 16


class Ballots:
    def __init__(self, board: Board) -> None:
        self._board, self._level = board, Level(margin=2, patience=1)
        self._norms: list[float] = []
        self._unsettled = 0
        self._has_failed = False

    @property
    def is_settled(self) -> bool:
        return not self._unsettled

    def is_due(self, norm: float) -> bool:
        """Called for each update, with the norm of the gradient that all ranks share."""
        if not math.isfinite(norm):
            return not self._has_failed
        self._unsettled = UNSETTLED_UPDATES if norm > self._level.bar else max(self._unsettled - 1, 0)
        self._norms.append(norm)
        if len(self._norms) == _BLOCK:
            self._level.learn(self._norms)
            self._norms = []
        return self._unsettled > 0 and self._unsettled % UPDATES_BETWEEN_VOTES == 0 and not self._has_failed

    def highest(self, update: int, wish: int, choices: int) -> int:
        """The highest of the ranks' wishes, or 0 if one of them has not answered."""
        board, question = self._board, f"recover/{update}"
        if wish:
            board.add(f"{question}/wish/{wish}", 1)
        board.answer(question, bool(wish))
        is_whole = board.wait(lambda: board.tally(question).answers >= board.size)
        if not board.decide(f"{question}/whole", is_whole):
            self._has_failed = True
            say("stepwatch: the ranks' gradients differ, so recover drops no more spikes and rolls nothing back")
            return 0
        wished = range(choices - 1, 0, -1) if board.tally(question).yes else ()
        return next((each for each in wished if board.add(f"{question}/wish/{each}")), 0)

    def agreed(self, name: str, proposal: int) -> int:
        return int(self._board.first_proposal(f"recover/{name}", str(proposal)) or proposal)
