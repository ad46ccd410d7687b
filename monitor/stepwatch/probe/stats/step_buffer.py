"""Steps that have ended, until their statistics are worked out: many at once, and off the training thread."""

from __future__ import annotations

import itertools
import threading
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from msgspec import Struct

from stepwatch.probe.runtime.containment import contain, contained
from stepwatch.probe.stats import sample_keys
from stepwatch.probe.stats.accumulation import Accumulation
from stepwatch.probe.stats.baseline import History, Outline, Usual
from stepwatch.probe.stats.labels import LabelSample
from stepwatch.probe.stats.sample_lists import with_lists_joined
from stepwatch.probe.stats.tensors import Measure, OfCopy, work_out_together
from stepwatch.schema.records import Phase, Step
from stepwatch.settings import Capture

STEPS_WITH_CHECKSUMS = 32
MOST_WAITING = 1024
MOST_WAITING_BYTES = 16 * 2**20


class Sampled(Protocol):
    def fill_in(self, record: Step) -> None: ...


class Row(Struct, gc=False):
    """A step's record with its raw measurements. Finishing it touches no tensor, so any thread may."""

    record: Step
    fields: dict[str, Measure]
    output: Measure | None
    labels: LabelSample | None
    sample: Sampled | None
    batch: Outline | None
    is_exceptional: bool
    """It has failed, or holds only metrics, so it does not show what is usual."""
    updated: bool = False
    keys: Any = None
    """What the sampler gave for its batch, or a stream's keys."""
    subsets: Sequence[Any] | None = None
    """The indices of the Subsets that the keys lead through. None for a stream."""
    was_discarded: bool = False
    """Its gradients were cleared before any update."""


class StepBuffer:
    def __init__(self, deliver: Callable[[Step], None], capture: Callable[[], Capture] = lambda: "none") -> None:
        self._deliver, self._capture = deliver, capture
        self._histories: dict[int, History] = {}
        self._accumulations: defaultdict[int, Accumulation] = defaultdict(Accumulation)
        self._rows: deque[Row] = deque()
        self._lock = threading.RLock()
        self._sequence = itertools.count()
        # The first step goes at once, and that starts the sender.
        self._room = 0

    def add(self, row: Row, copied_bytes: int) -> None:
        self._rows.append(row)
        self._room -= MOST_WAITING_BYTES // MOST_WAITING + copied_bytes
        if self._room < 0:
            self.catch_up()

    def catch_up(self) -> None:
        with self._lock:
            self._room = MOST_WAITING_BYTES
            rows = [self._rows.popleft() for _ in range(len(self._rows))]
            # An incident waits for this, and must not be lost with it.
            with contained("working out statistics"):
                work_out_together([m for row in rows for m in (*row.fields.values(), row.output)])
            with contained("listing the steps' samples"):
                sample_keys.fill_in(rows, self._capture())
            for row in rows:
                try:
                    self._deliver(self._finished(row))
                except Exception as error:
                    contain(error, "working out statistics")

    def usual(self, thread: int, phase: Phase | None) -> Usual:
        self.catch_up()
        return self._histories.setdefault(thread, History()).of(phase)

    def note_divisor(self, thread: int, divisor: int) -> None:
        with self._lock:
            if divisor != self._accumulations[thread].divisor:
                # The steps that are waiting were divided by the old one.
                self.catch_up()
                self._accumulations[thread].note_divisor(divisor)

    def forget(self, thread: int) -> None:
        """That thread begins a new job."""
        self.catch_up()
        self._histories.pop(thread, None)

    def _finished(self, row: Row) -> Step:
        record = row.record
        record.sequence = next(self._sequence)
        record.fields = {name: stats for name, measure in row.fields.items() if (stats := measure.stats())}
        if record.step <= STEPS_WITH_CHECKSUMS and record.phase == "train" and self._capture() == "full":
            record.checksums = {name: zlib.crc32(m.data) for name, m in row.fields.items() if type(m) is OfCopy}
        record.output = row.output.stats() if row.output else None
        record.labels = row.labels.histogram() if row.labels else None
        self._accumulations[record.thread].add(record, row.updated, row.was_discarded)
        if row.sample:
            row.sample.fill_in(record)
        if not row.is_exceptional:
            history = self._histories.get(record.thread) or self._histories.setdefault(record.thread, History())
            history.add(record, row.batch)
        if row.batch and isinstance(row.keys, list | tuple) and len(row.batch.names) >= len(row.keys):
            record.fields = with_lists_joined(record.fields, row.batch, len(row.keys))
        return record
