"""A window of a stream, in stretches of equal width. The database is held only while its rows are fetched."""

from __future__ import annotations

import functools
import sqlite3
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from stepwatch.daemon.storage import blocks, rollups
from stepwatch.daemon.storage.blocks import Block
from stepwatch.daemon.storage.histograms import merge_histograms
from stepwatch.daemon.storage.rollups import OF_STREAM, WIDTHS, Kind, Stream, Summary
from stepwatch.schema.records import Step
from stepwatch.schema.summaries import Histogram, LabelHistory, Table, Topic, Window

MERGED_AT_ONCE = 4000
"""Readings. This bounds the memory that a chart of many layers takes."""
MOST_READINGS, STRETCHES_ALWAYS_GIVEN = 2**16, 64
"""A chart of very many layers or classes gets fewer stretches, since its cost is that of its readings."""
_HIGHEST_STEP = 2**63 - 1
_BULKY_FIELDS = {
    "fields": ("inputs",),
    "labels": ("labels",),
    "layers": ("activations", "gradients", "weights"),
    "memory": ("memory",),
    "metrics": ("metrics",),
    "samples": (),
    "checksums": (),
    "packed_samples": (),
}
"""With the topics that need them."""


class Fetched(NamedTuple):
    width: int = 1
    first: int = 0
    last: int = 0
    segments: Sequence[bytes] = ()
    blocks: Sequence[Block] = ()


class FetchedEpochs(NamedTuple):
    latest: int
    stored: list[tuple[int, bytes]]
    loose: list[Block]


def fetch(db: sqlite3.Connection, run: str, kind: Kind[Summary], window: Window) -> Fetched:
    stream = Stream(run, window.rank, window.phase)
    extent = db.execute(f"SELECT first_step, last_step FROM streams WHERE {OF_STREAM}", stream).fetchone()
    if extent is None or (first := max(window.first, extent[0])) > (last := min(window.last, extent[1])):
        return Fetched()
    most = window.most
    if most > STRETCHES_ALWAYS_GIVEN and (breadth := rollups.breadth(db, stream, kind)) > 0:
        most = min(most, max(STRETCHES_ALWAYS_GIVEN, MOST_READINGS // breadth))
    # Powers of two, so that a growing run's old stretches stay as they were.
    widths: tuple[int, ...] = WIDTHS[window.phase]
    width: int = 1
    while last // width - first // width >= most:
        width *= 2
    if width < widths[0] and not blocks.is_thinned(db, stream, first, last):
        return Fetched(width, first, last, (), blocks.overlapping(db, stream, first, last))
    suitable = max([widths[0], *(stored for stored in widths if stored <= width)])
    for stored in widths[widths.index(suitable) :]:
        start, end = first // stored * stored, min((last // stored + 1) * stored - 1, _HIGHEST_STEP)
        found = rollups.segments(db, stream, kind.topic, stored, start, end)
        if None not in found:
            break
    loose = blocks.overlapping(db, stream, start, end, only_loose=True)
    return Fetched(max(width, stored), start, end, [segment for segment in found if segment], loose)


def fetch_epochs(db: sqlite3.Connection, run: str, window: Window) -> FetchedEpochs:
    stream = Stream(run, window.rank, window.phase)
    ((begun,),) = db.execute("SELECT max(epoch) FROM epochs WHERE run = ? AND first_step <= ?", (run, window.last))
    if begun is None:
        return FetchedEpochs(-1, [], [])
    query = f"SELECT epoch, record FROM epoch_labels WHERE {OF_STREAM} AND epoch <= ? ORDER BY epoch"
    ends = {row for order in ("", "DESC") for row in db.execute(f"{query} {order} LIMIT 1", (*stream, begun))}
    return FetchedEpochs(begun, sorted(ends), blocks.overlapping(db, stream, 0, _HIGHEST_STEP, only_loose=True))


def table(fetched: Fetched, topic: Topic) -> Table:
    return _summary(fetched, rollups.SERIES[topic]).table(fetched.width)


def labels(fetched: Fetched, epochs: FetchedEpochs) -> LabelHistory:
    parts = {epoch: [msgspec.msgpack.decode(record, type=Histogram)] for epoch, record in epochs.stored}
    for epoch, histograms in rollups.labels_by_epoch(_steps(epochs.loose, "labels"), _HIGHEST_STEP).items():
        if epoch is not None and epoch <= epochs.latest and len(histograms):
            parts.setdefault(epoch, []).extend(histograms.items)
    ends = {epoch: merge_histograms(parts[epoch]) for epoch in ((min(parts), max(parts)) if parts else ())}
    return LabelHistory(fetched.width, _summary(fetched, rollups.LABELS).grouped(fetched.width).items, ends)


def _summary(fetched: Fetched, kind: Kind[Summary]) -> Summary:
    parts: list[Summary] = []
    waiting: list[Summary] = []
    size = 0
    for segment in fetched.segments:
        waiting.append(kind.decode(segment).within(fetched.first, fetched.last))
        if (size := size + len(waiting[-1])) > MERGED_AT_ONCE:
            parts.append(kind.type.joined(waiting).grouped(fetched.width))
            waiting, size = [], 0
    steps = [step for step in _steps(fetched.blocks, kind.topic) if fetched.first <= step.step <= fetched.last]
    waiting.append(kind.summarise(steps))
    parts.extend(waiting)
    return kind.type.joined(parts)


def _steps(found: Sequence[Block], topic: str) -> list[Step]:
    decode = _decoder(topic).decode
    return sorted((step for block in found for step in decode(block.data())), key=lambda step: step.step)


@functools.cache
def _decoder(topic: str) -> msgspec.msgpack.Decoder[list[Step]]:
    """Of steps without the bulky fields that the topic does not need."""
    wanted = [field for field in msgspec.structs.fields(Step) if topic in _BULKY_FIELDS.get(field.name, (topic,))]
    fields = [(f.name, f.type, f.default if f.default_factory is msgspec.NODEFAULT else {}) for f in wanted]
    part = msgspec.defstruct("PartOfStep", fields, kw_only=True)
    return msgspec.msgpack.Decoder(list[part])  # type: ignore[valid-type]
