"""The SQLite database. One connection does all the reading and writing."""

from __future__ import annotations

import math
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

from stepwatch.daemon import rollups
from stepwatch.errors import StepwatchError
from stepwatch.records import Envelope, Incident, Phase, Run, RunSummary, Step
from stepwatch.summaries import Delivery, Epoch, LabelHistory, Rank, Series, Topic, Window

PACE_STEPS = 50
"""Speed is measured over this many of the latest steps."""

# Entry N takes a database from version N to N + 1. A released entry is never edited.
# Records are stored as MessagePack because SQLite would turn a NaN into NULL.
MIGRATIONS = (
    """
    CREATE TABLE runs (id TEXT PRIMARY KEY, started REAL NOT NULL, record BLOB NOT NULL);
    CREATE TABLE steps (
        run TEXT NOT NULL, process TEXT NOT NULL, sequence INTEGER NOT NULL, rank INTEGER NOT NULL,
        phase TEXT NOT NULL, step INTEGER NOT NULL, time REAL NOT NULL, height REAL NOT NULL,
        record BLOB NOT NULL, UNIQUE (run, process, sequence)
    );
    CREATE INDEX steps_in_order ON steps (run, rank, phase, step, height);
    CREATE TABLE rollups (
        run TEXT NOT NULL, rank INTEGER NOT NULL, phase TEXT NOT NULL, topic TEXT NOT NULL, width INTEGER NOT NULL,
        bucket INTEGER NOT NULL, record BLOB NOT NULL, PRIMARY KEY (run, rank, phase, topic, width, bucket)
    );
    CREATE TABLE ranks (run TEXT NOT NULL, rank INTEGER NOT NULL, PRIMARY KEY (run, rank));
    CREATE TABLE epochs (
        run TEXT NOT NULL, epoch INTEGER NOT NULL, first_step INTEGER NOT NULL, PRIMARY KEY (run, epoch)
    );
    CREATE TABLE incidents (
        id TEXT PRIMARY KEY, run TEXT NOT NULL, severity TEXT NOT NULL, time REAL NOT NULL,
        revision INTEGER NOT NULL, record BLOB NOT NULL
    );
    CREATE INDEX incidents_of_run ON incidents (run, severity);
    CREATE TABLE outbox (
        id INTEGER PRIMARY KEY, incident TEXT NOT NULL, url TEXT NOT NULL,
        attempts INTEGER NOT NULL DEFAULT 0, due REAL NOT NULL DEFAULT 0,
        outcome TEXT NOT NULL DEFAULT 'waiting', tried REAL, failure TEXT
    );
    CREATE INDEX outbox_by_outcome ON outbox (outcome, due);
    CREATE TABLE acknowledgements (incident TEXT PRIMARY KEY, time REAL NOT NULL);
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
        with cls.reading(path) as source:
            for table in ("runs", "incidents", "outbox", "acknowledgements"):
                for row in source._rows(f"SELECT * FROM {table}"):
                    store._db.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)
        return store

    @classmethod
    @contextmanager
    def reading(cls, path: Path) -> Iterator[Store]:
        """The database at `path`, read-only; an empty one if there is none yet."""
        with _readable(path), closing(cls(None)) as store:
            if path.exists():
                db = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)
                with closing(db), closing(store._db):
                    if _version(db, path):
                        store._db = db
                    yield store
            else:
                yield store

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def add(self, envelope: Envelope, webhooks: Sequence[str] = ()) -> None:
        """Store an envelope, and queue an alert for each incident that is new, in one transaction."""
        with self._lock, self._db:
            self._update_run(envelope)
            if envelope.steps:
                self._add_steps(envelope)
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

    def series(self, run: str, topic: Topic, window: Window) -> Series:
        return rollups.series(self._rows, run, topic, window)

    def labels(self, run: str, window: Window) -> LabelHistory:
        return rollups.labels(self._rows, run, window)

    def ranks(self, run: str) -> list[int]:
        """The ranks that have sent a training step."""
        return [rank for (rank,) in self._rows("SELECT rank FROM ranks WHERE run = ? ORDER BY rank", run)]

    def progress(self, run: str, rank: int) -> Rank:
        newest = "FROM steps WHERE run = ? AND rank = ? AND phase = 'train' ORDER BY step DESC LIMIT ?"
        last = msgspec.msgpack.decode(self._rows(f"SELECT record {newest}", run, rank, 1)[0][0], type=Step)
        step, moment = self._rows(f"SELECT step, time {newest}", run, rank, PACE_STEPS)[-1]
        pace = (last.step - step) / (last.time - moment) if last.time > moment and last.step > step else None
        return Rank(rank=rank, step=last.step, time=last.time, loss=last.loss, steps_per_second=pace)

    def epochs(self, run: str, most: int) -> list[Epoch]:
        ((count,),) = self._rows("SELECT count(*) FROM epochs WHERE run = ?", run)
        query = "SELECT epoch, first_step FROM epochs WHERE run = ? AND epoch % ? = 0 ORDER BY epoch"
        return [Epoch(*row) for row in self._rows(query, run, count // most + 1)]

    def latest_epochs(self, run: str, most: int) -> list[Epoch]:
        query = "SELECT epoch, first_step FROM epochs WHERE run = ? ORDER BY epoch DESC LIMIT ?"
        return [Epoch(*row) for row in reversed(self._rows(query, run, most))]

    def incident(self, incident: str) -> Incident | None:
        rows = self._rows("SELECT record FROM incidents WHERE id = ?", incident)
        return msgspec.msgpack.decode(rows[0][0], type=Incident) if rows else None

    def incidents_of(self, run: str) -> list[Incident]:
        rows = self._rows("SELECT record FROM incidents WHERE run = ? ORDER BY time, rowid", run)
        return [msgspec.msgpack.decode(record, type=Incident) for (record,) in rows]

    def incidents(self) -> list[Incident]:
        rows = self._rows("SELECT record FROM incidents ORDER BY time, rowid")
        return [msgspec.msgpack.decode(record, type=Incident) for (record,) in rows]

    def has_incident(self, incident: str) -> bool:
        return bool(self._rows("SELECT 1 FROM incidents WHERE id = ?", incident))

    def acknowledgements(self) -> dict[str, float]:
        return {row[0]: row[1] for row in self._rows("SELECT incident, time FROM acknowledgements")}

    def acknowledge(self, incident: str, seen: bool) -> None:
        if seen:
            self._rows("INSERT OR IGNORE INTO acknowledgements VALUES (?, ?)", incident, time.time())
        else:
            self._rows("DELETE FROM acknowledgements WHERE incident = ?", incident)

    def deliveries(self, incident: str) -> list[Delivery]:
        query = "SELECT url, outcome, attempts, tried, failure FROM outbox WHERE incident = ? ORDER BY id"
        return [
            Delivery(host=_host(url), outcome=outcome, attempts=attempts, time=tried, failure=failure)
            for url, outcome, attempts, tried, failure in self._rows(query, incident)
        ]

    def alerts(self, due_by: float = math.inf) -> list[Alert]:
        rows = self._rows(
            "SELECT outbox.id, url, attempts, record FROM outbox JOIN incidents ON incidents.id = incident"
            " WHERE outcome = 'waiting' AND due <= ? ORDER BY outbox.id",
            due_by,
        )
        return [Alert(id, url, tries, msgspec.msgpack.decode(record, type=Incident)) for id, url, tries, record in rows]

    def postpone_alert(self, alert: Alert, until: float, failure: str | None = None) -> None:
        query = "UPDATE outbox SET attempts = attempts + 1, tried = ?, failure = ?, due = ? WHERE id = ?"
        self._rows(query, time.time(), failure, until, alert.id)

    def remove_alert(self, alert: Alert, failure: str | None = None) -> None:
        """Take an alert out of the queue. Its outcome is kept, but not the secret part of its URL."""
        query = "UPDATE outbox SET attempts = attempts + 1, tried = ?, failure = ?, outcome = ?, url = ? WHERE id = ?"
        self._rows(query, time.time(), failure, "failed" if failure else "delivered", f"//{_host(alert.url)}", alert.id)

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

    def _add_steps(self, envelope: Envelope) -> None:
        run, rank, new = envelope.run.id, envelope.rank, []
        for step in envelope.steps:
            columns = (run, envelope.process, step.sequence, rank, step.phase, step.step, step.time, _height(step))
            query = "INSERT OR IGNORE INTO steps VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
            # A step that is delivered twice must be counted once.
            if self._db.execute(query, (*columns, msgspec.msgpack.encode(step))).rowcount:
                new.append(step)
        rollups.add(self._db, run, rank, new)
        if training := [step for step in new if step.phase == "train"]:
            self._db.execute("INSERT OR IGNORE INTO ranks VALUES (?, ?)", (run, rank))
            starts = {step.epoch: step.step for step in reversed(training) if step.epoch is not None}
            self._db.executemany(
                "INSERT INTO epochs VALUES (?, ?, ?)"
                " ON CONFLICT (run, epoch) DO UPDATE SET first_step = min(first_step, excluded.first_step)",
                [(run, epoch, step) for epoch, step in starts.items()],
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


def _host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]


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
