"""Accelerate. Its loaders and optimizers wrap torch's, which the probe sees by itself."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch.optim import Optimizer

from stepwatch.probe.frameworks.base import Host
from stepwatch.probe.frameworks.findings import as_scalars, write_text
from stepwatch.schema.records import Incident

MODULES = ("accelerate",)


class AccelerateAdapter:
    def __init__(self, host: Host, package: ModuleType) -> None:
        self._training, patches = host.training, host.patches
        patches.after(package.Accelerator, "init_trackers", self._trackers_made)
        patches.before(package.Accelerator, "log", self._logged)
        patches.after(package.Accelerator, "prepare_optimizer", self._optimizer_prepared)

    def _optimizer_prepared(self, wrapper: object, *args: object, **kwargs: object) -> None:
        """The wrapper holds back every call until a whole round of accumulation is over."""
        if isinstance(optimizer := getattr(wrapper, "optimizer", None), Optimizer):
            self._training.register(optimizer)

    def _trackers_made(self, _: None, accelerator: Any, *args: object, **kwargs: object) -> None:
        self._log_to(accelerator, None)

    def _logged(
        self, accelerator: Any, values: Mapping[str, Any], step: int | None = None, *args: object, **kwargs: object
    ) -> None:
        self._training.log(values)
        self._log_to(accelerator, step)

    def _log_to(self, accelerator: Any, step: int | None) -> None:
        if accelerator.trackers and accelerator.is_main_process:
            self._training.log_findings_with(functools.partial(_log_finding, accelerator.trackers, step))


def _log_finding(trackers: list[Any], step: int | None, incident: Incident) -> None:
    """At the script's latest step: some trackers drop whatever is logged for an earlier one."""
    for tracker in trackers:
        tracker.log(as_scalars(incident), step=step)
        write_text(getattr(tracker, "writer", None), incident, step or 0)


ADAPTER = AccelerateAdapter
