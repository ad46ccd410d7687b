"""Keeps the time spent on running steps again within a share of the run's time."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

FREE_DIAGNOSES = 3


class DiagnosisBudget:
    def __init__(self, share: float) -> None:
        self._share, self._started = share, time.monotonic()
        self._count, self._seconds = 0, 0.0

    @property
    def has_room(self) -> bool:
        return self._count < FREE_DIAGNOSES or self._seconds < self._share * (time.monotonic() - self._started)

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self._count += 1
            self._seconds += time.monotonic() - started
