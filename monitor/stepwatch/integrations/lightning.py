"""`Trainer(callbacks=[StepwatchCallback()])`, for `lightning.pytorch` and for `pytorch_lightning`."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stepwatch.integrations._attachment import Attachment
from stepwatch.probe.frameworks.lightning import CALLS_THE_ADAPTER, HOOKS, LightningAdapter
from stepwatch.probe.lifecycle import session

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


def _passing_on(name: str) -> Callable[..., None]:
    def hook(self: StepwatchCallback, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        for adapter in session.current.adapters if session.current else ():
            if isinstance(adapter, LightningAdapter):
                adapter.callback_called(trainer, name, *args)

    setattr(hook, CALLS_THE_ADAPTER, True)
    return hook


for _name in HOOKS:
    setattr(StepwatchCallback, _name, _passing_on(_name))
