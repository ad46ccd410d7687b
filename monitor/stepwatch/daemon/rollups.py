"""Summaries of a run at several resolutions, kept up as steps arrive, so that reading costs the same at any length."""

from __future__ import annotations

import functools
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from stepwatch.daemon import folding
from stepwatch.records import Phase, Step
from stepwatch.summaries import Histogram, LabelHistory, Series, Stretch, Topic, Window

# Training steps are read as they are when few are wanted. One step can have thousands of evaluation batches.
WIDTHS: dict[Phase, tuple[int, ...]] = {"train": (8, 64, 512, 4096, 32768), "eval": (1, 8, 64, 512, 4096, 32768)}
BY_EPOCH = 0
"""In the width column: the bucket is an epoch's number."""
ROWS_PER_STRETCH = 4
"""How many stored rows a reader will merge into one stretch before it turns to wider ones."""
_KEY = "run = ? AND rank = ? AND phase = ? AND topic = ? AND width = ?"

Summary = TypeVar("Summary", Stretch, Histogram)
Rows = Callable[..., list[sqlite3.Row]]


@dataclass(frozen=True)
class _Kind(Generic[Summary]):
    topic: str
    type: type[Summary]
    summarise: Callable[[Iterable[Step]], Iterable[Summary]]
    merge: Callable[[Sequence[Summary]], Summary]

    def decode(self, record: bytes) -> Summary:
        return msgspec.msgpack.decode(zlib.decompress(record), type=self.type)

    def grouped(self, summaries: Iterable[Summary], width: int) -> dict[int, Summary]:
        buckets: defaultdict[int, list[Summary]] = defaultdict(list)
        for summary in summaries:
            buckets[summary.first // width].append(summary)
        return {bucket: self.merge(some) for bucket, some in buckets.items()}


_LABELS = _Kind("labels", Histogram, folding.histograms_of, folding.merge_histograms)
_SERIES = {
    topic: _Kind(topic, Stretch, functools.partial(folding.stretches_of, topic=topic), folding.merge_stretches)
    for topic in folding.TOPICS
}


def add(db: sqlite3.Connection, run: str, rank: int, steps: Sequence[Step]) -> None:
    """Fold in steps that have not been folded in before."""
    for phase in WIDTHS:
        own, source = [step for step in steps if step.phase == phase], (run, rank, phase)
        for kind in _SERIES.values():
            _add_at_every_width(db, source, kind, own)
        _add_at_every_width(db, source, _LABELS, own)
        by_epoch: defaultdict[int, list[Step]] = defaultdict(list)
        for step in own:
            if step.epoch is not None:
                by_epoch[step.epoch].append(step)
        for epoch, some in by_epoch.items():
            if histograms := list(_LABELS.summarise(some)):
                _save(db, source, _LABELS, BY_EPOCH, {epoch: _LABELS.merge(histograms)})


def series(rows: Rows, run: str, topic: Topic, window: Window) -> Series:
    return Series(*_read(rows, run, _SERIES[topic], window))


def labels(rows: Rows, run: str, window: Window) -> LabelHistory:
    key = (run, window.rank, window.phase, _LABELS.topic, BY_EPOCH)
    begun = rows("SELECT max(epoch) FROM epochs WHERE run = ? AND first_step <= ?", run, window.last)[0][0]
    query = f"SELECT bucket, record FROM rollups WHERE {_KEY} AND bucket <= ? ORDER BY bucket"
    epochs = rows(f"{query} LIMIT 1", *key, begun) + rows(f"{query} DESC LIMIT 1", *key, begun)
    return LabelHistory(*_read(rows, run, _LABELS, window), {epoch: _LABELS.decode(record) for epoch, record in epochs})


def _add_at_every_width(
    db: sqlite3.Connection, source: tuple[str, int, Phase], kind: _Kind[Summary], steps: list[Step]
) -> None:
    summaries = kind.summarise(steps)
    for width in WIDTHS[source[2]]:
        buckets = kind.grouped(summaries, width)
        _save(db, source, kind, width, buckets)
        summaries = buckets.values()


def _save(
    db: sqlite3.Connection, source: tuple[str, int, Phase], kind: _Kind[Summary], width: int, new: dict[int, Summary]
) -> None:
    for bucket, summary in new.items():
        key: tuple[object, ...] = (*source, kind.topic, width, bucket)
        known = db.execute(f"SELECT record FROM rollups WHERE {_KEY} AND bucket = ?", key).fetchone()
        merged = kind.merge([kind.decode(known[0]), summary]) if known else summary
        record = zlib.compress(msgspec.msgpack.encode(merged), 1)
        db.execute("INSERT OR REPLACE INTO rollups VALUES (?, ?, ?, ?, ?, ?, ?)", (*key, record))


def _read(rows: Rows, run: str, kind: _Kind[Summary], window: Window) -> tuple[int, list[Summary]]:
    source = (run, window.rank, window.phase)
    steps = "FROM steps WHERE run = ? AND rank = ? AND phase = ? AND step BETWEEN ? AND ?"
    # Apart, because SQLite finds one extreme in the index but scans for two.
    first, last = (
        rows(f"SELECT {end}(step) {steps}", *source, window.first, window.last)[0][0] for end in ("min", "max")
    )
    if first is None:
        return 1, []
    widths = (1, *WIDTHS[window.phase])
    stored = next((w for w in widths if (last - first) // w < ROWS_PER_STRETCH * window.most), widths[-1])
    if stored in WIDTHS[window.phase]:
        query = f"SELECT record FROM rollups WHERE {_KEY} AND bucket BETWEEN ? AND ? ORDER BY bucket"
        found = rows(query, *source, kind.topic, stored, first // stored, last // stored)
        summaries: Iterable[Summary] = (kind.decode(record) for (record,) in found)
    else:
        found = rows(f"SELECT record {steps} ORDER BY step", *source, first, last)
        summaries = kind.summarise(msgspec.msgpack.decode(record, type=Step) for (record,) in found)
    # Powers of two, so that a growing run's old stretches stay as they were.
    width = stored
    while last // width - first // width >= window.most:
        width *= 2
    return width, list(kind.grouped(summaries, width).values())
