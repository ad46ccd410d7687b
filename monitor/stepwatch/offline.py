"""What the client reads from a daemon, read straight from a home, for when no daemon is up. It changes nothing."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager

import msgspec

from stepwatch import spool
from stepwatch.client import NotFound
from stepwatch.daemon import queries
from stepwatch.daemon.blocks import PACE_STEPS
from stepwatch.daemon.store import Store
from stepwatch.home import Home
from stepwatch.records import Envelope, Incident, RunSummary, Step
from stepwatch.summaries import IncidentDetail, Series, Topic, Verdict, Window


class OfflineReader:
    def __init__(self, home: Home) -> None:
        self._home = home
        # The spool first: a daemon that starts just now moves its files into the database.
        envelopes = [_with_last_steps(envelope) for _, envelope in spool.waiting(home)]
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
        if found.stretches:
            return found
        # A run that never reached a daemon has all its steps in the spool.
        with self._spooled(run) as spooled:
            return spooled.series(run, topic, window)

    def all_steps(self, run: str) -> Iterator[tuple[int, list[Step]]]:
        with self._spooled(run) as spooled:
            with Store.reading(self._home.database) as stored:
                yield from stored.all_steps(run)
            yield from spooled.all_steps(run)

    def snapshot_file(self, incident: str, name: str) -> bytes:
        try:
            return queries.snapshot_path(self._home, incident, name).read_bytes()
        except OSError as error:
            raise NotFound(f"cannot read {name} ({error.strerror})") from None

    @contextmanager
    def _spooled(self, run: str) -> Iterator[Store]:
        """The run's steps that are in the spool and not in the database."""
        with closing(Store.copy_without_steps(self._home.database)) as store:
            for _, envelope in spool.waiting(self._home):
                if envelope.run.id == run:
                    store.add(envelope)
            yield store


def _with_last_steps(envelope: Envelope) -> Envelope:
    """Enough to tell a run's step and speed. The spool may hold hundreds of megabytes."""
    training = [step for step in envelope.steps if step.phase == "train"]
    return msgspec.structs.replace(envelope, steps=training[-PACE_STEPS:], vitals=None)
