"""Hydra, which runs the jobs of a sweep in one process, and prints their errors itself."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepwatch.probe.lifecycle.session import Session
    from stepwatch.probe.runtime.patches import Patches


class HydraAdapter:
    def __init__(self, session: Session, patches: Patches, module: ModuleType) -> None:
        self._session = session
        self._began_in_a_job = True
        self._has_run_a_job = False
        patches.before(module.Callbacks, "on_job_start", self._job_starts)
        patches.before(module.Callbacks, "on_job_end", self._job_ended)

    def _job_starts(self, *args: object, **kwargs: object) -> None:
        if not self._has_run_a_job:
            self._began_in_a_job = False
        elif self._began_in_a_job:
            self._session.next_run()
        else:
            self._session.next_job()

    def _job_ended(self, callbacks: object, config: object, job_return: Any, **kwargs: object) -> None:
        self._has_run_a_job = True
        # Reading `return_value` would raise it.
        if job_return.status.name == "FAILED" and isinstance(error := job_return._return_value, BaseException):
            self._session.escaped(error, as_note=False)
        if self._session.trainer:
            self._session.close()
