"""The SQLite database. One connection does all the reading and writing."""

from __future__ import annotations

import math
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

from stepwatch.errors import StepwatchError
from stepwatch.records import Envelope, Incident, Phase, Run, RunSummary, Step

# Entry N takes a database from version N to N + 1. A released entry is never edited.
# Records are stored as MessagePack because SQLite would turn a NaN into NULL.
MIGRATIONS = (
    """
    CREATE TABLE runs (id TEXT PRIMARY KEY, started REAL NOT NULL, record BLOB NOT NULL);
    CREATE TABLE steps (
        run TEXT NOT NULL, process TEXT NOT NULL, sequence INTEGER NOT NULL, rank INTEGER NOT NULL,
        phase TEXT NOT NULL, step INTEGER NOT NULL, height REAL NOT NULL, record BLOB NOT NULL,
        UNIQUE (run, process, sequence)
    );
    CREATE INDEX steps_in_order ON steps (run, rank, phase, step, height);
    CREATE TABLE incidents (
        id TEXT PRIMARY KEY, run TEXT NOT NULL, severity TEXT NOT NULL, time REAL NOT NULL,
        revision INTEGER NOT NULL, record BLOB NOT NULL
    );
    CREATE INDEX incidents_of_run ON incidents (run, severity);
    CREATE TABLE outbox (
        id INTEGER PRIMARY KEY, incident TEXT NOT NULL, url TEXT NOT NULL,
        attempts INTEGER NOT NULL DEFAULT 0, due REAL NOT NULL DEFAULT 0
    );
    """,
)


class Alert(NamedTuple):
    id: int
    url: str
    attempts: int
    incident: Incident


class Store:
    def __init__(self, path: Path | None) -> None:
        """Open or create the database at `path`; with None, one in memory."""
        self._lock = threading.Lock()
        with _readable(path):
            self._db = sqlite3.connect(path or ":memory:", check_same_thread=False)
            version = _version(self._db, path)
            self._db.execute("PRAGMA journal_mode = WAL")
            for number, script in enumerate(MIGRATIONS[version:], version + 1):
                self._db.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")

    @classmethod
    def copy_without_steps(cls, path: Path) -> Store:
        store = cls(None)
        if path.exists():
            with _readable(path), closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as source:
                if _version(source, path):
                    store._db.executemany("INSERT INTO runs VALUES (?, ?, ?)", source.execute("SELECT * FROM runs"))
                    incidents = source.execute("SELECT * FROM incidents")
                    store._db.executemany("INSERT INTO incidents VALUES (?, ?, ?, ?, ?, ?)", incidents)
        return store

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def add(self, envelope: Envelope, webhooks: Sequence[str] = ()) -> None:
        """Store an envelope, and queue an alert for each incident that is new, in one transaction."""
        with self._lock, self._db:
            self._update_run(envelope)
            source = (envelope.run.id, envelope.process, envelope.rank)
            self._db.executemany(
                "INSERT OR IGNORE INTO steps (run, process, rank, sequence, phase, step, height, record)"
                " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                [(*source, s.sequence, s.phase, s.step, _height(s), msgspec.msgpack.encode(s)) for s in envelope.steps],
            )
            for incident in envelope.incidents:
                self._add_incident(incident, webhooks)

    def runs(self) -> list[RunSummary]:
        counts = self._rows("SELECT run, severity, count(*) FROM incidents GROUP BY run, severity")
        count = {(run, severity): n for run, severity, n in counts}
        rows = self._rows("SELECT record FROM runs ORDER BY started")
        runs = [msgspec.msgpack.decode(record, type=RunSummary) for (record,) in rows]
        for run in runs:
            run.faults, run.warnings = count.get((run.id, "fault"), 0), count.get((run.id, "warning"), 0)
        return runs

    def has_run(self, run: str) -> bool:
        return bool(self._rows("SELECT 1 FROM runs WHERE id = ?", run))

    def steps(self, run: str, rank: int, phase: Phase, most: int) -> list[Step]:
        """At most `most` steps: from each stretch the one with the highest loss, so that spikes and NaNs stay."""
        where = "WHERE run = ? AND rank = ? AND phase = ?"
        ((last,),) = self._rows(f"SELECT coalesce(max(step), 0) FROM steps {where}", run, rank, phase)
        rows = self._rows(
            f"SELECT record FROM (SELECT rowid AS id, max(height) FROM steps {where} GROUP BY step / ?) AS kept"
            " JOIN steps ON steps.rowid = kept.id ORDER BY step",
            *(run, rank, phase, last // most + 1),
        )
        return [msgspec.msgpack.decode(record, type=Step) for (record,) in rows]

    def latest_steps(self, run: str, process: str, most: int) -> list[Step]:
        """One process's newest steps, oldest first, from which a restarted daemon rebuilds its trends."""
        query = "SELECT record FROM steps WHERE run = ? AND process = ? ORDER BY sequence DESC LIMIT ?"
        return [
            msgspec.msgpack.decode(record, type=Step) for (record,) in reversed(self._rows(query, run, process, most))
        ]

    def incidents_of(self, run: str) -> list[Incident]:
        rows = self._rows("SELECT record FROM incidents WHERE run = ? ORDER BY time, rowid", run)
        return [msgspec.msgpack.decode(record, type=Incident) for (record,) in rows]

    def incidents(self) -> list[Incident]:
        rows = self._rows("SELECT record FROM incidents ORDER BY time, rowid")
        return [msgspec.msgpack.decode(record, type=Incident) for (record,) in rows]

    def has_incident(self, incident: str) -> bool:
        return bool(self._rows("SELECT 1 FROM incidents WHERE id = ?", incident))

    def alerts(self, due_by: float = math.inf) -> list[Alert]:
        rows = self._rows(
            "SELECT outbox.id, url, attempts, record FROM outbox JOIN incidents ON incidents.id = incident"
            " WHERE due <= ? ORDER BY outbox.id",
            due_by,
        )
        return [Alert(id, url, tries, msgspec.msgpack.decode(record, type=Incident)) for id, url, tries, record in rows]

    def postpone_alert(self, alert: Alert, until: float) -> None:
        self._rows("UPDATE outbox SET attempts = attempts + 1, due = ? WHERE id = ?", until, alert.id)

    def remove_alert(self, alert: Alert) -> None:
        self._rows("DELETE FROM outbox WHERE id = ?", alert.id)

    def _rows(self, query: str, *values: object) -> list[sqlite3.Row]:
        with self._lock, self._db:
            return self._db.execute(query, values).fetchall()

    def _update_run(self, envelope: Envelope) -> None:
        row = self._db.execute("SELECT record FROM runs WHERE id = ?", (envelope.run.id,)).fetchone()
        run = msgspec.msgpack.decode(row[0] if row else msgspec.msgpack.encode(envelope.run), type=RunSummary)
        _merge(run, envelope.run)
        for step in envelope.steps:
            if step.phase == "train" and step.step >= run.step:
                run.step, run.epoch, run.loss = step.step, step.epoch, step.loss
        self._db.execute(
            "INSERT OR REPLACE INTO runs VALUES (?, ?, ?)", (run.id, run.started, msgspec.msgpack.encode(run))
        )

    def _add_incident(self, incident: Incident, webhooks: Sequence[str]) -> None:
        known = self._db.execute("SELECT revision FROM incidents WHERE id = ?", (incident.id,)).fetchone()
        if known and known[0] > incident.revision:
            return
        columns = (incident.id, incident.run, incident.severity, incident.time, incident.revision)
        self._db.execute(
            "INSERT OR REPLACE INTO incidents VALUES (?, ?, ?, ?, ?, ?)", (*columns, msgspec.msgpack.encode(incident))
        )
        if not known:
            self._db.executemany(
                "INSERT INTO outbox (incident, url) VALUES (?, ?)", [(incident.id, u) for u in webhooks]
            )


def _merge(stored: Run, told: Run) -> None:
    """Deliveries come from several processes and in any order, so an ended run never starts again."""
    stored.dropped_steps = max(stored.dropped_steps, told.dropped_steps)
    if told.status == "running":
        stored.name = told.name
    elif stored.exit_code is None:
        stored.status, stored.ended, stored.exit_code = told.status, told.ended, told.exit_code


def _height(step: Step) -> float:
    if step.loss is None:
        return -math.inf
    return step.loss if math.isfinite(step.loss) else math.inf


def _version(db: sqlite3.Connection, path: Path | None) -> int:
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > len(MIGRATIONS):
        raise StepwatchError(f"{path} was written by a newer stepwatch (format {version}); upgrade stepwatch")
    return version


@contextmanager
def _readable(path: Path | None) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise StepwatchError(f"cannot open the database {path}: {error}") from None
