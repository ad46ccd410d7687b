"""One thread's last few batches, for a snapshot. The budget may take the tensors of the large ones away."""

from __future__ import annotations

from collections import deque

from stepwatch.probe.capture.batches import ALWAYS_COPIED_BYTES, Batch
from stepwatch.schema.records import Phase

EARLIER_BATCHES = 3


class RecentBatches:
    def __init__(self, most_bytes: float) -> None:
        self._most_bytes = most_bytes
        self._batches: deque[Batch] = deque(maxlen=EARLIER_BATCHES)
        self.latest: dict[Phase, Batch] = {}

    def add(self, batch: Batch, phase: Phase) -> None:
        if batch.source and batch not in self._batches:
            self._batches.append(batch)
        if phase == "train" or batch.nbytes <= ALWAYS_COPIED_BYTES:
            self.latest[phase] = batch

    def before(self, batch: Batch) -> list[Batch]:
        earlier = [other for other in self._batches if other.serial < batch.serial]
        while sum(other.nbytes for other in earlier) > self._most_bytes:
            del earlier[0]
        return earlier
