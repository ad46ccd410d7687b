"""What every framework's callback does. It only begins the run: `probe/frameworks/` follows the trainer."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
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
    ) -> None:
        self._options: dict[str, object] = {
            "name": name,
            "on_fault": on_fault,
            "capture": capture,
            "webhook": webhook,
            "valid": valid and dict(valid),
        }
        changed(Settings(), **self._options)
        self._last: tuple[weakref.ref[object], Checkpoint] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Trainers are pickled with their callbacks, to be sent to other processes.
        return vars(self) | {"_last": None}

    def _begin(self, trainer: object) -> None:
        """Join the run that is being watched, or begin one. A trainer that goes on to test continues its run."""
        if disabled():
            return
        if (before := session.current) and before.trainer and before.is_spent:
            before.close()
        continuing = self._last[1] if self._last and self._last[0]() is trainer else None
        watching, owned = session.begin(continuing, **self._options)
        if watching and (owned or (watching.trainer and watching.probe.steps.errors.has_failure)):
            watching.trainer, watching.on_close = weakref.ref(trainer), self._remember

    def _remember(self, ended: session.Session) -> None:
        self._last = (ended.trainer, ended.checkpoint()) if ended.trainer else None
