"""What the client reads from a daemon, read straight from a home, for when no daemon is up. It changes nothing."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import msgspec

from stepwatch.client import NotFound
from stepwatch.daemon import comparison, queries
from stepwatch.daemon.storage import damage, database
from stepwatch.daemon.storage.blocks import PACE_STEPS
from stepwatch.daemon.storage.store import Store
from stepwatch.errors import StepwatchError
from stepwatch.home import spool
from stepwatch.home.paths import Home
from stepwatch.schema.records import Envelope, Incident, RunSummary, Step
from stepwatch.schema.summaries import (
    Difference,
    IncidentDetail,
    RunDetail,
    Series,
    StepSamples,
    StepsWanted,
    Topic,
    Trial,
    Verdict,
    Window,
)


class DamagedDatabase(StepwatchError):
    """Only a daemon may repair it."""


class OfflineReader:
    def __init__(self, home: Home) -> None:
        self._home = home
        # The spool first: a daemon that starts just now moves its files into the database.
        envelopes = [_with_last_steps(envelope) for _, envelope in spool.waiting(home)]
        self.damage = self._find_damage(with_steps=False)
        """If there is any, only what can be salvaged is read."""
        self._store = self._copy()
        weakref.finalize(self, self._store.close)
        for envelope in envelopes:
            self._store.add(envelope)

    def damaged_copies(self) -> int:
        return len(database.damaged_copies(self._home.database))

    def runs(self) -> list[RunSummary]:
        return queries.runs(self._store)

    def run(self, run: str) -> RunDetail:
        if detail := queries.run_detail(self._store, run):
            return detail
        raise NotFound(f"there is no run {run!r}")

    def trials(self, run: str) -> list[Trial]:
        return comparison.trials(self._store, run)

    def difference(self, first: str, second: str, first_trial: int | None, second_trial: int | None) -> Difference:
        return comparison.difference(self._store, self.all_steps, first, second, first_trial, second_trial)

    def incidents(self) -> list[Incident]:
        return self._store.incidents()

    def verdicts(self) -> list[Verdict]:
        return queries.verdicts(self._store)

    def incident(self, incident: str) -> IncidentDetail:
        if detail := queries.incident_detail(self._home, self._store, incident):
            return detail
        raise NotFound(f"there is no incident {incident!r}")

    def series(self, run: str, topic: Topic, window: Window) -> Series:
        with suppress(DamagedDatabase), self._stored() as stored:
            if (found := stored.series(run, topic, window)).stretches:
                return found
        # A run that never reached a daemon has all its steps in the spool.
        with self._spooled(run) as spooled:
            return spooled.series(run, topic, window)

    def all_steps(self, run: str, wanted: StepsWanted | None = None) -> Iterator[tuple[int, list[Step]]]:
        with self._spooled(run) as spooled:
            with self._stored() as stored:
                yield from stored.all_steps(run, wanted)
            yield from spooled.all_steps(run, wanted)

    def samples(self, run: str, wanted: StepsWanted) -> Iterator[StepSamples]:
        for block in queries.samples(self.all_steps(run, wanted)):
            yield from block

    def snapshot_file(self, incident: str, name: str) -> bytes:
        try:
            return queries.snapshot_path(self._home, incident, name).read_bytes()
        except OSError as error:
            raise NotFound(f"cannot read {name} ({error.strerror})") from None

    def _find_damage(self, with_steps: bool) -> str | None:
        path = self._home.database
        # Without locks, a write in progress looks like damage.
        if not path.exists() or database.is_read_without_locks(path):
            return None
        with database.explained(path), closing(database.connect_read_only(path)) as db:
            return damage.find(db, with_steps=with_steps)

    def _copy(self) -> Store:
        return (Store.salvaged_without_steps if self.damage else Store.copy_without_steps)(self._home.database)

    @contextmanager
    def _stored(self) -> Iterator[Store]:
        """The database itself, for its steps."""
        if not self.damage:
            with Store.reading(self._home.database) as stored:
                try:
                    yield stored
                    return
                except Exception as error:
                    self.damage = self._find_damage(with_steps=True) if damage.is_suspected(error) else None
                    if not self.damage:
                        raise
        raise DamagedDatabase(
            f"the database {self._home.database} is damaged ({self.damage}), so its steps cannot be read; "
            "start `stepwatch daemon` and try again, and it salvages what it can"
        )

    @contextmanager
    def _spooled(self, run: str) -> Iterator[Store]:
        """The run's steps that are in the spool and not in the database."""
        with closing(self._copy()) as store:
            for _, envelope in spool.waiting(self._home):
                if envelope.run.id == run:
                    store.add(envelope)
            yield store


def _with_last_steps(envelope: Envelope) -> Envelope:
    """Enough to tell a run's step and speed. The spool may hold hundreds of megabytes."""
    training = [step for step in envelope.steps if step.phase == "train"]
    return msgspec.structs.replace(envelope, steps=training[-PACE_STEPS:], vitals=None)
