"""Puts a process's steps and incidents into envelopes, and delivers them from a background thread.

No training thread waits for the daemon, except at exit and within a deadline.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from stepwatch.cleanup import tidying
from stepwatch.client import Client
from stepwatch.errors import StepwatchError
from stepwatch.home import spool, stop_requests
from stepwatch.home.paths import Home
from stepwatch.probe.output.backlog import Backlog
from stepwatch.probe.output.run_warnings import RunWarnings
from stepwatch.probe.runtime.background import OwnThread, training_paused
from stepwatch.probe.runtime.containment import contained
from stepwatch.schema.records import Envelope, Incident, Run, RunStatus, Setup, Step, Tuning, new_id
from stepwatch.schema.vitals import Vitals
from stepwatch.settings import load_limits
from stepwatch.text.explanation import say
from stepwatch.transport import services
from stepwatch.transport.delivery import DeliveryQueue, deliver_one

PAUSE_SECONDS = 1
"""A round costs the run about a millisecond however little it carries. An incident never waits for one."""
FIRST_PAUSE_SECONDS = 0.25
FIRST_ROUNDS = 20
HEARTBEAT_SECONDS = 4
SPOOL_SECONDS = 2
LONGEST_SPOOL_SECONDS = 60
ANSWER_SECONDS = 5
RESTART_SECONDS = 20
EXIT_SECONDS = 2
EXIT_SECONDS_WITHOUT_A_DAEMON = 1


class Sender:
    """Any thread may call its methods. Others may read its public attributes, but only it sets them."""

    def __init__(
        self,
        home: Home,
        run: Run,
        rank: int,
        rules: Mapping[str, Tuning] | None = None,
        collect: Callable[[], None] = lambda: None,
        vitals: Callable[[], Vitals | None] = lambda: None,
        on_stop: Callable[[], None] = lambda: None,
    ) -> None:
        """`collect` is called before each round, to finish step records off the training thread; it calls `add_step`.

        `vitals` is called for each envelope, mostly on the sender's thread. `on_stop` is called on that thread
        in each round, once someone has asked for the run to stop.
        """
        self.run, self.rank, self.rules, self.process = replace(run), rank, dict(rules or {}), new_id()
        self._home, self._collect, self._vitals, self._on_stop = home, collect, vitals, on_stop
        self.warnings, self._backlog = RunWarnings(home), Backlog()
        self._queue = DeliveryQueue(home, ANSWER_SECONDS, lambda _, opened: self.warnings.show(opened), self.complain)
        self._snapshots: dict[str, str] = {}
        self._thread: OwnThread | None = None
        self._uploader: OwnThread | None = None
        self._lock = threading.RLock()
        self._wake, self._answered, self._last_round_done = threading.Event(), threading.Event(), threading.Event()
        self._closing = self._abandoned = self._has_complained = self._has_spooled = self._end_is_delivered = False
        self._daemon_asked_at = self._sent_at = self._failed_at = -float("inf")

    @property
    def is_started(self) -> bool:
        return self._thread is not None

    def start(self) -> None:
        with self._lock:
            if self._thread:
                return
            self._thread = OwnThread(self._work)
        self._ask_for_daemon()
        self._thread.start()

    def move(self, run: Run, rank: int) -> None:
        """Later envelopes name this run and rank, also for steps that are already waiting."""
        self.run, self.rank = replace(run), rank

    def rename(self, name: str) -> None:
        self.run = replace(self.run, name=name)

    def add_step(self, step: Step) -> None:
        if self._thread is None:
            self.start()
        self._backlog.add_step(step)

    def add_setup(self, finish: Callable[[], Setup]) -> None:
        """`finish` is called when the setup is sent, mostly on the sender's thread."""
        self._backlog.add_setup(finish)

    def add_incident(self, incident: Incident) -> None:
        """It is on disk when this returns. The caller must not change it afterwards."""
        # It overtakes the other envelopes, and its alert says which settings have changed.
        setups = [] if incident.revision else self._backlog.first_and_latest_setup()
        try:
            self._queue.add_urgent(incident.id, self._envelope([], [incident], setups))
        except OSError as error:
            self._cannot_write(error)
        if incident.severity == "warning" and incident.rank == self.rank:
            self.warnings.add_own(incident)
        if incident.snapshot:
            self._queue.add_snapshot(incident.id)
        self.start()
        self._wake.set()

    def add_snapshot(self, warning: str, folder: str) -> None:
        """Tell the daemon where the batch for one of its warnings has been saved."""
        self._snapshots[warning] = folder
        self._queue.add_snapshot(warning)

    def tell(self, run: Run) -> None:
        """Tell the daemon about another run than this sender's."""
        try:
            deliver_one(self._home, Envelope(run=run, process=new_id(), rank=self.rank), seconds=0)
        except OSError as error:
            self._cannot_write(error)

    def close(self, status: RunStatus | None, answer_requests: Callable[[], None]) -> None:
        """Deliver what is left within a deadline, and spool the rest. With no status, a supervisor tells the end."""
        if self._thread is None or self._closing:
            return
        if status:
            self.run = replace(self.run, status=status, ended=time.time())
        with contained("collecting steps"):
            self._collect()
        deadline, self._closing = time.monotonic() + EXIT_SECONDS, True
        self._wake.set()
        # With no thread, as when Python 3.12 is exiting before the first step is sent, everything goes to the spool.
        first_wait = EXIT_SECONDS_WITHOUT_A_DAEMON if self._thread.is_alive() else 0
        if not self._last_round_done.wait(first_wait) and self._queue.is_answering:
            self._last_round_done.wait(deadline - time.monotonic())
        # The last steps may have opened warnings, whose batches make for one more delivery.
        if self.warnings.requests:
            answer_requests()
            self._end_is_delivered = False
        is_answering = self._queue.is_answering
        self._answered.set()
        self._thread.join(max(0, deadline - time.monotonic()) if is_answering else 0)
        self._abandoned = True
        if not self._end_is_delivered:
            self._spool_steps()
        if not self._queue.is_empty:
            self._ask_for_daemon(unless_within=RESTART_SECONDS if services.reports_locally(self._home) else 0)
        if dropped := self._dropped_steps():
            say(f"stepwatch: {dropped:,} step records were dropped; neither the daemon nor the spool could take them")

    def complain(self, text: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            say(f"stepwatch: {text}")

    def _work(self) -> None:
        for number in itertools.count():
            if self._closing:
                break
            with contained("collecting steps"):
                self._collect()
            with contained("sending to the daemon"):
                if not self._try_to_deliver() and not self._closing:
                    self._do_without_daemon()
                if self._queue.stopped_run == self.run.id or stop_requests.has_come(self._home, self.run):
                    self._on_stop()
            # Rank 0 is enough to show that a job has begun. All the ranks of a large one would swamp the daemon.
            self._wake.wait(FIRST_PAUSE_SECONDS if number < FIRST_ROUNDS and not self.rank else PAUSE_SECONDS)
            self._wake.clear()
        with contained("sending to the daemon"):
            self._last_round()
        self._last_round_done.set()
        self._queue.close()

    def _last_round(self) -> None:
        if self._abandoned:
            return
        if not self._queue.is_answering and time.monotonic() - self._daemon_asked_at < RESTART_SECONDS:
            # A short script may end before the daemon that it started is up.
            with contextlib.suppress(StepwatchError):
                Client.wait(self._home, EXIT_SECONDS_WITHOUT_A_DAEMON)
        self._end_is_delivered = self._try_to_deliver(is_last=True)
        self._last_round_done.set()
        self._answered.wait()
        if self._queue.is_answering and not self._abandoned:
            self._wait_for_uploads()
            if not (self._end_is_delivered and self._queue.is_empty):
                self._end_is_delivered = self._try_to_deliver(is_last=True)
                self._wait_for_uploads()

    def _try_to_deliver(self, is_last: bool = False) -> bool:
        if time.monotonic() - self._failed_at < SPOOL_SECONDS and not is_last:
            return False
        try:
            if not self._queue.connect():
                return False
            snapshots = self._queue.waiting_snapshots()
            self._empty_queue()
            is_due = is_last or not self._backlog.is_empty or time.monotonic() - self._sent_at > HEARTBEAT_SECONDS
            while is_due and not self._abandoned:
                was_full = self._queue_steps()
                self._empty_queue()
                self._sent_at, is_due = time.monotonic(), bool(self._backlog.steps) and (is_last or was_full)
        except StepwatchError as error:
            # A local daemon that has gone is started again, which has a line of its own.
            with contextlib.suppress(StepwatchError):
                if not self._queue.connect():
                    return False
            self._failed_at = time.monotonic()
            self.complain(f"{error}; findings are kept in {self._home.spool}")
            return False
        self._take_replies()
        self._start_uploads(snapshots)
        return not self._abandoned

    def _empty_queue(self) -> None:
        while not self._abandoned and self._queue.deliver_next():
            # Training goes on while a long backlog is delivered.
            if self._queue.age and self._backlog.share_used > 0.5:
                self._spool_steps()

    def _do_without_daemon(self) -> None:
        self._queue.forget_taken()
        self._take_replies()
        # Fewer and larger files while nobody takes them.
        pause = min(max(SPOOL_SECONDS, self._queue.age / 20), LONGEST_SPOOL_SECONDS)
        if time.monotonic() - self._sent_at >= pause or self._backlog.share_used > 0.25:
            self._spool_steps()
        if self._ask_for_daemon(RESTART_SECONDS, training_paused) and services.reports_locally(self._home):
            self.complain("the daemon is not running; starting it again")
        elif self._queue.age > 2 * LONGEST_SPOOL_SECONDS:
            self.complain(f"no daemon is following {self._home.spool}, so nobody is alerted; start `stepwatch daemon`")

    def _spool_steps(self) -> None:
        """If the disk refuses them, they stay in memory."""
        self._sent_at, self._has_spooled = time.monotonic(), True
        try:
            self._queue.save()
            for _ in range(len(self._backlog.steps) + 1):
                self._queue_steps()
                self._queue.save()
                if not self._backlog.steps:
                    break
            if self._abandoned and self._queue.dropped_steps:
                # The count in the file before this one was taken before that file pushed others out.
                spool.put(self._home, self._envelope([], [], []))
        except OSError as error:
            self._cannot_write(error)

    def _queue_steps(self) -> bool:
        """One envelope of them. With no steps it is a heartbeat. Returns whether it is full."""
        with self._backlog.taking() as load:
            self._queue.add(self._envelope(load.steps, [], load.setups))
        return load.is_full

    def _start_uploads(self, snapshots: list[str]) -> None:
        """On a thread of their own, so that heartbeats go on."""
        if snapshots and not (self._uploader and self._uploader.is_alive()):
            self._uploader = OwnThread(self._upload, snapshots)
            if not self._uploader.start():
                self._upload(snapshots)

    def _upload(self, snapshots: list[str]) -> None:
        with contained("uploading a snapshot"), contextlib.suppress(StepwatchError):
            self._queue.upload(snapshots)
            # This home has no daemon to keep its snapshots within their quota.
            tidying.tidy_files(self._home, load_limits(self._home))

    def _wait_for_uploads(self) -> None:
        if self._uploader:
            self._uploader.join()

    def _take_replies(self) -> None:
        if self._has_spooled:
            self.warnings.show(spool.take_replies(self._home, self.process))

    def _envelope(self, steps: list[Step], incidents: list[Incident], setups: list[Setup]) -> Envelope:
        return Envelope(
            run=replace(self.run, dropped_steps=self._dropped_steps()),
            process=self.process,
            rank=self.rank,
            steps=steps,
            incidents=incidents,
            rules=self.rules,
            snapshots=self._snapshots.copy(),
            vitals=self._vitals(),
            setups=setups,
        )

    def _dropped_steps(self) -> int:
        return self._backlog.dropped_steps + self._queue.dropped_steps

    def _ask_for_daemon(self, unless_within: float = 0, during: services.During = contextlib.nullcontext) -> bool:
        """Whether one has been started."""
        if time.monotonic() - self._daemon_asked_at < unless_within:
            return False
        self._daemon_asked_at = time.monotonic()
        try:
            return services.start_daemon(self._home, during)
        except OSError as error:
            self.complain(f"cannot start the daemon ({error.strerror})")
            return False

    def _cannot_write(self, error: OSError) -> None:
        self.complain(f"cannot write to {self._home.spool} ({error.strerror})")
