"""Follows one process of this host through its status directory, and tells how it fares and how it ends."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time

from stepwatch.schema.records import Envelope
from stepwatch.schema.vitals import Checkup, Ending, Position, Stack
from stepwatch.system import processes
from stepwatch.watchdog import exit_cause, progress_format, stacks
from stepwatch.watchdog.machine import Host, Tree
from stepwatch.watchdog.stall_limits import Observation, StallDetector
from stepwatch.watchdog.status_dir import Status, StatusDir

LOOK_SECONDS = 0.5
LONGEST_TICK = 2
"""A longer gap between two looks means that the observer slept, and the observed may have too."""
REPORT_SECONDS = 5
FROZEN_SECONDS = 3
DUMP_SECONDS = 5
TREE_SECONDS, DECIDING_TREE_SECONDS = 5, 2
TREE_TIME_BUDGET = 0.002
TOUCH_SECONDS = 3600


class Watchdog:
    def __init__(self, directory: StatusDir, status: Status, host: Host) -> None:
        self.directory, self.status, self._host = directory, status, host
        self.has_finished = False
        self._tree, self._detector = Tree(status.pid), StallDetector(directory.pace())
        self._began = time.time()
        self._mark = b""
        self._position: Position | None = None
        self._now = self._beat_at = self._report_due = self._touch_due = self._tree_read_at = self._tree_interval = 0.0
        self._dump_asked: tuple[float, int] | None = None
        self._told: object = None

    def look(self, seconds: float) -> Envelope | None:
        """What there is to tell, `seconds` after the last look."""
        self._now += seconds
        # First, so that whatever a dead process wrote is read afterwards.
        state = processes.state(self.status.pid, self.status.born)
        if (status := self.directory.status()) and status.time != self.status.time:
            self.status, self._beat_at, self._dump_asked = status, self._now, None
        before, self._mark = self._mark, self.directory.mark() or self._mark
        self._position = progress_format.unpack(self._mark) or self._position
        if ending := self._ending(state == "gone"):
            self.has_finished = True
            return self._envelope(self._checkup([]), ending)
        if not self._takes_part:
            return None
        threads = self._threads()
        if not self.status.is_supervisor:
            self._follow(seconds, self._mark != before, state == "stopped", threads)
        checkup = self._checkup(threads)
        news = (checkup.activity, checkup.gpus, checkup.gpu_errors, checkup.machine is None, checkup.usage is None)
        if news == self._told and self._now < self._report_due:
            return None
        self._told, self._report_due = news, self._now + REPORT_SECONDS
        self._keep_from_sweeping()
        return self._envelope(checkup)

    def suspended(self) -> Envelope | None:
        """The whole job is about to be stopped, this watchdog included."""
        self._told = None
        return self._envelope(Checkup(time=time.time(), activity="paused"))

    @property
    def _takes_part(self) -> bool:
        return self.status.announced or self._position is not None

    @property
    def _tuning(self) -> float:
        tuning = self.status.rules.get("stalled", 1.0)
        return 1.0 if tuning == "off" else tuning

    @property
    def _is_frozen(self) -> bool:
        """Its own thread has not run, so another holds the GIL."""
        return self._now - self._beat_at > FROZEN_SECONDS

    def _ending(self, is_gone: bool) -> Ending | None:
        ending = self.directory.ending()
        # A process takes its status directory away when there is nothing in it to explain.
        if not self.directory.status_file.exists():
            return ending or Ending(time=self.status.time, outcome="finished")
        was_paused = self._detector.activity == "paused"
        return ending or (exit_cause.examine(self.directory, self.status, was_paused) if is_gone else None)

    def _follow(self, seconds: float, progressed: bool, is_stopped: bool, threads: list[Stack]) -> None:
        self._host.start()
        detector, position = self._detector, self._position
        self._read_tree()
        if is_stopped:
            self._beat_at = self._now
        if position is None:
            return
        frames = threads[0].frames if threads else []
        region = stacks.region(frames, self.status.loops) if threads else self._region_without_a_stack(position)
        paused = is_stopped or self._tree.has_stopped_child or stacks.awaits_a_person(frames)
        pace, first = detector.pace, self.status.first_step
        step = 0 if first is None else position.step - first + 1
        detector.observe(seconds, Observation(step, progressed, paused, self._is_busy(threads), region), self._tuning)
        if detector.pace != pace:
            self.directory.keep_pace(detector.pace)

    def _read_tree(self) -> None:
        # Whether it is busy decides a stall that draws near, so then the reading must be fresh at any cost.
        is_deciding = self._detector.activity == "waiting" and self._detector.is_due(self._tuning / 4)
        if self._now - self._tree_read_at >= (DECIDING_TREE_SECONDS if is_deciding else self._tree_interval):
            started = time.thread_time()
            self._tree.read(self._now)
            affordable = (time.thread_time() - started) / TREE_TIME_BUDGET
            self._tree_read_at, self._tree_interval = self._now, max(TREE_SECONDS, min(30, affordable))

    def _region_without_a_stack(self, position: Position) -> stacks.Region | None:
        if self._dump_asked and self._now - self._dump_asked[0] > DUMP_SECONDS:
            return "step" if position.mid_pass else "outside"
        return None

    def _is_busy(self, threads: list[Stack]) -> bool:
        # CUDA waits by spinning.
        spins = bool(self.status.gpus and threads) and stacks.may_wait_for_a_gpu(threads[0].frames)
        return self._tree.moves_data or (self._tree.busy and not spins)

    def _threads(self) -> list[Stack]:
        if not self._is_frozen:
            return self.status.stacks
        if self._dump_asked:
            return stacks.from_dump(
                self.directory.dumps()[self._dump_asked[1] :], self.status.thread, current_first=False
            )
        if self._detector.is_due(self._tuning):
            self._dump_asked = (self._now, len(self.directory.dumps()))
            if self.status.dump_target and sys.platform != "win32":
                with contextlib.suppress(OSError):
                    os.kill(self.status.dump_target, signal.SIGURG)
        return []

    def _checkup(self, threads: list[Stack]) -> Checkup:
        detector, gpus = self._detector, self._host.gpus_among(self.status.gpus)
        checkup = Checkup(
            time=time.time(),
            activity=detector.activity,
            quiet_seconds=detector.quiet,
            limit_seconds=detector.limit,
            longest_seconds=detector.pace.longest,
            busy=self._is_busy(threads),
            in_collective=self.status.world_size > 1 and bool(threads) and stacks.may_wait_for_ranks(threads[0].frames),
            holds_gil=self._dump_asked is not None,
            usage=self._tree.usage,
            machine=self._host.latest,
            gpus=gpus,
            gpu_errors=self._host.errors(gpus, self._began),
        )
        is_late = detector.activity in ("stalled", "elsewhere", "waiting") and detector.is_due(self._tuning / 2)
        # Also for a rank that has not stalled itself: it may be the one that the others wait for.
        if is_late and (self.status.world_size > 1 or detector.activity == "stalled"):
            checkup.scene = stacks.scene(threads, self.directory.webhook())
        return checkup

    def _envelope(self, checkup: Checkup, ending: Ending | None = None) -> Envelope | None:
        return self.status.envelope(self.status.vitals(self._position, checkup, ending)) if self._takes_part else None

    def _keep_from_sweeping(self) -> None:
        if self._now >= self._touch_due:
            self._touch_due = self._now + TOUCH_SECONDS
            with contextlib.suppress(OSError):
                os.utime(self.directory.folder)
