"""Summaries of a stream at several resolutions, so that reading costs the same at any length.

A segment summarises some steps in stretches of one width. Eight segments are passed on as one segment of the next
width. So the whole of a stream at some width is that width's segments, the narrower ones that have not been passed on,
and the loose steps. Steps may arrive in any order, since stretches that overlap are merged when they are read.
"""

from __future__ import annotations

import functools
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import msgspec

from stepwatch.daemon import database
from stepwatch.daemon.histograms import Histograms, merge_histograms
from stepwatch.daemon.readings import TOPICS, Readings
from stepwatch.records import Phase, Step
from stepwatch.summaries import Histogram

# Training steps are read as they are when few are wanted. One step can have thousands of evaluation batches.
WIDTHS: dict[Phase, tuple[int, ...]] = {"train": (8, 64, 512, 4096, 32768), "eval": (1, 8, 64, 512, 4096, 32768)}
SEGMENTS_PASSED_ON = 8
OF_STREAM = "run = ? AND rank = ? AND phase = ?"
_OF_WIDTH = f"{OF_STREAM} AND topic = ? AND width = ?"
_OVERLAPPING = "last_step >= ? AND first_step <= ?"

Summary = TypeVar("Summary", Readings, Histograms)


class Stream(NamedTuple):
    run: str
    rank: int
    phase: Phase


@dataclass(frozen=True)
class Kind(Generic[Summary]):
    topic: str
    type: type[Summary]
    summarise: Callable[[Sequence[Step]], Summary]

    def decode(self, record: bytes) -> Summary:
        return self.type.decode(zlib.decompress(record))


LABELS = Kind("labels", Histograms, Histograms.of)
SERIES = {topic: Kind(topic, Readings, functools.partial(Readings.of, topic=topic)) for topic in TOPICS}


def add(db: sqlite3.Connection, stream: Stream, steps: Sequence[Step]) -> None:
    """Fold in steps that have not been folded in before."""
    narrowest = WIDTHS[stream.phase][0]
    for kind in SERIES.values():
        _append(db, stream, kind, kind.summarise(steps))
    of_epochs = labels_by_epoch(steps, narrowest)
    _append(db, stream, LABELS, Histograms.joined(list(of_epochs.values())))
    for epoch, histograms in of_epochs.items():
        if epoch is not None and len(histograms):
            query = f"SELECT record FROM epoch_labels WHERE {OF_STREAM} AND epoch = ?"
            known = [msgspec.msgpack.decode(row[0], type=Histogram) for row in db.execute(query, (*stream, epoch))]
            record = msgspec.msgpack.encode(merge_histograms([*known, *histograms.items]))
            db.execute("INSERT OR REPLACE INTO epoch_labels VALUES (?, ?, ?, ?, ?)", (*stream, epoch, record))


def labels_by_epoch(steps: Sequence[Step], width: int) -> dict[int | None, Histograms]:
    by_epoch: defaultdict[int | None, list[Step]] = defaultdict(list)
    for step in steps:
        by_epoch[step.epoch].append(step)
    return {epoch: Histograms.of(some, width) for epoch, some in by_epoch.items()}


def segments(
    db: sqlite3.Connection, stream: Stream, topic: str, width: int, first: int, last: int
) -> list[bytes | None]:
    """What has been folded of these steps, at `width` or narrower. A segment that was thinned away is None."""
    found: list[tuple[int, int, bytes | None]] = []
    for own in WIDTHS[stream.phase]:
        if own <= width:
            passed_on = "0, 1" if own == width else "0"
            query = f"SELECT first_step, id, record FROM rollups WHERE {_OF_WIDTH} AND passed_on IN ({passed_on})"
            found += db.execute(f"{query} AND {_OVERLAPPING}", (*stream, topic, own, first, last))
    return [record for _, _, record in sorted(found)]


def thin(db: sqlite3.Connection, stream: Stream, first: int, last: int) -> None:
    """Drop the narrowest segments that end among these steps. Wider ones hold their extremes."""
    query = f"SELECT id FROM rollups WHERE {_OF_WIDTH} AND passed_on = 1 AND last_step BETWEEN ? AND ?"
    for topic in (*SERIES, LABELS.topic):
        for (identity,) in db.execute(query, (*stream, topic, WIDTHS[stream.phase][0], first, last)).fetchall():
            database.shrink_row(db, "rollups", identity, record=None)


def _append(db: sqlite3.Connection, stream: Stream, kind: Kind[Summary], summary: Summary) -> None:
    widths = WIDTHS[stream.phase]
    for width in widths if len(summary) else ():
        summary = summary.grouped(width)
        key: tuple[object, ...] = (*stream, kind.topic, width)
        record = zlib.compress(summary.encode(), 1)
        db.execute("INSERT INTO rollups VALUES (NULL, ?, ?, ?, ?, ?, 0, ?, ?, ?)", (*key, *summary.span(), record))
        waiting = f"{_OF_WIDTH} AND passed_on = 0"
        ((count,),) = db.execute(f"SELECT count(*) FROM rollups WHERE {waiting}", key)
        if count < SEGMENTS_PASSED_ON or width == widths[-1]:
            return
        rows = db.execute(f"SELECT record FROM rollups WHERE {waiting} ORDER BY last_step", key)
        summary = kind.type.joined([kind.decode(record) for (record,) in rows])
        db.execute(f"UPDATE rollups SET passed_on = 1 WHERE {waiting}", key)
