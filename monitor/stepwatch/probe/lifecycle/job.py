"""The probes at work, with what carries their findings away. Each job of a run starts afresh with one."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import SupportsFloat

from msgspec.structs import replace

from stepwatch.home import identity
from stepwatch.home.paths import Home
from stepwatch.probe.capture.exclusions import Exclusions
from stepwatch.probe.capture.models import Models
from stepwatch.probe.config.recorder import Recorder
from stepwatch.probe.config.seen import Seen
from stepwatch.probe.core.probe import Probe
from stepwatch.probe.core.shared import Shared
from stepwatch.probe.heartbeat.writer import Heartbeat
from stepwatch.probe.hooks.install import Hooks
from stepwatch.probe.hooks.threads import Threads
from stepwatch.probe.output.reporter import Reporter
from stepwatch.probe.output.sender import Sender
from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.schema.records import Incident, Run, RunStatus
from stepwatch.settings import Settings
from stepwatch.text.explanation import say


class Job:
    def __init__(
        self,
        home: Home,
        settings: Settings,
        run: Run,
        rank: int,
        in_loader_worker: Callable[[], None],
        on_incident: Callable[[Incident], None],
        exclusions: Exclusions,
        recorder: Recorder,
        steps: int = 0,
        number: int = 0,
    ) -> None:
        self._home, self._recorder = home, recorder
        self.sender = Sender(
            home,
            run,
            rank,
            settings.rules,
            lambda: self._reporter.buffer.catch_up(),
            lambda: self._heartbeat.vitals(),
            self._ask_to_stop,
        )
        self._reporter: Reporter = Reporter(home, settings, self.sender, on_incident, self._describe_early)
        self.threads = Threads(
            Shared(settings, self._reporter, exclusions=exclusions, describe=self._describe), steps, number
        )
        self._heartbeat: Heartbeat = Heartbeat(home, self.sender, self.threads.shared.progress)
        self._hooks = Hooks(self.threads, in_loader_worker, self._reporter.checkpoint_saved)
        self._unshown: str | None = None
        """The explanation of an error, until something has printed it."""

    def start(self) -> None:
        self._hooks.install()
        self._heartbeat.start()

    def adjust(self, settings: Settings) -> None:
        self._reporter.adjust(settings)
        self.threads.adjust(settings)

    def move(self, run: Run, rank: int) -> None:
        self._heartbeat.stop()
        self.sender.move(run, rank)
        self._heartbeat.start()

    def finish(self, status: RunStatus) -> RunStatus:
        """Judge what is left and stop recording. Returns the status, which may have got worse."""
        if status == "finished":
            self._heartbeat.forget_outlived_sigterm()
        threads, interrupted = self.threads, status == "interrupted" or self._heartbeat.was_terminated
        for probe in threads.probes:
            finish = functools.partial(probe.finish, interrupted=interrupted, may_touch_models=threads.is_idle(probe))
            threads.work_with(probe, "ending the run", finish)
        if self._heartbeat.was_terminated:
            status = "preempted"
        elif any(probe.exceptions.ended_the_run or probe.policy.has_unraised_refusal for probe in threads.probes):
            status = "failed"
        self.stop(status)
        self.show_explanation()
        return status

    def stop(self, status: RunStatus = "finished") -> None:
        self._hooks.remove()
        self._heartbeat.stop(status)

    def deliver(self, status: RunStatus | None) -> None:
        """With no status, the run goes on or someone else tells its end."""
        with contained("ending the run"):
            self._reporter.flush()
            if self.sender.is_started:
                with contained("recording the settings"):
                    self._recorder.finish(self.sender, self._reporter.settings, self._reporter.source_files())
            if status:
                # This process's children may have taken the run elsewhere.
                *left, last = identity.endings(self._home, replace(self.sender.run, status=status))
                self.sender.move(last, self.sender.rank)
                status = last.status
                for run in left:
                    self.sender.tell(run)
            self.sender.close(status, self._reporter.answer_requests)

    def explain(self, error: BaseException, as_note: bool) -> None:
        with contained("reporting an error"):
            self._heartbeat.forget_outlived_sigterm()
            # What is raised once a scheduler has begun to end the job is no fault of the script's.
            if not self._heartbeat.was_terminated:
                probe = self.threads.that_met(error) or self.threads.main()
                self.threads.work_with(probe, "reporting an error", lambda: self._explain(probe, error, as_note))

    def ended_a_thread(self, error: BaseException) -> None:
        with contained("reporting an error"):
            if probe := self.threads.that_met(error):
                probe.exceptions.ended_a_thread(error)

    def checkpoint_saved(self, path: object) -> None:
        self._reporter.checkpoint_saved(path, self.threads.steps)

    def show_explanation(self) -> None:
        if self._unshown:
            say(self._unshown)
        self.forget_explanation()

    def forget_explanation(self) -> None:
        self._unshown = None

    def alert(self, text: str, site: sites.Site | None) -> None:
        probe = self.threads.main()
        self.threads.aside("raising an alert", lambda: probe.alert(text, site, with_batch=self.threads.is_idle(probe)))

    def log(self, metrics: Mapping[str, SupportsFloat], complain: bool) -> None:
        self.threads.aside("logging a metric", self._log, metrics, complain)

    def _describe(self, step: LiveStep, models: Models) -> None:
        with contained("recording the settings"):
            seen = Seen.of(step, models, self.threads.shared.loaders)
            self._recorder.describe(seen, self.sender, self._reporter.settings, self._reporter.source_files())

    def _describe_early(self, step: LiveStep) -> None:
        """An incident may come before a trial's first step has ended."""
        if (probe := self.threads.here.probe) and probe.models.newcomer_at is not None:
            self._describe(step, probe.models)

    def _ask_to_stop(self) -> None:
        for probe in self.threads.probes:
            probe.ask_to_stop()

    def _log(self, metrics: Mapping[str, SupportsFloat], complain: bool) -> None:
        probe = self.threads.main()
        for name in probe.log(metrics, is_idle=self.threads.is_idle(probe)):
            if complain:
                self.sender.complain(f"the metric {name!r} is not a single number, and is left out")

    def _explain(self, probe: Probe, error: BaseException, as_note: bool) -> None:
        if incident := probe.escaped(error):
            self._unshown = self._reporter.explanation(incident)
            if as_note and sys.version_info >= (3, 11):
                error.add_note(self._unshown)
