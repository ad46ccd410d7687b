"""A probe at work, with what carries its findings away. A session has one for each job, so that each starts afresh."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import SupportsFloat

from msgspec.structs import replace
from torch import Tensor

from stepwatch.home import identity
from stepwatch.home.paths import Home
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.heartbeat.writer import Heartbeat
from stepwatch.probe.hooks.install import Hooks
from stepwatch.probe.output.reporter import Report, Reporter
from stepwatch.probe.output.sender import Sender
from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.snapshot.writing import State
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.probe.step.probe import Probe
from stepwatch.rules.loop import alert
from stepwatch.schema.records import Run, RunStatus, valid_text
from stepwatch.settings import Settings
from stepwatch.text.explanation import say

MOST_METRICS = 256


class Job:
    def __init__(
        self, home: Home, settings: Settings, run: Run, rank: int, in_loader_worker: Callable[[], None]
    ) -> None:
        self._home = home
        self.sender = Sender(
            home, run, rank, settings.rules, lambda: self.reporter.ledger.catch_up(), lambda: self._pulse.vitals()
        )
        self.reporter = Reporter(home, settings, self.sender)
        self.probe = Probe(settings, self.reporter)
        self._pulse = Heartbeat(home, self.sender, self.probe)
        self._hooks = Hooks(self.probe, in_loader_worker)
        self.unshown: str | None = None
        """The explanation of an error, until something has printed it."""

    def start(self) -> None:
        self._hooks.install()
        self._pulse.start()

    def adjust(self, settings: Settings) -> None:
        self.reporter.settings = settings
        self.probe.adjust(settings)

    def move(self, run: Run, rank: int) -> None:
        self._pulse.stop()
        self.sender.move(run, rank)
        self._pulse.start()

    def finish(self, status: RunStatus) -> RunStatus:
        """Judge what is left and stop recording. Returns the status, which may have got worse."""
        if status == "finished":
            self._pulse.forget_outlived_sigterm()
        self.probe.aside("ending the run", self.probe.finish, status == "interrupted" or self._pulse.was_terminated)
        if self._pulse.was_terminated:
            status = "preempted"
        elif self.probe.steps.errors.ended_the_run or self.probe.policy.has_unraised_refusal:
            status = "failed"
        self.stop(status)
        self.show_explanation()
        return status

    def stop(self, status: RunStatus = "finished") -> None:
        self._hooks.remove()
        self._pulse.stop(status)

    def deliver(self, status: RunStatus | None) -> None:
        """With no status, the run goes on or someone else tells its end."""
        with contained("ending the run"):
            self.reporter.flush()
            if status:
                # This process's children may have taken the run elsewhere.
                *left, last = identity.endings(self._home, replace(self.sender.run, status=status))
                self.sender.move(last, self.sender.rank)
                status = last.status
                for run in left:
                    self.tell(run)
            self.sender.close(status, self.reporter.answer_requests)

    def tell(self, run: Run) -> None:
        """About another run than the one being recorded."""
        self.sender.tell(run)

    def explain(self, error: BaseException, as_note: bool) -> None:
        self._pulse.forget_outlived_sigterm()
        # What is raised once a scheduler has begun to end the job is no fault of the script's.
        if not self._pulse.was_terminated and (incident := self.probe.escaped(error)):
            self.unshown = self.reporter.explanation(incident)
            if as_note and sys.version_info >= (3, 11):
                error.add_note(self.unshown)

    def show_explanation(self) -> None:
        if self.unshown:
            say(self.unshown)
            self.unshown = None

    def alert(self, text: str, site: sites.Site | None) -> None:
        steps = self.probe.steps
        latest = steps.current if steps.current and steps.current.batch else steps.trained_last
        step = LiveStep(self.probe.recorder.tape, number=steps.boundaries.steps, epoch=steps.boundaries.epoch)
        step.inputs = latest.batch if latest and not self.probe.thread.is_busy_elsewhere else None
        self.reporter.fault(Report(Finding(alert.RULE, text, site=site), step, State.for_a_warning()))

    def log(self, metrics: Mapping[str, SupportsFloat], complain: bool) -> None:
        step = self.probe.steps.current
        logged = step.metrics if step and step.called else self.probe.steps.metrics
        for name, value in metrics.items():
            try:
                reading = self.probe.readings.scalar(value) if isinstance(value, Tensor) else float(value)
            except (TypeError, ValueError, OverflowError):
                reading = None
            if reading is None:
                if complain:
                    self.sender.complain(f"the metric {name!r} is not a single number, and is left out")
            elif len(logged) < MOST_METRICS:
                logged[valid_text(str(name))] = reading
