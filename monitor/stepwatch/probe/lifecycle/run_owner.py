"""Who ends a run: the trainer whose callback began it, or else the script."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from stepwatch.home.identity import Checkpoint

Ending = Callable[[weakref.ref[object], Checkpoint], None]
"""Is told where a trainer's run ended, so that the trainer can continue it."""


class RunOwner:
    def __init__(self, close: Callable[[], None]) -> None:
        self._close = close
        self._trainer: tuple[weakref.ref[object], Ending] | None = None

    @property
    def is_a_trainer(self) -> bool:
        return self._trainer is not None

    def is_trainer(self, trainer: object) -> bool:
        return self._trainer is not None and self._trainer[0]() is trainer

    def pass_to(self, trainer: object, on_end: Ending) -> None:
        self._trainer = weakref.ref(trainer), on_end

    def end_run(self) -> None:
        """The script's own run goes on."""
        if self._trainer:
            self._close()

    def run_ended(self, checkpoint: Checkpoint) -> None:
        if self._trainer:
            trainer, on_end = self._trainer
            on_end(trainer, checkpoint)
