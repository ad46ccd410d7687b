"""Works out what a stream's loose blocks become. That is half of the daemon's work, so under load a process does it."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
import time
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import NamedTuple

import msgspec

from stepwatch.daemon import heap, rollups
from stepwatch.daemon.rollups import Folded, Stream
from stepwatch.records import Step

BUSY_PACKS, BUSY_SECONDS = 8, 4
"""A helper is started once this many streams have been due within this time."""
MOST_UNDER_WAY = 32
Row = tuple[int, str, bytes]
"""A loose block's id, process and record."""

STEPS = msgspec.msgpack.Decoder(list[Step])
_RAW_STEPS = msgspec.msgpack.Decoder(list[msgspec.Raw])


class Span(NamedTuple):
    first: int
    last: int
    last_sequence: int

    @classmethod
    def of(cls, steps: Sequence[Step]) -> Span:
        numbers = [step.step for step in steps]
        return cls(min(numbers), max(numbers), max([step.sequence for step in steps]))


class Packed(NamedTuple):
    rows: list[tuple[int, int, int]]
    """Each loose block's id, size and last sequence number. SQLite uses an id again."""
    steps: int
    blocks: list[tuple[str, Span, bytes]]
    folded: Folded


def packed(stream: Stream, rows: Sequence[Row]) -> Packed:
    steps: defaultdict[str, list[Step]] = defaultdict(list)
    encoded: defaultdict[str, list[msgspec.Raw]] = defaultdict(list)
    marks = []
    for identity, process, record in rows:
        steps[process] += (decoded := STEPS.decode(record))
        encoded[process] += _RAW_STEPS.decode(record)
        marks.append((identity, len(record), max([step.sequence for step in decoded])))
    blocks = [(key, Span.of(own), zlib.compress(msgspec.msgpack.encode(encoded[key]), 1)) for key, own in steps.items()]
    every = [step for own in steps.values() for step in own]
    return Packed(marks, len(every), blocks, rollups.fold(stream.phase, every))


class Helper:
    """Loose blocks stay in the database until its result replaces them, so nothing depends on it."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None
        self._due: deque[float] = deque(maxlen=BUSY_PACKS)
        self._under_way: dict[Stream, Future[Packed]] = {}
        self._has_failed = False

    def has(self, stream: Stream) -> bool:
        return stream in self._under_way

    def takes(self, stream: Stream, rows: Sequence[Row]) -> bool:
        self._due.append(time.monotonic())
        is_busy = len(self._due) == BUSY_PACKS and self._due[-1] - self._due[0] < BUSY_SECONDS
        if not is_busy or self._has_failed or len(self._under_way) >= MOST_UNDER_WAY:
            return False
        try:
            self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _begin)
            self._under_way[stream] = self._pool.submit(packed, stream, rows)
        except (BrokenExecutor, OSError):
            self._has_failed = True
        return not self._has_failed

    def finished(self) -> Iterator[tuple[Stream, Packed]]:
        for stream in [stream for stream, future in self._under_way.items() if future.done()]:
            future = self._under_way.pop(stream)
            if future.exception():
                self._has_failed = True
            else:
                yield stream, future.result()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def _begin() -> None:
    def leave_with_the_daemon() -> None:
        if daemon := multiprocessing.parent_process():
            daemon.join()
            os._exit(0)

    heap.collect_rarely()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=leave_with_the_daemon, daemon=True).start()
