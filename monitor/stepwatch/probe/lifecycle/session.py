"""The one session that a process has at a time: it installs the parts of the watching, and removes them."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping

import torch.distributed as dist
from msgspec.structs import replace

from stepwatch.errors import StepwatchError
from stepwatch.home import identity
from stepwatch.home.paths import daemon_url
from stepwatch.probe import frameworks
from stepwatch.probe.diagnosis.names.streamed import name_records_in_workers
from stepwatch.probe.lifecycle import children, exit_hooks, launch_record
from stepwatch.probe.lifecycle.framework_host import new_host
from stepwatch.probe.lifecycle.run_owner import Ending, RunOwner
from stepwatch.probe.lifecycle.watched_run import WatchedRun
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.runtime.patches import Patches
from stepwatch.settings import WEBHOOK_IGNORED, Settings, changed, load_settings
from stepwatch.text.explanation import say

current: Session | None = None
suspended = False
"""True in a loader's worker, which must stay unwatched."""
_beginning = threading.RLock()


class Session:
    def __init__(self, settings: Settings) -> None:
        self.run = WatchedRun(settings, suspend)
        self.adapters: list[object] = []
        self._owner = RunOwner(self.close)
        self._patches = Patches()
        self._has_early_settings = False

    def start(self, continuing: identity.Checkpoint | None = None) -> None:
        global current
        current, run = self, self.run
        run.start()
        if run.settings.webhook and daemon_url() and not (run.place.is_guest or run.place.rank):
            say(WEBHOOK_IGNORED)
        exit_hooks.install(self._patches, run, _close_current)
        children.pass_on(self._patches, self._announce_for_children)
        if dist.is_available():
            self._patches.after(dist.distributed_c10d, torch_compat.SETS_THE_DEFAULT_GROUP, lambda *_: run.join_group())
        run.recorder.follow(self._patches)
        host = new_host(run, self._owner)
        self._patches.on_removal(host.patches.remove)
        self.adapters = frameworks.follow(host)
        run.join(continuing)

    def began_at_import(self) -> None:
        """`stepwatch run` began it. By the script's `watch()`, the folder or a variable may have changed."""
        self._has_early_settings = True

    def adjust(self, **given: object) -> None:
        """A second `watch()`, or one under `stepwatch run`, joins this session."""
        run = self.run
        if self._has_early_settings:
            self._load_settings_again()
        run.adjust(changed(run.settings, **given), is_renamed=bool(given.get("name")))
        if given.get("webhook"):
            if daemon_url():
                say(WEBHOOK_IGNORED)
            launch_record.save_webhook(run.home, run.place.run, run.settings.webhook, is_explicit=True)

    def end_with(self, trainer: object, on_end: Ending, *, began_it: bool) -> None:
        """For a trainer whose callback began the session, or that tries again after another's error."""
        if began_it or (self._owner.is_a_trainer and self.run.probe.has_failure):
            self._owner.pass_to(trainer, on_end)

    def close_if_left_over(self, *, tells_of_errors: bool) -> None:
        """A trainer begins, and an exception may have left the last one's run open. A retry continues that run."""
        if self.run.is_spent or not (tells_of_errors or self.run.probe.has_failure):
            self._owner.end_run()

    def parent_run(self) -> children.ParentRun:
        return children.ParentRun(self.run.settings, self.run.place.run, self.run.place.rank, f"{__name__}:begin")

    def escaped(self, error: BaseException) -> None:
        self.run.escaped(error)

    def close(self) -> None:
        if current is not self:
            return
        self.run.finish()
        self._let_go()
        with contained("ending the run"):
            self._owner.run_ended(self.run.checkpoint())
            self.run.deliver()

    def unraised_error(self) -> Exception | None:
        """For a value that a guard has repaired at the very end, and that the script could go on to read."""
        return self.run.probe.take_unraised_error()

    def detach(self) -> None:
        self.run.abandon()
        self._let_go()

    def _load_settings_again(self) -> None:
        self._has_early_settings = False
        try:
            settings = load_settings()
        except StepwatchError as error:
            say(f"stepwatch: no batch or sample will be recorded: {error}")
            settings = replace(self.run.settings, capture="none")
        if settings != self.run.settings:
            self.run.start_again_with(settings)

    def _announce_for_children(self) -> children.ParentRun:
        self.run.announce_for_children()
        return self.parent_run()

    def _let_go(self) -> None:
        global current
        current = None
        self._patches.remove()


def begin(continuing: identity.Checkpoint | None = None, /, **given: object) -> tuple[Session | None, bool]:
    """The session to use, if any, and whether this call started it. A bad argument raises; nothing else does."""
    if (checked := changed(Settings(), **given)).exclude:
        # It may have been given as an iterator, which can be read only once.
        given["exclude"] = checked.exclude
    with _beginning:
        return _begin(continuing, given)


def _begin(continuing: identity.Checkpoint | None, given: Mapping[str, object]) -> tuple[Session | None, bool]:
    if current:
        current.adjust(**given)
        return current, False
    is_run_again = "STEPWATCH_SANDBOX" in os.environ
    if suspended or is_run_again or children.is_starting() or children.is_loader_worker():
        name_records_in_workers()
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
            name_records_in_workers()
            children.wait_for_training(session.parent_run())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked)
