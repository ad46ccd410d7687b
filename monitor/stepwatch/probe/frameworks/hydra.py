"""Hydra, which runs the jobs of a sweep in one process, and prints their errors itself."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from stepwatch.probe.frameworks.base import Host

MODULES = ("hydra._internal.callbacks",)


class HydraAdapter:
    def __init__(self, host: Host, module: ModuleType) -> None:
        self._training, self._tasks, patches = host.training, host.tasks, host.patches
        self._began_in_a_job = True
        self._has_run_a_job = False
        patches.before(module.Callbacks, "on_job_start", self._job_starts)
        patches.before(module.Callbacks, "on_job_end", self._job_ended)

    def _job_starts(self, callbacks: object, config: object, *args: object, **kwargs: object) -> None:
        if not self._has_run_a_job:
            self._began_in_a_job = False
        else:
            self._tasks.next_task(is_new_run=self._began_in_a_job)
        # Not resolved, since that would call the script's resolvers. Hydra's own section differs in every run.
        settings = sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)
        self._training.describe("hydra", {name: value for name, value in settings.items() if name != "hydra"})

    def _job_ended(self, callbacks: object, config: object, job_return: Any, **kwargs: object) -> None:
        self._has_run_a_job = True
        # Reading `return_value` would raise it.
        error = job_return._return_value if job_return.status.name == "FAILED" else None
        self._tasks.task_ended(error if isinstance(error, BaseException) else None)


ADAPTER = HydraAdapter
