"""IPython and Jupyter, where an error ends a cell and not the process."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from stepwatch.probe.runtime import sites

if TYPE_CHECKING:
    from stepwatch.probe.lifecycle.session import Session
    from stepwatch.probe.runtime.patches import Patches


class NotebookAdapter:
    def __init__(self, session: Session, patches: Patches, module: ModuleType) -> None:
        self._session, self._steps_before, self._shown_before = session, 0, id(_last_shown())
        patches.after(module.EventManager, "trigger", self._after_event)
        patches.before(module.InteractiveShell, "showtraceback", _hide_our_frames)

    def _after_event(self, _: None, events: object, event: str, /, *args: Any, **kwargs: object) -> None:
        if event == "post_run_cell":
            # `%run` shows its script's error itself, and the cell succeeds.
            shown = _last_shown() if id(_last_shown()) != self._shown_before else None
            self._judge((args[0] and args[0].error_in_exec) or shown)
            self._steps_before, self._shown_before = self._session.steps, id(_last_shown())

    def _judge(self, error: BaseException | None) -> None:
        session, probe = self._session, self._session.probe
        has_trained = session.steps > self._steps_before
        # A typing mistake in a cell that draws a plot is nothing to report.
        if error and (has_trained or probe.steps.errors.known(error)):
            session.escaped(error, as_note=False)
            if session.trainer:
                session.close()
            else:
                session.next_run()
        else:
            # The last step would otherwise wait for a fetch that may never come.
            probe.aside("ending a cell", probe.steps.told, None, None)
            probe.aside("ending a cell", probe.steps.settle)
            session.is_spent |= has_trained


def _hide_our_frames(*args: object, **kwargs: object) -> None:
    if error := sys.exc_info()[1]:
        sites.hide_our_frames(error)


def _last_shown() -> BaseException | None:
    return getattr(sys, "last_value", None)
