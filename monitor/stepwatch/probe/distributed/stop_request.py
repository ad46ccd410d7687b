"""Has all ranks stop at the same update, though each hears of `stepwatch stop` at its own time."""

from __future__ import annotations

import time

from stepwatch.probe.distributed.kv_store import Board

PATIENCE_SECONDS = 90
"""For a rank that is not watched. One that reports through a spool on a file server may take a minute."""


class StopRequest:
    def __init__(self, board: Board) -> None:
        self._board = board
        self.has_come = False
        self._heard_at: float | None = None

    def note(self) -> None:
        """From any thread."""
        self.has_come = True

    def is_due(self, update: int) -> bool:
        """Asked before each update, once the request has come."""
        board = self._board
        if board.size == 1:
            return True
        if self._heard_at is None:
            self._heard_at = time.monotonic()
            board.add("stop/heard", 1)
        if board.add("stop/heard") < board.size:
            return time.monotonic() - self._heard_at > PATIENCE_SECONDS
        # A rank may have asked at this update already, but none can have come to the next without this one.
        return update >= int(board.first_proposal("stop/at", str(update + 1)) or update)
