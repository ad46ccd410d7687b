"""Summaries of a stream at several resolutions, so that reading costs the same at any length.

A segment summarises some steps in stretches of one width. Eight segments, or fewer large ones, are passed on as one
segment of the next width. So the whole of a stream at some width is that width's segments, the narrower ones that have
not been passed on, and the loose steps. Steps may arrive in any order, since stretches that overlap are merged when
they are read.
"""

from __future__ import annotations

import functools
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar, cast

import msgspec

from stepwatch.daemon.storage import database
from stepwatch.daemon.storage.histograms import Histograms, merge_histograms
from stepwatch.daemon.storage.series import TOPICS, SeriesArrays
from stepwatch.schema.records import Phase, Step
from stepwatch.schema.summaries import Histogram, Topic

# Training steps are read as they are when few are wanted. One step can have thousands of evaluation batches.
WIDTHS: dict[Phase, tuple[int, ...]] = {"train": (8, 64, 512, 4096, 32768), "eval": (1, 8, 64, 512, 4096, 32768)}
SEGMENTS_PASSED_ON, BYTES_PASSED_ON = 8, 2**18
"""Every chart of a run's end reads what has not been passed on."""
OF_STREAM = "run = ? AND rank = ? AND phase = ?"
_OF_WIDTH = f"{OF_STREAM} AND topic = ? AND width = ?"
_OVERLAPPING = "last_step >= ? AND first_step <= ?"

Summary = TypeVar("Summary", SeriesArrays, Histograms)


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
SERIES = {topic: Kind(topic, SeriesArrays, functools.partial(SeriesArrays.of, topic=topic)) for topic in TOPICS}


class Segment(NamedTuple):
    first: int
    last: int
    record: bytes

    @classmethod
    def of(cls, summary: SeriesArrays | Histograms) -> Segment:
        return cls(*summary.span(), zlib.compress(summary.encode(), 1))


class Folded(NamedTuple):
    segments: dict[str, Segment]
    """At the narrowest width, by topic."""
    epoch_labels: dict[int, Histogram]


def fold(phase: Phase, steps: Sequence[Step]) -> Folded:
    narrowest = WIDTHS[phase][0]
    of_epochs = labels_by_epoch(steps, narrowest)
    summaries: dict[str, SeriesArrays | Histograms] = {topic: kind.summarise(steps) for topic, kind in SERIES.items()}
    summaries[LABELS.topic] = Histograms.joined(list(of_epochs.values()))
    return Folded(
        {topic: Segment.of(summary.grouped(narrowest)) for topic, summary in summaries.items() if len(summary)},
        {epoch: merge_histograms(own.items) for epoch, own in of_epochs.items() if epoch is not None and len(own)},
    )


def add(db: sqlite3.Connection, stream: Stream, folded: Folded) -> None:
    """Of steps that have not been added before."""
    for topic, segment in folded.segments.items():
        if topic == LABELS.topic:
            _append(db, stream, LABELS, segment)
        else:
            _append(db, stream, SERIES[cast(Topic, topic)], segment)
    for epoch, histogram in folded.epoch_labels.items():
        query = f"SELECT record FROM epoch_labels WHERE {OF_STREAM} AND epoch = ?"
        known = [msgspec.msgpack.decode(row[0], type=Histogram) for row in db.execute(query, (*stream, epoch))]
        record = msgspec.msgpack.encode(merge_histograms([*known, histogram]))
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


def breadth(db: sqlite3.Connection, stream: Stream, kind: Kind[Summary]) -> int:
    """How many quantities or bins a stretch has had of late. It is 0 until the first steps have been folded."""
    query = f"SELECT record FROM rollups WHERE {_OF_WIDTH} AND passed_on = ? ORDER BY last_step DESC LIMIT 1"
    for passed_on in (0, 1):
        row = db.execute(query, (*stream, kind.topic, WIDTHS[stream.phase][0], passed_on)).fetchone()
        if row and row[0]:
            return kind.decode(row[0]).breadth
    return 0


def thin(db: sqlite3.Connection, stream: Stream, first: int, last: int) -> None:
    """Drop the narrowest segments that end among these steps. Wider ones hold their extremes."""
    query = f"SELECT id FROM rollups WHERE {_OF_WIDTH} AND passed_on = 1 AND last_step BETWEEN ? AND ?"
    for topic in (*SERIES, LABELS.topic):
        for (identity,) in db.execute(query, (*stream, topic, WIDTHS[stream.phase][0], first, last)).fetchall():
            database.shrink_row(db, "rollups", identity, record=None)


def _append(db: sqlite3.Connection, stream: Stream, kind: Kind[Summary], segment: Segment) -> None:
    widths: tuple[int, ...] = WIDTHS[stream.phase]
    for width, wider in zip(widths, [*widths[1:], None], strict=True):
        key: tuple[object, ...] = (*stream, kind.topic, width)
        db.execute("INSERT INTO rollups VALUES (NULL, ?, ?, ?, ?, ?, 0, ?, ?, ?)", (*key, *segment))
        waiting = f"{_OF_WIDTH} AND passed_on = 0"
        ((count, size),) = db.execute(f"SELECT count(*), sum(length(record)) FROM rollups WHERE {waiting}", key)
        if (count < SEGMENTS_PASSED_ON and size < BYTES_PASSED_ON) or wider is None:
            return
        rows = db.execute(f"SELECT record FROM rollups WHERE {waiting} ORDER BY last_step", key)
        segment = Segment.of(kind.type.joined([kind.decode(record) for (record,) in rows]).grouped(wider))
        db.execute(f"UPDATE rollups SET passed_on = 1 WHERE {waiting}", key)
