"""Under gradient accumulation, each update's own loss and gradient norm. They are what a trainer logs."""

from __future__ import annotations

from stepwatch.schema.records import OPTIMIZERS_LOSS, Step


class Accumulation:
    """It is shown one thread's steps, in order."""

    def __init__(self) -> None:
        self._update: int | None = 0
        self._loss, self._batches, self.divisor = 0.0, 0, 1
        self._accumulates = False

    def note_divisor(self, divisor: int) -> None:
        """The trainer divides each loss by it, also where an epoch ends before that many batches have come."""
        self.divisor = divisor

    def add(self, record: Step, updated: bool, was_discarded: bool) -> None:
        if record.gradient_norm is None or record.loss is None:
            return
        # Until the optimizer is first used, steps have no count of updates.
        goes_on = self._update in (record.update, None) or (record.update is None and self._update == 1)
        self._update, self._loss = record.update, self._loss + record.loss if goes_on else record.loss
        self._batches = self._batches + 1 if goes_on else 1
        if was_discarded and not updated:
            # As between the points of a line search.
            self._update = 0
        if updated and record.update and (self._accumulates or goes_on):
            self._loss *= max(1, self.divisor / self._batches)
            self._accumulates = True
            if name := next((name for name in record.metrics if name.startswith(OPTIMIZERS_LOSS)), None):
                record.metrics[name] += self._loss - record.loss
            # The gradients have added up, so the last backward pass has left the update's own.
            record.update_loss, record.update_gradient_norm = self._loss, record.gradient_norm
