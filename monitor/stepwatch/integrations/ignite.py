"""`StepwatchHandler().attach(trainer)`, for Ignite."""

from __future__ import annotations

from ignite.engine import Engine, Events

from stepwatch.integrations._attachment import Attachment

__all__ = ["StepwatchHandler"]


class StepwatchHandler(Attachment):
    """Watches an engine, and the evaluators that it runs. The arguments are those of `stepwatch.watch`."""

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._begin)
