"""One watched run in this process, from installing the hooks to its last delivery."""

from __future__ import annotations

import atexit
import multiprocessing
import os
import socket
import sys
import time
from pathlib import Path
from types import TracebackType
from typing import SupportsFloat

from torch import Tensor, nn

from stepwatch.errors import StepwatchError
from stepwatch.explanation import say
from stepwatch.home import Home, Launch, replayable_environment
from stepwatch.probe import sites
from stepwatch.probe.containment import contained
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.hooks import Hooks
from stepwatch.probe.probe import Probe
from stepwatch.probe.pulse import Pulse
from stepwatch.probe.reporter import Report, Reporter
from stepwatch.probe.sender import Sender
from stepwatch.probe.snapshot.writing import State
from stepwatch.probe.step import LiveStep
from stepwatch.records import Run, RunStatus, new_id, valid_text
from stepwatch.rules import alert
from stepwatch.services import unwatched_environment
from stepwatch.settings import Settings, changed, load_settings

MOST_METRICS = 256
# A launcher's own report that a worker failed. The worker has said why.
_LAUNCHERS_ERRORS = ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException")

current: Session | None = None
suspended = False
"""True in a process that must stay unwatched: a loader's worker, a forked child or a replay."""


class Session:
    def __init__(self, settings: Settings) -> None:
        self._home, self._supervised = Home.current(), "STEPWATCH_RUN" in os.environ
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        run = Run(
            id=os.environ.get("STEPWATCH_RUN") or new_id(),
            name=valid_text(settings.name or Path(script or "python").stem),
            host=socket.gethostname(),
            started=time.time(),
            script=valid_text(str(Path(script).absolute())) if script else None,
        )
        self._sender = Sender(self._home, run, _rank())
        self._sender.rules = settings.rules
        self._reporter = Reporter(self._home, settings, self._sender)
        self.probe = Probe(settings, self._reporter)
        self._pulse = Pulse(self._home, self._sender, self.probe)
        self._hooks = Hooks(self.probe, suspend)
        self._status: RunStatus = "finished"
        self._handled: int | None = None
        self._unshown: str | None = None
        self._previous_excepthook = sys.excepthook

    def start(self) -> None:
        global current
        current = self
        self._hooks.install()
        self._pulse.start()
        sys.excepthook = self._excepthook
        atexit.register(self._at_exit)
        # A spawned child that is still importing the script may turn out to be a loader's worker.
        if not self._supervised and not getattr(multiprocessing.current_process(), "_inheriting", False):
            try:
                self._save_launch(self._home.prepare())
                self._sender.start()
            except (StepwatchError, OSError) as error:
                self._sender.complain(str(error))

    def adjust(self, **given: object) -> None:
        """A second `watch()`, or one under `stepwatch run`, joins this session."""
        settings = self._reporter.settings = self.probe.policy.settings = changed(self._reporter.settings, **given)
        if settings.name:
            self._sender.run.name = valid_text(settings.name)
        if given.get("webhook") and (launch := self._home.launch(self._sender.run.id)):
            launch.webhook = settings.webhook
            with contained("saving the webhook"):
                self._home.save_launch(self._sender.run.id, launch)

    def add_model(self, model: nn.Module) -> None:
        self.probe.aside("looking at the model", self.probe.models.add, model)

    def log(self, metrics: dict[str, SupportsFloat]) -> None:
        self.probe.aside("logging a metric", self._log, metrics)

    def alert(self, text: str) -> None:
        self.probe.aside("raising an alert", self._alert, text, sites.here())

    def escaped(self, error: BaseException) -> None:
        """Report the exception that ends the run, and put the explanation on it as a note."""
        if self._handled == id(error):
            return
        self._handled = id(error)
        if isinstance(error, KeyboardInterrupt):
            self._status = "interrupted"
        elif isinstance(error, SystemExit):
            self._status = "failed" if error.code else "finished"
        else:
            self._status = "failed"
            if type(error).__name__ not in _LAUNCHERS_ERRORS:
                self.probe.aside("reporting an error", self._explain, error)

    def close(self) -> None:
        global current
        if current is not self:
            return
        self.probe.aside("ending the run", self.probe.finish, self._status == "interrupted")
        self.detach()
        if self.probe.steps.errors.ended_the_run:
            self._status = "failed"
        if self._unshown:
            say(self._unshown)
        with contained("ending the run"):
            self._reporter.flush()
            self._sender.close(None if self._supervised else self._status, self._reporter.answer_requests)

    def detach(self) -> None:
        global current
        current = None
        self._hooks.remove()
        self._pulse.stop()
        atexit.unregister(self._at_exit)
        if sys.excepthook == self._excepthook:
            sys.excepthook = self._previous_excepthook

    def _explain(self, error: BaseException) -> None:
        if incident := self.probe.escaped(error):
            self._unshown = self._reporter.explanation(incident)
            if sys.version_info >= (3, 11):
                error.add_note(self._unshown)

    def _alert(self, text: str, site: sites.Site | None) -> None:
        steps = self.probe.steps
        latest = steps.current if steps.current and steps.current.batch else steps.trained_last
        step = LiveStep(self.probe.recorder.tape, number=steps.boundaries.steps, epoch=steps.boundaries.epoch)
        step.inputs = latest.batch if latest else None
        self._reporter.fault(Report(Finding(alert.RULE, text, site=site), step, State.for_a_warning()))

    def _log(self, metrics: dict[str, SupportsFloat]) -> None:
        step = self.probe.steps.current
        logged = step.metrics if step and step.called else self.probe.steps.metrics
        for name, value in metrics.items():
            try:
                reading = self.probe.readings.scalar(value) if isinstance(value, Tensor) else float(value)
            except (TypeError, ValueError):
                reading = None
            if reading is None:
                self._sender.complain(f"the metric {name!r} is not a single number, and is left out")
            elif len(logged) < MOST_METRICS:
                logged[valid_text(name)] = reading

    def _excepthook(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if current is self:
            self.escaped(error)
            sites.hide_our_frames(error)
            if self._previous_excepthook is sys.__excepthook__ and sys.version_info >= (3, 11):
                self._unshown = None
        self._previous_excepthook(kind, error, trace)

    def _at_exit(self) -> None:
        # Someone else's excepthook may have replaced ours. At a prompt, an old error did not end anything.
        error = getattr(sys, "last_value", None)
        if isinstance(error, BaseException) and not hasattr(sys, "ps1") and "pytest" not in sys.modules:
            self.escaped(error)
        self.close()

    def _save_launch(self, home: Home) -> None:
        from_a_file = self._sender.run.script is not None
        launch = Launch(
            command=[sys.executable, *sys.orig_argv[1:]] if from_a_file else None,
            directory=str(Path.cwd()),
            environment=replayable_environment(unwatched_environment()),
            webhook=self._reporter.settings.webhook,
        )
        home.save_launch(self._sender.run.id, launch)


def begin(**given: object) -> tuple[Session | None, bool]:
    """The session to use, if any, and whether this call started it. A bad argument raises; nothing else does."""
    changed(Settings(), **given)
    if current or suspended:
        if current:
            current.adjust(**given)
        return current, False
    try:
        session = Session(load_settings(**given))
    except StepwatchError as error:
        # Not the defaults instead: they might save data that the broken file declares private.
        say(f"stepwatch: this run is not watched: {error}")
        return None, False
    with contained("starting to watch"):
        session.start()
        return session, True
    session.detach()
    return None, False


def suspend() -> None:
    global suspended
    suspended = True
    if current:
        current.detach()


def _rank() -> int:
    text = os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or os.environ.get("LOCAL_RANK") or ""
    return int(text) if text.isdecimal() else 0


if hasattr(os, "register_at_fork"):
    # The child has our hooks and queues, but not the thread that empties them.
    os.register_at_fork(after_in_child=lambda: suspend() if current else None)
