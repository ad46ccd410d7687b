"""Steps on disk. A stream is one rank's steps in one phase, and is kept as blocks of steps.

A delivery is stored as it comes, in a loose block. Once a stream has about a thousand loose steps, they are folded into
the rollups and packed into one compressed block, since both are far cheaper in bulk.
"""

from __future__ import annotations

import sqlite3
import time
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from stepwatch.daemon.storage import packing, rollups
from stepwatch.daemon.storage.packing import STEPS, StepRange
from stepwatch.daemon.storage.rollups import OF_STREAM, Stream
from stepwatch.schema.records import Step

LOOSE, PACKED, NEAR_AN_INCIDENT, THINNED = range(4)
ANY_STATE = "state IN (0, 1, 2, 3)"
"""Spelt out, so that SQLite goes on to use the index's later columns."""
FEWEST_PACKED, MOST_PACKED = 512, 1280
MOST_LOOSE_BYTES = 2 * 2**20
PACE_STEPS = 50
"""Speed is measured over this many of the latest steps."""


class Block(NamedTuple):
    state: int
    record: bytes

    def data(self) -> bytes:
        return self.record if self.state == LOOSE else zlib.decompress(self.record)

    def steps(self) -> list[Step]:
        return STEPS.decode(self.data())


class RecentSteps(msgspec.Struct, array_like=True):
    """The numbers and times of one thread's latest steps, and the last one's loss."""

    moments: list[tuple[int, float]] = []
    loss: float | None = None
    thread: int = 0


def add(db: sqlite3.Connection, stream: Stream, process: str, steps: Sequence[Step]) -> None:
    for start in range(0, len(steps), MOST_PACKED):
        if _add_loose(db, stream, process, steps[start : start + MOST_PACKED]):
            pack(db, stream)


def pack(db: sqlite3.Connection, stream: Stream) -> None:
    loose = f"FROM blocks WHERE {OF_STREAM} AND state = {LOOSE}"
    rows = sorted(db.execute(f"SELECT id, process, record {loose}", stream))
    # A salvaged stream may have lost them all.
    if rows:
        packed = packing.packed(stream, [row[1:] for row in rows])
        db.execute(f"DELETE {loose}", stream)
        for process, span, record in packed.blocks:
            _insert(db, stream, process, PACKED, span, record)
        rollups.add(db, stream, packed.folded)
    db.execute(f"UPDATE streams SET loose_steps = 0, loose_bytes = 0 WHERE {OF_STREAM}", stream)


def restore_stream(db: sqlite3.Connection, stream: Stream) -> None:
    """Write a stream's lost row again, from its blocks."""
    own = f"FROM blocks WHERE {OF_STREAM}"
    ((first, last),) = db.execute(f"SELECT min(first_step), max(last_step) {own}", stream)
    latest = Block(*db.execute(f"SELECT state, record {own} ORDER BY last_step DESC", stream).fetchone())
    pace = msgspec.msgpack.encode(_advanced(RecentSteps(), latest.steps()))
    db.execute("INSERT INTO streams VALUES (?, ?, ?, ?, ?, 0, 0, ?, ?)", (*stream, first, last, time.time(), pace))
    pack(db, stream)


def overlapping(db: sqlite3.Connection, stream: Stream, first: int, last: int, only_loose: bool = False) -> list[Block]:
    state = f"state = {LOOSE}" if only_loose else ANY_STATE
    query = f"SELECT state, record FROM blocks WHERE {OF_STREAM} AND {state} AND last_step >= ? AND first_step <= ?"
    return [Block(*row) for row in db.execute(query, (*stream, first, last))]


def is_thinned(db: sqlite3.Connection, stream: Stream, first: int, last: int) -> bool:
    query = f"SELECT 1 FROM blocks WHERE {OF_STREAM} AND state = {THINNED} AND last_step >= ? AND first_step <= ?"
    return db.execute(query, (*stream, first, last)).fetchone() is not None


def _add_loose(db: sqlite3.Connection, stream: Stream, process: str, steps: Sequence[Step]) -> bool:
    """Returns whether the stream's loose blocks are due to be packed."""
    record, span = msgspec.msgpack.encode(steps), StepRange.of(steps)
    _insert(db, stream, process, LOOSE, span, record)
    first, last = span.first, span.last
    query = f"SELECT first_step, last_step, loose_steps, loose_bytes, pace FROM streams WHERE {OF_STREAM}"
    known = db.execute(query, stream).fetchone()
    count, size = len(steps) + (known[2] if known else 0), len(record) + (known[3] if known else 0)
    if known:
        first, last = min(first, known[0]), max(last, known[1])
    pace = _advanced(msgspec.msgpack.decode(known[4], type=RecentSteps) if known else RecentSteps(), steps)
    db.execute(
        "INSERT INTO streams VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (run, rank, phase) DO UPDATE"
        " SET (first_step, last_step, loose_steps, loose_bytes, updated, pace) = (excluded.first_step,"
        " excluded.last_step, excluded.loose_steps, excluded.loose_bytes, excluded.updated, excluded.pace)",
        (*stream, first, last, count, size, time.time(), msgspec.msgpack.encode(pace)),
    )
    # Ranks go in step. With one threshold for all, they would all be packed at once and hold up an alert.
    threshold = FEWEST_PACKED + zlib.crc32(repr(stream).encode()) % (MOST_PACKED - FEWEST_PACKED)
    return bool(count >= threshold or size >= MOST_LOOSE_BYTES)


def _advanced(pace: RecentSteps, steps: Sequence[Step]) -> RecentSteps:
    """By time as well as by number, since a resumed run goes back to its checkpoint's step."""
    thread = min(step.thread for step in steps)
    steps = [step for step in steps if step.thread == thread]
    moments = [(step.step, step.time) for step in steps[-PACE_STEPS:]]
    if not pace.moments or (thread == pace.thread and moments[0][0] > pace.moments[-1][0]):
        return RecentSteps((pace.moments + moments)[-PACE_STEPS:], steps[-1].loss, thread)
    return RecentSteps(moments, steps[-1].loss, thread) if moments[-1][1] > pace.moments[-1][1] else pace


def _insert(db: sqlite3.Connection, stream: Stream, process: str, state: int, span: StepRange, record: bytes) -> None:
    db.execute("INSERT INTO blocks VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", (*stream, process, state, *span, record))
