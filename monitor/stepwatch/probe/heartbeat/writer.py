"""Keeps this process's status directory up to date, so that a watchdog can tell when it has stalled and how it died."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from stepwatch.access import links
from stepwatch.home.paths import Home
from stepwatch.probe.heartbeat import stacks
from stepwatch.probe.heartbeat.progress import ProgressMarker
from stepwatch.probe.heartbeat.signal_log import SignalLog
from stepwatch.probe.output.sender import Sender
from stepwatch.probe.runtime.background import OwnThread, training_paused
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.runtime.patches import Patches
from stepwatch.probe.stats import memory
from stepwatch.schema.records import RunStatus
from stepwatch.schema.vitals import Ending, Outcome, Position, Vitals
from stepwatch.system import launchers, processes
from stepwatch.text.explanation import explain, say
from stepwatch.transport import services
from stepwatch.watchdog import cgroups, progress_format
from stepwatch.watchdog.starting import start_watchdog
from stepwatch.watchdog.status_dir import Slot, Status, StatusDir, framed, status_dirs_here

BEAT_SECONDS = 0.5
QUIET_SECONDS = 2
"""After this long without progress, each beat carries the stacks."""
BEATS_BEFORE_A_WATCHDOG = 2
BEATS_BETWEEN_DAEMON_CHECKS = 60
MOST_LOOPS = 32
TREND_POINTS = 8
STEPS_PAST_SIGTERM = 10
"""A script that trains this much further has not taken the signal for an order to stop."""
GRACE_SECONDS = 300
"""For this long a scheduler's SIGKILL may still follow, whatever the script does."""


class Heartbeat:
    """The heartbeat of one job. It can be started again after it has been stopped."""

    def __init__(self, home: Home, sender: Sender, progress: ProgressMarker) -> None:
        self._home, self._sender, self._progress = home, sender, progress
        self._writer: _Writer | None = None
        self._latest: _Writer | None = None
        self._patches = Patches()

    @property
    def was_terminated(self) -> bool:
        """Whether SIGTERM has arrived, whoever handled it."""
        return self._writer is not None and self._writer.directory.was_terminated()

    def vitals(self) -> Vitals | None:
        """Once it has stopped, they tell how the process ended."""
        return self._latest.vitals() if self._latest else None

    def forget_outlived_sigterm(self) -> None:
        if self._writer:
            self._writer.forget_outlived_sigterm(grace=0)

    def start(self) -> None:
        # The sender complains of a home that cannot be written to.
        with contextlib.suppress(OSError):
            self._writer = self._latest = _Writer(self._home, self._sender, self._progress)
            # These end the process, or its Python, with no exit handlers and no trace of the status.
            pid = os.getpid()
            self._patches = Patches(lambda: os.getpid() == pid)
            self._patches.around(os, "_exit", self._exit)
            self._patches.around(os, "execv", self._exec)
            self._patches.around(os, "execve", self._exec)
            self._writer.start()

    def stop(self, outcome: RunStatus = "finished") -> None:
        """The process stops being watched. Also called in a forked child, which must leave the parent's files alone."""
        writer, self._writer = self._writer, None
        self._patches.remove()
        if writer:
            writer.stop("finished" if outcome == "running" else outcome)

    def _exit(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with contained("ending the run"):
            failed = any((*args, *kwargs.values()))
            self.stop("preempted" if self.was_terminated else "failed" if failed else "finished")
            self._sender.close(None, lambda: None)
        return original(*args, **kwargs)

    def _exec(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._writer.directory.ended_unless_this_returns() if self._writer else contextlib.nullcontext():
            return original(*args, **kwargs)


class _Sigterm(NamedTuple):
    """The latest, as a beat first saw it."""

    terminations: int
    step: int
    time: float


class _Writer:
    """One status directory, from its making to its ending."""

    def __init__(self, home: Home, sender: Sender, progress: ProgressMarker) -> None:
        self._home, self._sender, self._progress = home, sender, progress
        pid = os.getpid()
        self._status = Status(
            run=sender.run,
            process=sender.process,
            pid=pid,
            born=processes.birth(pid),
            time=time.time(),
            world_size=launchers.world_size(),
            supervisor=os.environ.get("STEPWATCH_SUPERVISOR"),
            has_own_watchdog=not services.reports_locally(home),
            memory_limit=cgroups.memory_limit(pid),
            oom_counter=cgroups.oom_counter(pid),
        )
        self.directory = StatusDir.create(home, self._status)
        self._marks, self._statuses = Slot(self.directory.mark_file), Slot(self.directory.status_file)
        self._signal_log = SignalLog(self.directory)
        self._trend_stride = 1
        self._sigterm: _Sigterm | None = None
        self._ending: Ending | None = None
        self._stopping = threading.Event()
        self._thread = OwnThread(self._work)

    def start(self) -> None:
        self._progress.attach(self._marks.file, self._look_around)
        self._thread.start()
        self._signal_log.install()
        self._beat()

    def stop(self, outcome: Outcome) -> None:
        self._progress.detach()
        is_own = os.getpid() == self._status.pid
        if is_own:
            self._ending = Ending(time=time.time(), outcome=outcome)
            self._stopping.set()
            self._thread.join(1)
        self._signal_log.remove()
        self._marks.close()
        self._statuses.close()
        if self._ending and outcome == "finished":
            self.directory.remove()
        # Windows keeps a file that the watchdog is reading, and a directory without an ending would mean a death.
        if self._ending and self.directory.folder.exists():
            self.directory.end(self._ending)

    def vitals(self) -> Vitals:
        return self._status.vitals(progress_format.unpack(self._progress.mark), ending=self._ending)

    def forget_outlived_sigterm(self, grace: float) -> None:
        terminations, position, seen = (
            self.directory.terminations(),
            progress_format.unpack(self._progress.mark),
            self._sigterm,
        )
        if not (terminations and position):
            self._sigterm = None
        elif seen is None or seen.terminations != terminations:
            self._sigterm = _Sigterm(terminations, position.step, position.time)
        elif position.step >= seen.step + STEPS_PAST_SIGTERM and position.time >= seen.time + grace:
            self._sigterm = None
            for directory in status_dirs_here(self._home):
                # `stepwatch run` has noted the signal too, if it passed it on.
                if directory.folder == self.directory.folder or f"-{self._status.supervisor}-" in directory.folder.name:
                    directory.forget_termination()

    def _look_around(self) -> None:
        """Now and then, on the training thread, as a backward pass begins."""
        status = self._status
        status.stacks, status.at_prompt = [], False
        status.loops = [*dict.fromkeys([*stacks.loops_here(), *status.loops])][:MOST_LOOPS]
        status.gpus = memory.gpus_in_use()
        self._signal_log.renew()
        if position := progress_format.unpack(self._progress.mark):
            status.first_step = status.first_step or position.step
            self._extend_trend(position)
        # The next beat may never come.
        self._describe()

    def _work(self) -> None:
        beats, has_watchdog, status = 0, False, self._status
        while not self._stopping.wait(BEAT_SECONDS):
            with contained("writing the heartbeat"), contextlib.suppress(OSError):
                self._beat()
                self.forget_outlived_sigterm(GRACE_SECONDS)
                if status.stacks and (stall := self.directory.take_notice()):
                    say(explain(stall, links.printed_link(self._home, stall.id)))
                beats += status.announced or bool(self._progress.mark)
                if beats % BEATS_BETWEEN_DAEMON_CHECKS == BEATS_BEFORE_A_WATCHDOG and not has_watchdog:
                    # The home's daemon may move to another host.
                    status.has_own_watchdog |= not services.reports_locally(self._home)
                    if has_watchdog := status.has_own_watchdog:
                        start_watchdog(self._home, self.directory, training_paused)

    def _beat(self) -> None:
        status, position = self._status, progress_format.unpack(self._progress.mark)
        is_quiet = position is not None and abs(time.time() - position.time) > QUIET_SECONDS
        status.stacks = stacks.all_stacks(self._progress.thread) if is_quiet else []
        status.is_interactive = hasattr(sys, "ps1")
        status.at_prompt = status.is_interactive and (is_quiet or position is None) and stacks.is_at_prompt()
        status.oom_kills = cgroups.oom_kills(status.oom_counter)
        target = self._thread.native_id if sys.platform == "linux" else status.pid
        status.dump_target = target if self._signal_log.dumps_on_request else None
        self._describe()

    def _describe(self) -> None:
        status, sender = self._status, self._sender
        status.run, status.rank, status.rules = sender.run, sender.rank, sender.rules
        status.announced, status.thread, status.time = sender.is_started, self._progress.thread, time.time()
        status.world_size = max(status.world_size, _group_size())
        self._statuses.write(framed(status))

    def _extend_trend(self, position: Position) -> None:
        trend = self._status.memory_trend
        if position.memory and (not trend or position.step >= trend[-1][0] + self._trend_stride):
            trend = [*trend, (position.step, position.memory)]
            if len(trend) > TREND_POINTS:
                trend = trend[::2]
                self._trend_stride = (trend[-1][0] - trend[0][0]) // (len(trend) - 1)
            self._status.memory_trend = trend


def _group_size() -> int:
    distributed = sys.modules.get("torch.distributed")
    with contextlib.suppress(AttributeError, RuntimeError, ValueError):
        if distributed and distributed.is_initialized():
            return int(distributed.get_world_size())
    return 1
