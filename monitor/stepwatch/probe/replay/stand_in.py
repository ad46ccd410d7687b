"""What a replay and a check share: each takes the reporter's place, sends nothing, and ends the process itself."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import os
import sys
from abc import ABC, abstractmethod
from types import TracebackType
from typing import NoReturn

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.core.probe import Probe
from stepwatch.probe.distributed.dedupe import Claims
from stepwatch.probe.distributed.kv_store import Board
from stepwatch.probe.hooks.install import Hooks
from stepwatch.probe.hooks.threads import Threads
from stepwatch.probe.stats.step_buffer import StepBuffer
from stepwatch.schema.records import Action, Incident

_STATUS = 3
"""Not 0, or a shell script would take the training for finished, and go on to publish its result."""


class StandInReporter(ABC):
    threads: Threads

    def __init__(self) -> None:
        self.claims, self.buffer = Claims(Board()), StepBuffer(lambda record: None)

    @property
    def probe(self) -> Probe:
        return self.threads.here.probe or self.threads.main()

    def install(self) -> None:
        hooks = Hooks(self.threads, lambda: None)
        hooks.install()
        sys.excepthook = self.excepthook
        atexit.register(self.script_ended)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=hooks.remove)

    @abstractmethod
    def excepthook(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None: ...

    @abstractmethod
    def script_ended(self) -> None: ...

    def repeat(self, incident: Incident) -> None:  # noqa: B027
        """Every fault is diagnosed afresh."""

    def acted(self, incident: Incident, action: Action) -> None:  # noqa: B027
        """Nothing is recovered."""

    def follow(self, incident: Incident) -> None:  # noqa: B027
        """There is only one rank."""

    def recent_batches(self, thread: int) -> list[Batch]:
        """A replay has only its own."""
        return []

    def fault_of_another_rank(self) -> Incident | None:
        return None


def leave() -> NoReturn:
    """At once: no `finally` and no exit handler of the script's runs."""
    for child in multiprocessing.active_children():
        child.kill()
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        # The script may have closed it, or have put a logger with no `flush` in its place.
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    os._exit(_STATUS)
