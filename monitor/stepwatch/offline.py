"""What the client reads from a daemon, read straight from a home, for when no daemon is up. It changes nothing."""

from __future__ import annotations

import weakref

from stepwatch import spool
from stepwatch.client import NotFound
from stepwatch.daemon import queries
from stepwatch.daemon.store import Store
from stepwatch.home import Home
from stepwatch.records import Incident, RunSummary
from stepwatch.summaries import IncidentDetail, Series, Topic, Verdict, Window


class OfflineReader:
    def __init__(self, home: Home) -> None:
        self._home = home
        # The spool first: a daemon that starts just now moves its files into the database.
        envelopes = [envelope for _, envelope in spool.waiting(home)]
        self._store = Store.copy_without_steps(home.database)
        weakref.finalize(self, self._store.close)
        for envelope in envelopes:
            self._store.add(envelope)

    def runs(self) -> list[RunSummary]:
        return self._store.runs()

    def incidents(self) -> list[Incident]:
        return self._store.incidents()

    def verdicts(self) -> list[Verdict]:
        return queries.verdicts(self._store)

    def incident(self, incident: str) -> IncidentDetail:
        if detail := queries.incident_detail(self._home, self._store, incident):
            return detail
        raise NotFound(f"there is no incident {incident!r}")

    def series(self, run: str, topic: Topic, window: Window) -> Series:
        with Store.reading(self._home.database) as stored:
            found = stored.series(run, topic, window)
        # A run that never reached a daemon has all its steps in the spool.
        return found if found.stretches else self._store.series(run, topic, window)

    def snapshot_file(self, incident: str, name: str) -> bytes:
        try:
            return queries.snapshot_path(self._home, incident, name).read_bytes()
        except OSError as error:
            raise NotFound(f"cannot read {name} ({error.strerror})") from None
