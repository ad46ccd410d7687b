"""`Trainer(callbacks=[StepwatchCallback()])`, for `lightning.pytorch` and for `pytorch_lightning`."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from stepwatch.integrations._attachment import Attachment

__all__ = ["StepwatchCallback"]

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _callback_classes() -> tuple[type, ...]:
    """The two packages share no class. The script has usually imported the one that it uses."""
    imported = [name for name in _PACKAGES if name in sys.modules]
    names = imported or [name for name in _PACKAGES if importlib.util.find_spec(name.partition(".")[0])]
    return tuple(importlib.import_module(name).Callback for name in names or _PACKAGES)


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = type("Callback", _callback_classes(), {})


class StepwatchCallback(Attachment, Callback):
    """Watches `fit`, `validate`, `test` and `predict`. The arguments are those of `stepwatch.watch`."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._begin(trainer)
