"""The steps and setups that are waiting for an envelope."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from stepwatch.probe.runtime.containment import contained
from stepwatch.schema.records import Setup, Step

MOST_STEPS = 20_000
FULL_ENVELOPE = 500
"""In steps. A layer's statistics count for a tenth of one, and so do 800 bytes of indices or two keys."""


class Load(NamedTuple):
    """What one envelope carries."""

    steps: list[Step]
    setups: list[Setup]
    is_full: bool


class Backlog:
    """Any thread may call its methods."""

    def __init__(self) -> None:
        self.steps: deque[Step] = deque()
        self.dropped_steps = 0
        self._setups: deque[Callable[[], Setup]] = deque()
        self._first_and_latest_setup: list[Callable[[], Setup]] = []
        self._lock = threading.RLock()

    @property
    def is_empty(self) -> bool:
        return not (self.steps or self._setups)

    @property
    def share_used(self) -> float:
        return len(self.steps) / MOST_STEPS

    def add_step(self, step: Step) -> None:
        if len(self.steps) >= MOST_STEPS:
            with self._lock, contextlib.suppress(IndexError):
                self.steps.popleft()
                self.dropped_steps += 1
        self.steps.append(step)

    def add_setup(self, finish: Callable[[], Setup]) -> None:
        self._setups.append(finish)
        self._first_and_latest_setup[1:] = [finish]

    def first_and_latest_setup(self) -> list[Setup]:
        return _finished(self._first_and_latest_setup)

    @contextlib.contextmanager
    def taking(self) -> Iterator[Load]:
        """At exit two threads may be here. The second waits until the first has put its load elsewhere."""
        steps, weight = [], 0.0
        with self._lock:
            while self.steps and weight < FULL_ENVELOPE:
                steps.append(last := self.steps.popleft())
                weight += 1 + (len(last.layers) + len(last.packed_samples) / 800 + len(last.samples) / 2) / 10
            setups = [self._setups.popleft() for _ in range(len(self._setups))]
            yield Load(steps, _finished(setups), weight >= FULL_ENVELOPE)


def _finished(setups: Iterable[Callable[[], Setup]]) -> list[Setup]:
    with contained("recording the settings"):
        return [*{setup.id: setup for setup in (finish() for finish in setups)}.values()]
    return []
