"""IPython and Jupyter, where an error ends a cell and not the process."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, Any

from stepwatch.probe.containment import contained

if TYPE_CHECKING:
    from stepwatch.probe.patches import Patches
    from stepwatch.probe.session import Session


class NotebookFollower:
    def __init__(self, session: Session, patches: Patches, package: ModuleType) -> None:
        self._session, self._steps_before = session, 0
        if shell := package.get_ipython():
            shell.events.register("post_run_cell", self._cell_ended)
            patches.on_removal(lambda: shell.events.unregister("post_run_cell", self._cell_ended))

    def _cell_ended(self, result: Any) -> None:
        with contained("ending a cell"):
            self._judge(result and result.error_in_exec)
            self._steps_before = self._session.steps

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
