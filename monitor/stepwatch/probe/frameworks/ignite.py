"""Ignite. It gains no EXCEPTION_RAISED handler: an engine swallows the exception once it has one."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from stepwatch.probe.frameworks.base import Host
from stepwatch.probe.frameworks.findings import TAG, write_text
from stepwatch.probe.runtime.patches import Function
from stepwatch.schema.records import Incident

MODULES = ("ignite.engine",)


class IgniteAdapter:
    def __init__(self, host: Host, package: ModuleType) -> None:
        self._training, self._checkpoints, patches = host.training, host.checkpoints, host.patches
        self._events = package.Events
        self._outermost: weakref.ref[Any] | None = None
        self._evaluations = 0
        """How many other engines have run since the outermost one's last batch."""
        self._owners: dict[str, list[int]] = {}
        self._logged: weakref.WeakKeyDictionary[Any, dict[str, object]] = weakref.WeakKeyDictionary()
        patches.before(package.Engine, "_fire_event", self._before_handlers)
        patches.after(package.Engine, "_fire_event", self._after_handlers)
        patches.before(package.Engine, "_handle_exception", self._engine_raised)
        patches.once_imported(
            "ignite.handlers.lr_finder", lambda module: patches.around(module.FastaiLRFinder, "attach", self._search)
        )

    def _is_outermost(self, engine: Any) -> bool:
        return self._outermost is not None and self._outermost() is engine

    def _before_handlers(self, engine: Any, event_name: object, /, *args: object, **kwargs: object) -> None:
        if event_name is not self._events.EPOCH_STARTED:
            return
        if _is_nested():
            self._evaluations += 1
            return
        if not self._is_outermost(engine):
            self._outermost, state = weakref.ref(engine), engine.state
            self._training.describe(
                "trainer", {"max_epochs": state.max_epochs, "batches_per_epoch": state.epoch_length}
            )
            self._checkpoints.resumed(None, engine.state.iteration, engine.state.iteration)
        self._training.set_phase(None, engine.state.epoch)
        if loggers := _loggers_of(engine):
            self._training.log_findings_with(functools.partial(_log_finding, loggers, weakref.ref(engine)))

    def _after_handlers(self, _: None, engine: Any, event_name: object, /, *args: object, **kwargs: object) -> None:
        events, is_outermost = self._events, self._is_outermost(engine)
        if event_name is events.ITERATION_COMPLETED and is_outermost:
            self._evaluations = 0
            self._log_metrics(engine, 0)
        elif event_name is events.EPOCH_COMPLETED:
            self._log_metrics(engine, 0 if is_outermost else self._evaluations)
        elif event_name is events.COMPLETED and is_outermost:
            self._training.ended(engine)

    def _log_metrics(self, engine: Any, source: int) -> None:
        """Evaluations of several datasets use the same names. Those after the first are numbered."""
        metrics, logged = engine.state.metrics, self._logged.get(engine, {})
        # A metric stays in the state until it is computed again.
        fresh = {name: value for name, value in metrics.items() if source or logged.get(name) is not value}
        if not fresh:
            return
        self._logged[engine], named = dict(metrics), {}
        for name, value in fresh.items():
            owners = self._owners.setdefault(name, [])
            owners += [source] * (source not in owners)
            named[f"{name} {owners.index(source) + 1}" if owners[0] != source else name] = value
        self._training.log(named)

    def _engine_raised(self, engine: Any, error: BaseException) -> None:
        # With a handler of the script's, the engine may well go on.
        if self._events.EXCEPTION_RAISED not in engine._event_handlers:
            self._training.failed(engine, error, in_a_batch=engine.last_event_name is self._events.ITERATION_STARTED)
            if self._is_outermost(engine):
                self._training.set_phase(None, None)

    @contextlib.contextmanager
    def _search(self, attach: Function, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """The learning rate finder diverges on purpose, and then puts the weights back."""
        with self._training.paused(), attach(*args, **kwargs) as trainer:
            yield trainer


def _is_nested() -> bool:
    """Whether a handler of another engine is running this one. Asked of the stack, which no exception leaves stale."""
    run = sys.modules["ignite.engine"].Engine.run.__code__
    return sum(frame.f_code is run for frame, _ in traceback.walk_stack(None)) > 1


def _loggers_of(engine: Any) -> list[Any]:
    """The experiment loggers that are attached to an engine. A progress bar passes for one too."""
    handlers = (handler for handlers in engine._event_handlers.values() for handler in handlers)
    found = {id(arg): arg for _, args, _ in handlers for arg in args if hasattr(type(arg), "attach_output_handler")}
    return [logger for logger in found.values() if type(logger).__name__ != "ProgressBar"]


def _log_finding(loggers: list[Any], trainer: weakref.ref[Any], incident: Incident) -> None:
    package = sys.modules["ignite.engine"]
    step = engine.state.iteration if (engine := trainer()) else incident.step
    # A stand-in, so that the finding does not become one of the script's own outputs.
    bearer = package.Engine(lambda engine, batch: None)
    bearer.state.iteration, bearer.state.output = step, {incident.rule: 1.0}
    for logger in loggers:
        handler = logger._create_output_handler(tag=TAG, output_transform=lambda output: output)
        handler(bearer, logger, package.Events.ITERATION_COMPLETED)
        write_text(vars(logger).get("writer"), incident, step)


ADAPTER = IgniteAdapter
