"""The watching of this process, from installing the hooks to the last delivery."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import SupportsFloat

import torch.distributed as dist
from msgspec.structs import replace
from torch import nn

from stepwatch.errors import StepwatchError
from stepwatch.home import identity
from stepwatch.home.paths import Home, daemon_url
from stepwatch.probe import frameworks
from stepwatch.probe.lifecycle import children
from stepwatch.probe.lifecycle.job import Job
from stepwatch.probe.lifecycle.run_and_rank import RunAndRank
from stepwatch.probe.runtime import sites, torch_compat
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.runtime.patches import Patches
from stepwatch.probe.step.probe import Probe
from stepwatch.probe.step.training_thread import Claim
from stepwatch.schema.records import Incident, Run, RunStatus, valid_text
from stepwatch.settings import WEBHOOK_IGNORED, Settings, changed, load_settings
from stepwatch.text.explanation import say
from stepwatch.transport import services

# A launcher's own report that a worker failed, or of a signal. The worker has said why.
_LAUNCHERS_ERRORS = ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException", "SignalException")
_EXPLAINED = "_stepwatch_explained"

current: Session | None = None
suspended = False
"""True in a process that must stay unwatched: a loader's worker or a replay."""
_beginning = threading.RLock()


class Session:
    def __init__(self, settings: Settings) -> None:
        self.home, self.settings = Home.current(), settings
        self.trainer: weakref.ref[object] | None = None
        """The trainer whose callback began the session, and with which it ends."""
        self.on_close: Callable[[Session], None] = lambda session: None
        self.is_spent = False
        """Its training is over, as after a notebook's cell, so the next `watch()` is for another run."""
        self.began_at_import = False
        """`stepwatch run` began it, and the script has not called `watch()`."""
        self.tell_framework: Callable[[Incident], None] | None = None
        self._place = RunAndRank(self.home, settings)
        self._job = self._new_job()
        self._patches = Patches()
        self._status: RunStatus = "finished"
        self._previous_excepthook = sys.excepthook

    @property
    def probe(self) -> Probe:
        return self._job.probe

    @property
    def steps(self) -> int:
        return self.probe.steps.boundaries.steps

    def start(self, continuing: identity.Checkpoint | None = None) -> None:
        global current
        current = self
        self._job.start()
        if self.settings.webhook and daemon_url() and not (self._place.is_guest or self._place.rank):
            say(WEBHOOK_IGNORED)
        sys.excepthook = self._excepthook
        atexit.register(self._at_exit)
        children.pass_on(self._patches, self._announce_for_children)
        children.follow_the_exit(self._patches, lambda error: self.escaped(error, as_note=False), _close_current)
        if dist.is_available():
            self._patches.after(
                dist.distributed_c10d, torch_compat.SETS_THE_DEFAULT_GROUP, lambda *_: self._join_group()
            )
        # A trainer on another thread than the watched one must not end its steps or its job.
        following = Patches(lambda: self.probe.claim_thread(Claim.BEGINS))
        self._patches.on_removal(following.remove)
        frameworks.follow(self, following)
        self._join_group()
        if continuing:
            self.resume(continuing, continuing.steps)
        self._announce(at_once=not self._place.is_provisional)

    def adjust(self, **given: object) -> None:
        """A second `watch()`, or one under `stepwatch run`, joins this session."""
        if self.began_at_import:
            self._load_settings_again()
        self.settings = changed(self.settings, **given)
        if self.is_spent:
            self.next_run()
        self._job.adjust(self.settings)
        if given.get("name") and self.settings.name:
            self._place.run.name = self.settings.name
            self._job.sender.rename(self.settings.name)
        if given.get("webhook") and daemon_url():
            say(WEBHOOK_IGNORED)
        if given.get("webhook"):
            self._save_webhook(is_explicit=True)

    def belongs_to(self, trainer: object) -> bool:
        return self.trainer is not None and self.trainer() is trainer

    def add_model(self, model: nn.Module) -> None:
        if not self.probe.thread.is_busy_elsewhere:
            self.probe.aside("looking at the model", self.probe.models.add, model)

    def log(self, metrics: Mapping[str, SupportsFloat], *, complain: bool = True) -> None:
        self.probe.aside("logging a metric", self._job.log, metrics, complain)

    def alert(self, text: str) -> None:
        self.probe.aside("raising an alert", self._job.alert, text, sites.here())

    def parent_run(self) -> children.ParentRun:
        return children.ParentRun(self.settings, self._place.run, self._place.rank)

    def checkpoint(self) -> identity.Checkpoint:
        run = self._place.run
        return identity.Checkpoint(run.id, run.attempt, run.name, self.steps)

    def resume(self, checkpoint: identity.Checkpoint | None, steps: int) -> None:
        """Go on from a checkpoint: with its run, if that is known, and in any case with the count of steps."""
        if self.steps:
            return
        self.probe.steps.boundaries.steps = steps
        if checkpoint and (run := self._place.continuing(checkpoint)):
            self._move(run, self._place.rank)

    def escaped(self, error: BaseException, *, as_note: bool = True) -> None:
        """Report the exception that ends the run or the job. The explanation goes on it as a note, or is printed."""
        if current is not self:
            return
        if isinstance(error, KeyboardInterrupt):
            self._status = "interrupted"
        elif isinstance(error, SystemExit):
            # Lightning answers Ctrl-C by exiting with status 1.
            if error.code and self._status != "interrupted":
                self._status = "failed"
        else:
            self._status = "failed"
            # Marked and not kept, which would keep its step's memory. Hydra raises it again after the other jobs.
            if type(error).__name__ not in _LAUNCHERS_ERRORS and _EXPLAINED not in vars(error):
                vars(error)[_EXPLAINED] = True
                self.probe.aside("reporting an error", self._job.explain, error, as_note)
                if not as_note:
                    self._job.show_explanation()
                    sites.hide_our_frames(error)

    def next_job(self) -> None:
        """The run goes on with a new model and new data, of which nothing learnt so far holds."""
        with self.paused():
            pass

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Nothing is watched meanwhile, and what follows is a new job."""
        with contained("ending a job"):
            self._status = self._job.finish(self._status)
            self._job.deliver(None)
        steps, job = self.steps, self.probe.models.job + (self.probe.steps.trained_last is not None)
        self._job = self._new_job()
        try:
            yield
        finally:
            with contained("beginning a job"):
                self._job = self._new_job()
                self.probe.steps.boundaries.steps, self.probe.models.job = steps, job
                if current is self:
                    self._job.start()
                    self._announce(at_once=True)

    def next_run(self) -> None:
        """End the run and watch on. The next one appears with its first step."""
        self.is_spent, self.tell_framework = False, None
        if self._place.is_guest:
            self.next_job()
            self._status = "finished"
            return
        with contained("beginning the next run"):
            self._job.deliver(self._place.ending_to_tell(self._job.finish(self._status)))
            self._place, self._status = RunAndRank(self.home, self.settings), "finished"
            self._job = self._new_job()
            self._job.start()
            self._join_group()
            self._announce(at_once=False)

    def close(self) -> None:
        if current is not self:
            return
        status = self._job.finish(self._status)
        self._let_go()
        with contained("ending the run"):
            self.on_close(self)
            self._job.deliver(self._place.ending_to_tell(status))

    def unraised_error(self) -> Exception | None:
        """For a value that a guard has repaired at the very end, and that the script could go on to read."""
        policy = self.probe.policy
        return policy.take_interruption() if policy.has_unraised_refusal else None

    def detach(self) -> None:
        self._job.stop()
        self._let_go()

    def _load_settings_again(self) -> None:
        """Since it imported torch, the script may have changed folder or set a variable."""
        self.began_at_import, before = False, self.settings
        try:
            self.settings = load_settings()
        except StepwatchError as error:
            say(f"stepwatch: no batch or sample will be recorded: {error}")
            self.settings = replace(before, capture="none")
        if (settings := self.settings) != before:
            for label in ("name", "project", "owner"):
                if (text := getattr(settings, label)) != getattr(before, label) and text:
                    setattr(self._place.run, label, valid_text(text))
            self.next_job()

    def _save_webhook(self, is_explicit: bool) -> None:
        launch = self.home.launch(self._place.run.id) if self.settings.webhook else None
        if launch and (is_explicit or not (launch.webhook_is_explicit or launch.webhook == self.settings.webhook)):
            launch.webhook, launch.webhook_is_explicit = self.settings.webhook, is_explicit
            with contained("saving the webhook"):
                self.home.save_launch(self._place.run.id, launch)

    def _announce_for_children(self) -> children.ParentRun:
        # The children leave the run's end to this process, whose own group may never form.
        if not (self._place.is_guest or self._job.sender.is_started):
            self._announce(at_once=True)
        return self.parent_run()

    def _let_go(self) -> None:
        global current
        current = None
        self._patches.remove()
        atexit.unregister(self._at_exit)
        if sys.excepthook == self._excepthook:
            sys.excepthook = self._previous_excepthook

    def _new_job(self) -> Job:
        job = Job(self.home, self.settings, self._place.run, self._place.rank, suspend)
        job.reporter.on_incident = self._tell_framework
        return job

    def _announce(self, at_once: bool) -> None:
        if self._place.is_guest:
            # Its own folder may name one that `stepwatch run` has not seen.
            self._save_webhook(is_explicit=False)
            return
        try:
            self.home.prepare()
            self._place.save_launch(self.settings.webhook)
            if at_once:
                self._job.sender.start()
            else:
                services.start_daemon(self.home)
        except (StepwatchError, OSError) as error:
            self._job.sender.complain(str(error))

    def _join_group(self) -> None:
        was_provisional = self._place.is_provisional
        if place := self._place.agreed_with_group():
            self._move(*place)
            if was_provisional:
                self._announce(at_once=True)

    def _move(self, run: Run, rank: int) -> None:
        before = self._place.run
        if (run, rank) == (before, self._place.rank):
            return
        self._place.move(run, rank)
        self._job.move(run, rank)
        if run.id != before.id:
            ending = {} if self._place.is_guest else {"status": "finished", "ended": time.time()}
            self._job.tell(replace(before, merged_into=run.id, **ending))

    def _tell_framework(self, incident: Incident) -> None:
        try:
            if self.tell_framework:
                self.tell_framework(incident)
        except Exception as error:
            self._job.sender.complain(f"the trainer's logger did not take a finding ({error})")

    def _excepthook(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if current is self:
            self.escaped(error)
            sites.hide_our_frames(error)
            if self._previous_excepthook is sys.__excepthook__ and sys.version_info >= (3, 11):
                self._job.unshown = None
        self._previous_excepthook(kind, error, trace)

    def _at_exit(self) -> None:
        # Someone else's excepthook may have replaced ours. At a prompt, an old error did not end anything.
        error = getattr(sys, "last_value", None)
        if isinstance(error, BaseException) and not hasattr(sys, "ps1") and "pytest" not in sys.modules:
            self.escaped(error)
        self.close()


def begin(continuing: identity.Checkpoint | None = None, /, **given: object) -> tuple[Session | None, bool]:
    """The session to use, if any, and whether this call started it. A bad argument raises; nothing else does."""
    changed(Settings(), **given)
    with _beginning:
        return _begin(continuing, given)


def _begin(continuing: identity.Checkpoint | None, given: Mapping[str, object]) -> tuple[Session | None, bool]:
    if current:
        current.adjust(**given)
        return current, False
    if suspended or children.is_starting() or children.is_loader_worker():
        return None, False
    try:
        settings = changed(children.inherited.settings, **given) if children.inherited else load_settings(**given)
    except StepwatchError as error:
        # Not the defaults instead: they might save data that the broken file declares private.
        say(f"stepwatch: this run is not watched: {error}")
        return None, False
    session = None
    with contained("starting to watch"):
        session = Session(settings)
        session.start(continuing)
        return session, True
    if session:
        session.detach()
    return None, False


def suspend() -> None:
    global suspended
    suspended = True
    if current:
        current.detach()


def _close_current() -> None:
    if current:
        current.close()


def _forked() -> None:
    """The child has our hooks and queues, but not the thread that empties them."""
    global _beginning
    _beginning = threading.RLock()
    if session := current:
        with contained("leaving the parent's run"):
            session.detach()
            children.wait_for_training(session.parent_run())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked)
