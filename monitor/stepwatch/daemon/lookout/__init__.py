"""Notices what a process cannot report itself."""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence

from stepwatch.daemon.store import Store
from stepwatch.home import Home
from stepwatch.records import Envelope, Incident
from stepwatch.summaries import Process
from stepwatch.vitals import Machine, Vitals


class Lookout:
    def __init__(self, home: Home, store: Store) -> None:
        self._home, self._store = home, store
        self._latest: dict[str, Vitals] = {}

    def record(self, db: sqlite3.Connection, envelope: Envelope, new: Sequence[Incident]) -> None:
        if envelope.vitals:
            self._latest[envelope.process] = envelope.vitals

    def check(self) -> list[Envelope]:
        """Called twice a second, once the spool has been taken in. The envelopes are accepted like any other."""
        return []

    def is_waiting(self) -> bool:
        """Whether a process is still expected to report, so that the daemon must stay."""
        return False

    def processes(self) -> list[Process]:
        """The training processes that are alive. Safe on any thread."""
        return []

    def machines(self) -> list[Machine]:
        """This host, and each one with a living process. Safe on any thread."""
        return []
