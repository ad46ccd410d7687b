"""Runs and incidents read straight from a home, for when no daemon is up. It changes nothing."""

from __future__ import annotations

from contextlib import closing

from stepwatch import spool
from stepwatch.daemon.store import Store
from stepwatch.home import Home
from stepwatch.records import Incident, RunSummary


class OfflineReader:
    def __init__(self, home: Home) -> None:
        # The spool first: a daemon that starts just now moves its files into the database.
        envelopes = [envelope for _, envelope in spool.waiting(home)]
        with closing(Store.copy_without_steps(home.database)) as store:
            for envelope in envelopes:
                store.add(envelope)
            self._runs, self._incidents = store.runs(), store.incidents()

    def runs(self) -> list[RunSummary]:
        return self._runs

    def incidents(self) -> list[Incident]:
        return self._incidents
