"""`StepwatchHandler().attach(trainer)`, for Ignite."""

from __future__ import annotations

from typing import Literal

from ignite.engine import Engine, Events

from stepwatch.integrations._attachment import Attachment

__all__ = ["StepwatchHandler"]


class StepwatchHandler:
    """Watches each `run` of an engine, with its evaluators. The arguments are those of `stepwatch.watch`."""

    def __init__(
        self,
        *,
        name: str | None = None,
        on_fault: Literal["report", "stop", "skip"] | None = None,
        capture: Literal["full", "indices", "none"] | None = None,
        webhook: str | None = None,
    ) -> None:
        self._attachment = Attachment(name=name, on_fault=on_fault, capture=capture, webhook=webhook)
        self._outermost: Engine | None = None

    def attach(self, engine: Engine) -> None:
        # No EXCEPTION_RAISED handler: Ignite swallows the exception once there is one. The probe sees errors by itself.
        engine.add_event_handler(Events.STARTED, self._started)
        engine.add_event_handler(Events.EPOCH_STARTED, self._epoch_started)
        engine.add_event_handler(Events.COMPLETED, self._completed)

    def _started(self, engine: Engine) -> None:
        self._outermost = self._outermost or engine
        self._attachment.begin()

    def _epoch_started(self, engine: Engine) -> None:
        if engine is self._outermost:
            self._attachment.at(None, engine.state.epoch)

    def _completed(self, engine: Engine) -> None:
        if engine is self._outermost:
            self._outermost = None
            self._attachment.end()
