"""Steps on disk. A stream is one rank's steps in one phase, and is kept as blocks of steps.

A delivery is stored as it comes, in a loose block. Once a stream has about a thousand loose steps, they are folded into
the rollups and packed into one compressed block, since both are far cheaper in bulk.
"""

from __future__ import annotations

import bisect
import math
import sqlite3
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgspec

from stepwatch.daemon import rollups
from stepwatch.daemon.rollups import OF_STREAM, Stream
from stepwatch.records import Step

LOOSE, PACKED, NEAR_AN_INCIDENT, THINNED = range(4)
ANY_STATE = "state IN (0, 1, 2, 3)"
"""Spelt out, so that SQLite goes on to use the index's later columns."""
FEWEST_PACKED, MOST_PACKED = 512, 1280
MOST_LOOSE_BYTES = 2 * 2**20
PACE_STEPS = 50
"""Speed is measured over this many of the latest steps."""

_COMPRESSOR = ThreadPoolExecutor(1, "compressor")
_STEPS = msgspec.msgpack.Decoder(list[Step])
_RAW_STEPS = msgspec.msgpack.Decoder(list[msgspec.Raw])


class Block(NamedTuple):
    state: int
    record: bytes

    def data(self) -> bytes:
        return self.record if self.state == LOOSE else zlib.decompress(self.record)

    def steps(self) -> list[Step]:
        return _STEPS.decode(self.data())


class Pace(msgspec.Struct, array_like=True):
    """The latest steps' numbers and times, and the last one's loss."""

    moments: list[tuple[int, float]] = []
    loss: float | None = None


class _Height(msgspec.Struct, gc=False):
    step: int
    loss: float | None = None


_HEIGHTS = msgspec.msgpack.Decoder(list[_Height])


def not_yet_received(db: sqlite3.Connection, run: str, process: str, steps: Sequence[Step]) -> list[Step]:
    """Those of the steps that are new, which from now on count as received."""
    by_sequence = {step.sequence: step for step in steps}
    sequences = sorted(by_sequence)
    touching = "FROM received WHERE run = ? AND process = ? AND last >= ? AND first <= ?"
    bounds = (run, process, sequences[0] - 1, sequences[-1] + 1)
    known: list[tuple[int, int]] = db.execute(f"SELECT first, last {touching}", bounds).fetchall()
    for first, last in known:
        del sequences[bisect.bisect_left(sequences, first) : bisect.bisect_right(sequences, last)]
    if sequences:
        is_unbroken = sequences[-1] - sequences[0] == len(sequences) - 1
        new = [(sequences[0], sequences[-1])] if is_unbroken else [(number, number) for number in sequences]
        db.execute(f"DELETE {touching}", bounds)
        db.executemany("INSERT INTO received VALUES (?, ?, ?, ?)", [(run, process, *r) for r in _joined(known + new)])
    return [by_sequence[number] for number in sequences]


def add(db: sqlite3.Connection, stream: Stream, process: str, steps: Sequence[Step]) -> None:
    for start in range(0, len(steps), MOST_PACKED):
        _add_loose(db, stream, process, steps[start : start + MOST_PACKED])


def pack(db: sqlite3.Connection, stream: Stream, latest: Sequence[Step] = ()) -> None:
    """`latest` holds the steps of the newest loose block, where the caller has them at hand."""
    loose = f"FROM blocks WHERE {OF_STREAM} AND state = {LOOSE}"
    rows = sorted(db.execute(f"SELECT id, process, record {loose}", stream))
    steps: defaultdict[str, list[Step]] = defaultdict(list)
    encoded: defaultdict[str, list[msgspec.Raw]] = defaultdict(list)
    for identity, process, record in rows:
        steps[process] += latest if latest and identity == rows[-1][0] else _STEPS.decode(record)
        encoded[process] += _RAW_STEPS.decode(record)
    db.execute(f"DELETE {loose}", stream)
    # zlib lets go of the interpreter, so another core compresses meanwhile.
    packed = {key: _COMPRESSOR.submit(zlib.compress, msgspec.msgpack.encode(raw), 1) for key, raw in encoded.items()}
    rollups.add(db, stream, [step for own in steps.values() for step in own])
    for process, own in steps.items():
        _insert(db, stream, process, PACKED, own, packed[process].result())
    db.execute(f"UPDATE streams SET loose_steps = 0, loose_bytes = 0 WHERE {OF_STREAM}", stream)


def overlapping(db: sqlite3.Connection, stream: Stream, first: int, last: int, only_loose: bool = False) -> list[Block]:
    state = f"state = {LOOSE}" if only_loose else ANY_STATE
    query = f"SELECT state, record FROM blocks WHERE {OF_STREAM} AND {state} AND last_step >= ? AND first_step <= ?"
    return [Block(*row) for row in db.execute(query, (*stream, first, last))]


def is_thinned(db: sqlite3.Connection, stream: Stream, first: int, last: int) -> bool:
    query = f"SELECT 1 FROM blocks WHERE {OF_STREAM} AND state = {THINNED} AND last_step >= ? AND first_step <= ?"
    return db.execute(query, (*stream, first, last)).fetchone() is not None


def extremes(steps: Sequence[Step]) -> list[Step]:
    """What is left of a thinned block."""
    kept = (
        max(steps, key=lambda step: _height(step.loss)),
        max(steps, key=lambda step: -math.inf if step.loss is None or not math.isfinite(step.loss) else step.loss),
        min(steps, key=lambda step: math.inf if step.loss is None else _height(step.loss)),
        max(steps, key=lambda step: _height(step.gradient_norm)),
    )
    return sorted({step.sequence: step for step in kept}.values(), key=lambda step: step.sequence)


def highest(blocks: Iterable[Block], width: int) -> list[Step]:
    """From each stretch of `width` steps, the one with the highest loss."""
    best: dict[int, tuple[float, msgspec.Raw]] = {}
    for block in blocks:
        data = block.data()
        for step, raw in zip(_HEIGHTS.decode(data), _RAW_STEPS.decode(data), strict=True):
            stretch, height = step.step // width, _height(step.loss)
            if stretch not in best or height > best[stretch][0]:
                best[stretch] = height, raw.copy()
    return [msgspec.msgpack.decode(best[stretch][1], type=Step) for stretch in sorted(best)]


def _add_loose(db: sqlite3.Connection, stream: Stream, process: str, steps: Sequence[Step]) -> None:
    record = msgspec.msgpack.encode(steps)
    first, last = _insert(db, stream, process, LOOSE, steps, record)
    query = f"SELECT first_step, last_step, loose_steps, loose_bytes, pace FROM streams WHERE {OF_STREAM}"
    known = db.execute(query, stream).fetchone()
    count, size = len(steps) + (known[2] if known else 0), len(record) + (known[3] if known else 0)
    if known:
        first, last = min(first, known[0]), max(last, known[1])
    pace = _advanced(msgspec.msgpack.decode(known[4], type=Pace) if known else Pace(), steps)
    db.execute(
        "INSERT INTO streams VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (run, rank, phase) DO UPDATE"
        " SET (first_step, last_step, loose_steps, loose_bytes, updated, pace) = (excluded.first_step,"
        " excluded.last_step, excluded.loose_steps, excluded.loose_bytes, excluded.updated, excluded.pace)",
        (*stream, first, last, count, size, time.time(), msgspec.msgpack.encode(pace)),
    )
    # Ranks go in step. With one threshold for all, they would all be packed at once and hold up an alert.
    threshold = FEWEST_PACKED + zlib.crc32(repr(stream).encode()) % (MOST_PACKED - FEWEST_PACKED)
    if count >= threshold or size >= MOST_LOOSE_BYTES:
        pack(db, stream, steps)


def _advanced(pace: Pace, steps: Sequence[Step]) -> Pace:
    """By time as well as by number, since a resumed run goes back to its checkpoint's step."""
    moments = [(step.step, step.time) for step in steps[-PACE_STEPS:]]
    if not pace.moments or (moments[0][0] > pace.moments[-1][0]):
        return Pace((pace.moments + moments)[-PACE_STEPS:], steps[-1].loss)
    return Pace(moments, steps[-1].loss) if moments[-1][1] > pace.moments[-1][1] else pace


def _insert(
    db: sqlite3.Connection, stream: Stream, process: str, state: int, steps: Sequence[Step], record: bytes
) -> tuple[int, int]:
    numbers = [step.step for step in steps]
    first, last, last_sequence = min(numbers), max(numbers), max([step.sequence for step in steps])
    db.execute(
        "INSERT INTO blocks VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (*stream, process, state, first, last, last_sequence, record),
    )
    return first, last


def _joined(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if joined and first == joined[-1][1] + 1:
            first = joined.pop()[0]
        joined.append((first, last))
    return joined


def _height(value: float | None) -> float:
    if value is None:
        return -math.inf
    return value if math.isfinite(value) else math.inf
