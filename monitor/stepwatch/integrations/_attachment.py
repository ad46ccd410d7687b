"""What every framework's callback does. It begins the run, and an adapter in `probe/frameworks/` follows it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

# Under `stepwatch run`, importing torch starts the probe, which must not be half imported then.
import torch  # noqa: F401

from stepwatch.home.identity import Checkpoint
from stepwatch.probe.lifecycle import session
from stepwatch.settings import Capture, OnFault, Settings, changed, disabled


class Attachment:
    def __init__(
        self,
        *,
        name: str | None = None,
        on_fault: OnFault | None = None,
        capture: Capture | None = None,
        webhook: str | None = None,
        valid: Mapping[str, tuple[float, float]] | None = None,
        exclude: Iterable[int] | str | os.PathLike[str] | None = None,
    ) -> None:
        self._options: dict[str, object] = {
            "name": name,
            "on_fault": on_fault,
            "capture": capture,
            "webhook": webhook,
            "valid": valid and dict(valid),
        }
        self._options["exclude"] = changed(Settings(), **self._options, exclude=exclude).exclude or None
        self._last: tuple[weakref.ref[object], Checkpoint] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Trainers are pickled with their callbacks, to be sent to other processes.
        return vars(self) | {"_last": None}

    def _begin(self, trainer: object, *, tells_of_errors: bool = True) -> None:
        """Join the run that is being watched, or begin one. A trainer that goes on to test continues its run."""
        if disabled():
            return
        if session.current:
            session.current.close_if_left_over(tells_of_errors=tells_of_errors)
        continuing = self._last[1] if self._last and self._last[0]() is trainer else None
        watching, is_new = session.begin(continuing, **self._options)
        if watching:
            watching.end_with(trainer, self._remember, began_it=is_new)

    def _remember(self, trainer: weakref.ref[object], checkpoint: Checkpoint) -> None:
        self._last = trainer, checkpoint
