"""Steps that have ended, until their statistics are worked out: many at once, and off the training thread."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from msgspec import Struct

from stepwatch.probe.capture.batches import Batch, Outline
from stepwatch.probe.output.baseline import History, Usual
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.sampling.layers import LayerSample
from stepwatch.probe.stats.labels import LabelSample
from stepwatch.probe.stats.tensors import Measure, work_out_together
from stepwatch.schema.records import Phase, Step

MOST_WAITING = 1024
MOST_WAITING_BYTES = 16 * 2**20


class Draft(Struct, gc=False):
    """Finishing it touches no tensor, so any thread may."""

    record: Step
    fields: dict[str, Measure]
    output: Measure | None
    labels: LabelSample | None
    layers: LayerSample | None
    batch: Outline | None
    failed: bool

    def finished(self) -> Step:
        record = self.record
        record.fields = {name: stats for name, measure in self.fields.items() if (stats := measure.stats())}
        record.output = self.output.stats() if self.output else None
        record.labels = self.labels.histogram() if self.labels else None
        if self.layers:
            record.layers = self.layers.layers(record.loss_scale or 1.0)
        return record


class Ledger:
    def __init__(self, deliver: Callable[[Step], None]) -> None:
        self._deliver, self._history = deliver, History()
        self._drafts: deque[Draft] = deque()
        self._lock = threading.RLock()
        # The first step goes at once, and that starts the sender.
        self._room = 0
        self._outline: Outline | None = None

    def add(self, draft: Draft, batch: Batch | None) -> None:
        # Sharing one leaves nothing for the garbage collector to follow.
        draft.batch = self._outline = self._outline if draft.batch == self._outline else draft.batch
        self._drafts.append(draft)
        self._room -= MOST_WAITING_BYTES // MOST_WAITING + (batch.copied_bytes if batch else 0)
        if self._room < 0:
            self.catch_up()

    def catch_up(self) -> None:
        with self._lock:
            self._room = MOST_WAITING_BYTES
            drafts = [self._drafts.popleft() for _ in range(len(self._drafts))]
            # An incident waits for this, and must not be lost with it.
            with contained("working out statistics"):
                work_out_together(m for draft in drafts for m in (*draft.fields.values(), draft.output) if m)
            for draft in drafts:
                with contained("working out statistics"):
                    record = draft.finished()
                    if not draft.failed:
                        self._history.add(record, draft.batch)
                    self._deliver(record)

    def usual(self, phase: Phase | None) -> Usual:
        self.catch_up()
        return self._history.of(phase)
