"""What every framework adapter does with the probe."""

from __future__ import annotations

from typing import Any

from torch import nn

import stepwatch
from stepwatch.probe import session
from stepwatch.records import Phase
from stepwatch.settings import Settings, changed


class Attachment:
    """Starts watching when the framework starts, or joins the run that is being watched already."""

    def __init__(self, **options: Any) -> None:
        changed(Settings(), **options)
        self._options = options
        self._run: stepwatch.Run | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Trainers are pickled with their callbacks, to be sent to other processes.
        return {"_options": self._options, "_run": None}

    def begin(self, model: nn.Module | None = None) -> None:
        run = stepwatch.watch(model, **self._options)
        self._run = self._run or run

    def at(self, phase: Phase | None, epoch: int | None) -> None:
        if session.current:
            session.current.probe.aside("following the framework", session.current.probe.steps.told, phase, epoch)

    def failed(self, error: BaseException) -> None:
        """The caller may catch it and try again, as a batch-size finder does, so the run stays open."""
        if session.current and isinstance(error, Exception):
            session.current.probe.aside("noting an error", session.current.probe.failed, error)
        self.at(None, None)

    def end(self) -> None:
        self.at(None, None)
        if self._run:
            self._run.__exit__(None, None, None)
            self._run = None
