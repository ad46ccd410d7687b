"""The SQLite database. One connection does all the reading and writing."""

from __future__ import annotations

import math
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol

import msgspec

from stepwatch.daemon import rollups
from stepwatch.errors import StepwatchError
from stepwatch.records import Envelope, Incident, Phase, Run, RunSummary, Step
from stepwatch.summaries import Epoch, LabelHistory, Rank, Series, Topic, Window

PACE_STEPS = 50
"""Speed is measured over this many of the latest steps."""

# Folder N takes a database from version N - 1 to N. A released folder is never edited.
# Records are stored as MessagePack because SQLite would turn a NaN into NULL.
MIGRATIONS = tuple(
    "".join(script.read_text(encoding="utf-8") for script in sorted(folder.glob("*.sql")))
    for folder in sorted((Path(__file__).parent / "migrations").iterdir(), key=lambda folder: int(folder.name))
)


class Listener(Protocol):
    def record(self, db: sqlite3.Connection, envelope: Envelope, new: Sequence[Incident]) -> None:
        """Called in the transaction that stores an envelope. `new` holds its incidents that were unknown until now."""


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

    def add(self, envelope: Envelope, listeners: Sequence[Listener] = ()) -> None:
        """Store an envelope, and whatever the listeners make of it, in one transaction."""
        with self._lock, self._db:
            self._update_run(envelope)
            if envelope.steps:
                self._add_steps(envelope)
            new = [incident for incident in envelope.incidents if self._add_incident(incident)]
            for listener in listeners:
                listener.record(self._db, envelope, new)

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

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """For the parts that keep tables of their own. Everything else waits meanwhile, so keep it short."""
        with self._lock, self._db:
            yield self._db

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

    def _add_incident(self, incident: Incident) -> bool:
        known = self._db.execute("SELECT revision FROM incidents WHERE id = ?", (incident.id,)).fetchone()
        if known and known[0] > incident.revision:
            return False
        columns = (incident.id, incident.run, incident.severity, incident.time, incident.revision)
        self._db.execute(
            "INSERT OR REPLACE INTO incidents VALUES (?, ?, ?, ?, ?, ?)", (*columns, msgspec.msgpack.encode(incident))
        )
        return not known


def _merge(stored: Run, told: Run) -> None:
    """Deliveries come in any order, so only a later attempt starts an ended run again."""
    stored.dropped_steps = max(stored.dropped_steps, told.dropped_steps)
    if told.attempt < stored.attempt:
        return
    if told.attempt > stored.attempt:
        stored.attempt, stored.status, stored.ended, stored.exit_code = told.attempt, "running", None, None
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
