"""Optuna, which runs the trials of a study in one process."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from stepwatch.probe.frameworks.base import Host

MODULES = ("optuna.trial",)


class OptunaAdapter:
    def __init__(self, host: Host, module: ModuleType) -> None:
        self._training = host.training
        for name in ("suggest_float", "suggest_int", "suggest_categorical"):
            host.patches.after(module.Trial, name, self._suggested)

    def _suggested(self, value: object, trial: Any, /, *args: object, **kwargs: object) -> None:
        self._training.describe("trial", {**trial.params, "number": trial.number})


ADAPTER = OptunaAdapter
