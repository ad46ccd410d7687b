"""The SQLite database. One connection does all the reading and writing."""

from __future__ import annotations

import functools
import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol, TypeVar, get_args

import msgspec

from stepwatch.daemon.storage import backfill, blocks, charts, damage, database, dedupe, salvage, setups
from stepwatch.daemon.storage.blocks import Block, RecentSteps
from stepwatch.daemon.storage.merging import labelled_as, merge_run, merged
from stepwatch.daemon.storage.rollups import LABELS, OF_STREAM, SERIES, Stream
from stepwatch.errors import StepwatchError
from stepwatch.schema.packed_indices import unpack
from stepwatch.schema.records import Envelope, Incident, Phase, RunSummary, Step
from stepwatch.schema.summaries import Epoch, LabelHistory, Rank, Series, StepsWanted, Table, Topic, Window

LARGEST_CHECKED_WHOLE = 32 * 2**20
"""At the start. In a larger file, damage among the steps is found when they are used."""
PAUSE_PER_CHECK = 20
"""A check that found nothing is not repeated for this many times its duration, since all else waits for it."""
T = TypeVar("T")

log = logging.getLogger(__name__)


class _StoredRun(RunSummary, kw_only=True):
    step_attempt: int = 0
    """The attempt that `step` is from."""


class StoreListener(Protocol):
    """One that keeps something in memory may also have two more methods.

    `forget(run)` is called when a run is pruned, and `note_refused(envelope)` when an envelope cannot be stored yet.
    """

    def record(self, db: sqlite3.Connection, envelope: Envelope, new: Sequence[Incident]) -> None:
        """Called in the transaction that stores an envelope. `new` holds its incidents that were unknown until now."""


class Store:
    def __init__(self, path: Path | None, may_write: Callable[[], None] = lambda: None) -> None:
        """Open or create the database at `path`; with None, one in memory. `may_write` raises to forbid a write."""
        self._path, self._lock, self._may_write = path, threading.Lock(), may_write
        self._repairs, self._next_check = 0, 0.0
        self._is_stand_in = False
        """Whether a read-only copy in memory stands in for a file that could not be replaced."""
        self._damage: str | None = None
        if path and path.exists():
            with database.explained(path):
                self._damage = damage.find_before_writing(path, with_steps=path.stat().st_size <= LARGEST_CHECKED_WHOLE)
        elif path and not path.is_symlink():
            try:
                salvage.create(path)
            except (OSError, sqlite3.Error) as error:
                raise StepwatchError(f"cannot create the database {path}: {error}") from None
        self._use(database.open_for_writing(None if self._damage else path))
        if path and self._damage:
            self._repair(path)

    @classmethod
    def copy_without_steps(cls, path: Path) -> Store:
        store = cls(None)
        with cls.reading(path) as source, store._db:
            for table in set(database.tables_with(store._db)).difference(damage.STEP_TABLES):
                for row in source._rows(f"SELECT * FROM {table}"):
                    store._db.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)
        return store

    @classmethod
    def salvaged_without_steps(cls, path: Path) -> Store:
        store = cls(None)
        store._db.close()
        store._db = salvage.in_memory(path)
        return store

    @classmethod
    @contextmanager
    def reading(cls, path: Path) -> Iterator[Store]:
        """The database at `path`, read-only; an empty one if there is none yet."""
        with database.explained(path), closing(cls(None)) as store:
            if db := database.open_for_reading(path):
                store._db.close()
                store._db = db
            yield store

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def repairing(self, work: Callable[[], T]) -> T:
        """Do work that uses the store. If it fails on damage, repair the database and do it again."""
        repairs = self._repairs
        try:
            return work()
        except Exception as error:
            if self._path is None or not damage.is_suspected(error):
                raise
            with self._lock:
                if repairs == self._repairs and time.monotonic() >= self._next_check:
                    self._check(self._path)
            if repairs == self._repairs:
                raise
        return work()

    def add(self, envelope: Envelope, listeners: Sequence[StoreListener] = ()) -> None:
        """Store an envelope, and whatever the listeners make of it, in one transaction."""
        with self._lock:
            self._may_write()
            # Steps need only outlive the daemon. An incident or an ending must outlive the power as well.
            self._wait_for_disk(bool(envelope.incidents) or envelope.run.status != "running")
            with self._db:
                if envelope.steps:
                    envelope = msgspec.structs.replace(envelope, steps=self._add_steps(envelope))
                self._update_run(envelope)
                setups.add(self._db, envelope)
                new = [incident for incident in envelope.incidents if self._add_incident(incident)]
                for listener in listeners:
                    listener.record(self._db, envelope, new)

    def checkpoint(self, shrink: bool = False) -> None:
        """Move the write-ahead log into the main file, which is all that a reader on another host sees."""
        with self._lock:
            if self._path and self._is_stand_in:
                self._repair(self._path)
        with self.transaction() as db:
            if self._has_log:
                db.execute(f"PRAGMA wal_checkpoint({'TRUNCATE' if shrink else 'PASSIVE'})").fetchall()

    def damaged_files(self) -> int:
        """Those that were set aside and are still there, and the one in use if it is yet to be replaced."""
        return len(database.damaged_copies(self._path)) + bool(self._damage) if self._path else 0

    def reopen(self, run: str) -> None:
        """A run that was given up for dead has been heard again."""
        with self.transaction():
            if stored := self._run(run):
                stored.status, stored.ended, stored.exit_code = "running", None, None
                self._save_run(stored)

    def runs(self) -> list[RunSummary]:
        counts = self._rows("SELECT run, severity, count(*) FROM incidents GROUP BY run, severity")
        count = {(run, severity): n for run, severity, n in counts}
        rows = self._rows("SELECT record FROM runs ORDER BY started")
        runs = [msgspec.msgpack.decode(record, type=RunSummary) for (record,) in rows]
        for run in runs:
            run.faults, run.warnings = count.get((run.id, "fault"), 0), count.get((run.id, "warning"), 0)
        return [run for run in runs if not run.merged_into or run.step or run.faults or run.warnings]

    def run(self, run: str) -> RunSummary | None:
        """Without its counts of faults and warnings."""
        rows = self._rows("SELECT record FROM runs WHERE id = ?", run)
        return msgspec.msgpack.decode(rows[0][0], type=RunSummary) if rows else None

    def has_run(self, run: str) -> bool:
        return bool(self._rows("SELECT 1 FROM runs WHERE id = ?", run))

    def all_steps(self, run: str, wanted: StepsWanted | None = None) -> Iterator[tuple[int, list[Step]]]:
        """Every stored step with its rank, a block at a time: by rank, and training before evaluation."""
        query = "SELECT rank, phase FROM streams WHERE run = ? ORDER BY rank, phase DESC"
        first, last = (wanted.first, wanted.last) if wanted else (0, 2**62)
        # The caller cannot start again once it has passed some blocks on.
        for rank, phase in self.repairing(lambda: self._rows(query, run)):
            if wanted and (phase != wanted.phase or wanted.rank not in (None, rank)):
                continue
            stream = Stream(run, rank, phase)
            for identity, loose in self.repairing(functools.partial(self._list_blocks, stream, first, last)):
                stored = loose or self.repairing(functools.partial(self._packed_steps, stream, identity))
                if steps := [_unpacked(step) for step in stored if first <= step.step <= last]:
                    yield rank, sorted(steps, key=lambda step: step.sequence)

    def latest_steps(self, run: str, process: str, most: int) -> list[Step]:
        """One process's newest steps, oldest first, from which a restarted daemon rebuilds its trends."""
        steps: list[Step] = []
        query = "SELECT state, record, last_sequence FROM blocks WHERE run = ? AND process = ?"
        with self._lock, closing(self._db.execute(f"{query} ORDER BY last_sequence DESC", (run, process))) as rows:
            for state, record, last_sequence in rows:
                # The two phases' blocks overlap.
                if state == blocks.THINNED or (len(steps) >= most and steps[-most].sequence > last_sequence):
                    break
                steps += Block(state, record).steps()
                if len(steps) >= most:
                    steps.sort(key=lambda step: step.sequence)
        return sorted(steps, key=lambda step: step.sequence)[-most:]

    def series(self, run: str, topic: Topic, window: Window) -> Series:
        return self.table(run, topic, window).series()

    def table(self, run: str, topic: Topic, window: Window) -> Table:
        with self.reading_tables():
            fetched = charts.fetch(self._db, run, SERIES[topic], window)
        return charts.table(fetched, topic)

    def labels(self, run: str, window: Window) -> LabelHistory:
        with self.reading_tables():
            fetched, epochs = charts.fetch(self._db, run, LABELS, window), charts.fetch_epochs(self._db, run, window)
        return charts.labels(fetched, epochs)

    def ranks(self, run: str) -> list[int]:
        """The ranks that have sent a training step."""
        query = "SELECT rank FROM streams WHERE run = ? AND phase = 'train' ORDER BY rank"
        return [rank for (rank,) in self._rows(query, run)]

    def progress(self, run: str, rank: int) -> Rank:
        ((record,),) = self._rows(f"SELECT pace FROM streams WHERE {OF_STREAM}", run, rank, "train")
        pace = msgspec.msgpack.decode(record, type=RecentSteps)
        (first, began), (last, ended) = pace.moments[0], pace.moments[-1]
        speed = (last - first) / (ended - began) if ended > began and last > first else None
        return Rank(rank=rank, step=last, time=ended, loss=pace.loss, steps_per_second=speed)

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
        with self.transaction() as db:
            if seen:
                db.execute("INSERT OR IGNORE INTO acknowledgements VALUES (?, ?)", (incident, time.time()))
            else:
                db.execute("DELETE FROM acknowledgements WHERE incident = ?", (incident,))

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """For the parts that keep tables of their own. Everything else waits meanwhile, so keep it short."""
        with self._lock, self._db:
            self._may_write()
            yield self._db

    @contextmanager
    def reading_tables(self) -> Iterator[sqlite3.Connection]:
        """Also where the database is read while a daemon writes it."""
        with self._lock, self._db:
            self._db.execute("BEGIN")
            yield self._db

    def _use(self, db: sqlite3.Connection) -> None:
        self._db, self._has_log = db, db.execute("PRAGMA journal_mode").fetchone()[0] == "wal"
        self._wait_for_disk(False)
        backfill.mark_presumed_deaths(db)

    def _check(self, path: Path) -> None:
        began = time.monotonic()
        if cause := damage.find(self._db, with_steps=True):
            self._damage = cause
            self._repair(path)
        else:
            self._next_check = began + PAUSE_PER_CHECK * (time.monotonic() - began)

    def _repair(self, path: Path) -> None:
        self._may_write()
        self._db.close()
        self._repairs += 1
        try:
            if self._damage and path.exists():
                salvage.replace(path, self._damage)
            self._damage = None
            self._use(database.open_for_writing(path))
            self._is_stand_in = False
        except (OSError, sqlite3.Error, StepwatchError) as error:
            if not self._is_stand_in:
                log.error("the damaged database cannot be replaced yet (%s)", error)
            # Writes then fail as on a full disk, so senders keep their data and alerts go out from memory.
            self._use(salvage.in_memory(path))
            self._db.execute("PRAGMA query_only = ON")
            self._is_stand_in = True

    def _rows(self, query: str, *values: object) -> list[sqlite3.Row]:
        with self._lock:
            return self._db.execute(query, values).fetchall()

    def _wait_for_disk(self, wanted: bool) -> None:
        # Without a write-ahead log, not waiting could corrupt the file.
        if self._has_log:
            self._db.execute(f"PRAGMA synchronous = {'FULL' if wanted else 'NORMAL'}")

    def _list_blocks(self, stream: Stream, first: int, last: int) -> list[tuple[int, list[Step]]]:
        """A loose block may be packed at any time, so its steps are read at once. The others keep their ids."""
        query = f"SELECT id, CASE state WHEN {blocks.LOOSE} THEN record END FROM blocks WHERE {OF_STREAM}"
        rows = self._rows(
            f"{query} AND last_step >= ? AND first_step <= ? ORDER BY first_step, id", *stream, first, last
        )
        return [(identity, Block(blocks.LOOSE, loose).steps() if loose else []) for identity, loose in rows]

    def _packed_steps(self, stream: Stream, identity: int) -> list[Step]:
        rows = self._rows(f"SELECT state, record FROM blocks WHERE id = ? AND {OF_STREAM}", identity, *stream)
        return Block(*rows[0]).steps() if rows else []

    def _run(self, run: str) -> _StoredRun | None:
        row = self._db.execute("SELECT record FROM runs WHERE id = ?", (run,)).fetchone()
        return msgspec.msgpack.decode(row[0], type=_StoredRun) if row else None

    def _save_run(self, run: RunSummary) -> None:
        self._db.execute(
            "INSERT INTO runs VALUES (?, ?, ?) ON CONFLICT (id) DO UPDATE SET record = excluded.record",
            (run.id, run.started, msgspec.msgpack.encode(run)),
        )

    def _update_run(self, envelope: Envelope) -> None:
        told = envelope.run
        run = self._run(told.id) or _StoredRun(**msgspec.structs.asdict(told))
        if envelope.vitals and envelope.vitals.supervisor:
            # It knows only the labels that the run began with. The script may have chosen others.
            told = labelled_as(run, told)
        merge_run(run, told)
        if told.dropped_steps:
            self._db.execute(
                "INSERT INTO drops VALUES (?, ?, ?)"
                " ON CONFLICT (run, process) DO UPDATE SET steps = max(steps, excluded.steps)",
                (run.id, envelope.process, told.dropped_steps),
            )
            ((total,),) = self._db.execute("SELECT total(steps) FROM drops WHERE run = ?", (run.id,))
            run.dropped_steps = min(int(total), 2**62)
        training = [step for step in reversed(envelope.steps) if step.phase == "train"]
        last = max(training, key=lambda step: step.step, default=None)
        # A resumed attempt goes back to its checkpoint's step.
        # Of ranks at the same step, rank 0 gives the loss, as it does in the charts.
        if last and (told.attempt, last.step, not envelope.rank) > (run.step_attempt, run.step, False):
            run.step_attempt, run.step, run.epoch, run.loss = told.attempt, last.step, last.epoch, last.loss
            own = next((step.update_loss for step in training if step.update_loss is not None), None)
            # A delivery may end in the middle of an update.
            run.update_loss = (
                run.update_loss if own is None and last.update in (run.update, (run.update or 0) + 1) else own
            )
            run.update, run.epochs_from = last.update, last.epochs_from
        # A killed process's last steps never arrive.
        ending = envelope.vitals and envelope.vitals.ending
        at = envelope.vitals.position if envelope.vitals and ending and ending.outcome != "finished" else None
        if at and (told.attempt, at.step) > (run.step_attempt, run.step):
            run.update = None
            run.step_attempt, run.step, run.epoch = told.attempt, at.step, at.epoch
        self._save_run(run)

    def _add_steps(self, envelope: Envelope) -> list[Step]:
        """A step that is delivered twice must be counted once. These are the new ones."""
        run = envelope.run.id
        new = dedupe.not_yet_received(self._db, run, envelope.process, envelope.steps)
        for phase in get_args(Phase):
            own = [step for step in new if step.phase == phase]
            blocks.add(self._db, Stream(run, envelope.rank, phase), envelope.process, own)
        starts = {s.epoch: s.step for s in reversed(new) if s.phase == "train" and s.epoch is not None}
        self._db.executemany(
            "INSERT INTO epochs VALUES (?, ?, ?) ON CONFLICT (run, epoch)"
            " DO UPDATE SET first_step = excluded.first_step WHERE excluded.first_step < first_step",
            [(run, epoch, step) for epoch, step in starts.items()],
        )
        return new

    def _add_incident(self, incident: Incident) -> bool:
        row = self._db.execute("SELECT run, record FROM incidents WHERE id = ?", (incident.id,)).fetchone()
        if row:
            if row[0] != incident.run:
                return False
            known = msgspec.msgpack.decode(row[1], type=Incident)
            incident = msgspec.structs.replace(
                merged(known, incident), compared_with=known.compared_with, changes=known.changes
            )
        elif run := self._run(incident.run):
            incident = setups.with_changes(self._db, incident, run)
        # What has been superseded counts as neither a fault nor a warning.
        severity = "superseded" if incident.superseded else incident.severity
        columns = (incident.id, incident.run, severity, incident.time, incident.revision)
        self._db.execute(
            "INSERT OR REPLACE INTO incidents VALUES (?, ?, ?, ?, ?, ?)", (*columns, msgspec.msgpack.encode(incident))
        )
        return not row


def _unpacked(step: Step) -> Step:
    if step.packed_samples:
        step.samples, step.packed_samples = unpack(step.packed_samples), b""
    return step
