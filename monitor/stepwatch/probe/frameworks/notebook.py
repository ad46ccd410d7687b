"""IPython and Jupyter, where an error ends a cell and not the process."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from stepwatch.probe.frameworks.base import Host
from stepwatch.probe.runtime import sites

MODULES = ("IPython.core.interactiveshell",)


class NotebookAdapter:
    def __init__(self, host: Host, module: ModuleType) -> None:
        self._tasks, self._shown_before = host.tasks, id(_last_shown())
        host.patches.after(module.EventManager, "trigger", self._after_event)
        host.patches.before(module.InteractiveShell, "showtraceback", _hide_our_frames)

    def _after_event(self, _: None, events: object, event: str, /, *args: Any, **kwargs: object) -> None:
        if event == "post_run_cell":
            # `%run` shows its script's error itself, and the cell succeeds.
            shown = _last_shown() if id(_last_shown()) != self._shown_before else None
            self._tasks.cell_ended((args[0] and args[0].error_in_exec) or shown)
            self._shown_before = id(_last_shown())


def _hide_our_frames(*args: object, **kwargs: object) -> None:
    if error := sys.exc_info()[1]:
        sites.hide_our_frames(error)


def _last_shown() -> BaseException | None:
    return getattr(sys, "last_value", None)


ADAPTER = NotebookAdapter
