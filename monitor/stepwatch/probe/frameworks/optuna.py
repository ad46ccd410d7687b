"""Optuna, which runs the trials of a study in one process."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from stepwatch.probe.frameworks.base import Host

MODULES = ("optuna",)


class OptunaAdapter:
    def __init__(self, host: Host, package: ModuleType) -> None:
        self._training = host.training
        for name in ("suggest_float", "suggest_int", "suggest_categorical"):
            host.patches.after(package.Trial, name, self._suggested)
        # What trains afterwards, such as a model with the best parameters, is no trial of the study.
        for name in ("optimize", "tell"):
            host.patches.after(package.Study, name, lambda *args, **kwargs: self._training.describe("trial", {}))

    def _suggested(self, value: object, trial: Any, /, *args: object, **kwargs: object) -> None:
        self._training.describe("trial", {**trial.params, "number": trial.number})


ADAPTER = OptunaAdapter
