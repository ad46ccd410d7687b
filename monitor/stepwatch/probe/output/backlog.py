"""One process's share of the spool: what it has written there and no daemon has taken yet."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

from stepwatch.errors import StepwatchError
from stepwatch.home import spool
from stepwatch.home.paths import Home
from stepwatch.schema.records import Envelope
from stepwatch.settings import Limits, load_limits

RECOUNT_SECONDS = 60


class Entry(NamedTuple):
    path: Path
    steps: int
    written_at: float


class Backlog:
    def __init__(self, home: Home) -> None:
        self._home = home
        self.entries: deque[Entry] = deque()
        self.dropped_steps = 0
        self._room, self._counted_at = 0.0, -float("inf")

    @property
    def age(self) -> float:
        """For how many seconds the oldest file has waited."""
        return time.monotonic() - self.entries[0].written_at if self.entries else 0

    def put(self, envelope: Envelope) -> None:
        """Past the home's cap, this process's oldest steps make room: the latest ones explain a failure."""
        if time.monotonic() - self._counted_at > RECOUNT_SECONDS:
            self._count_room()
        path = spool.put(self._home, envelope)
        self.entries.append(Entry(path, len(envelope.steps), time.monotonic()))
        self._room -= spool.size(path)
        while self._room < 0 and len(self.entries) > 1:
            oldest = self.entries.popleft()
            self._room += spool.size(oldest.path)
            with contextlib.suppress(FileNotFoundError):
                oldest.path.unlink()
                self.dropped_steps += oldest.steps

    def forget_taken(self) -> None:
        while self.entries and not self.entries[0].path.exists():
            self.forget(self.entries[0])

    def forget(self, entry: Entry) -> None:
        with contextlib.suppress(ValueError):
            self.entries.remove(entry)
            self._room += spool.size(entry.path)

    def _count_room(self) -> None:
        try:
            limits = load_limits(self._home)
        except StepwatchError:
            limits = Limits()
        self._room, self._counted_at = limits.spool_mb * 1e6 - spool.total_size(self._home), time.monotonic()
