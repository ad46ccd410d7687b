"""Carries steps and incidents to the daemon from a background thread. The training thread never waits for it.

What no daemon takes goes to the spool, from where this thread, the home's daemon or the courier delivers it later.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from stepwatch.access import links
from stepwatch.errors import StepwatchError
from stepwatch.home import spool
from stepwatch.home.paths import Home, is_spool_only
from stepwatch.probe.output.backlog import Backlog
from stepwatch.probe.output.uploads import Uploads
from stepwatch.probe.runtime.background import OwnThread
from stepwatch.probe.runtime.containment import contained
from stepwatch.schema import wire
from stepwatch.schema.records import Envelope, Incident, Run, RunStatus, Step, Tuning, new_id
from stepwatch.schema.vitals import Vitals
from stepwatch.text.explanation import explain, say
from stepwatch.transport import forwarder, services
from stepwatch.transport.client import Client, DaemonUnavailable, Refused

MOST_QUEUED = 20_000
FULL_ENVELOPE = 500
"""In steps. A layer's statistics count for a tenth of one."""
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
    def __init__(self, home: Home, run: Run, rank: int) -> None:
        self.run, self.rank = run, rank
        """Read anew for each envelope, so they may be replaced until the first one."""
        self.rules: dict[str, Tuning] = {}
        self.warnings: list[str] = []
        self.requests: deque[Incident] = deque()
        """The daemon's warnings that still want a batch. Only the training thread may touch tensors."""
        self.snapshots: dict[str, str] = {}
        self.vitals: Callable[[], Vitals | None] = lambda: None
        """Called for each envelope, mostly on the sender's thread."""
        self.collect: Callable[[], None] = lambda: None
        """Called before each round, to finish step records off the training thread. It calls `add_step`."""
        self._home, self.process = home, new_id()
        self._steps: deque[Step] = deque()
        self._in_flight: list[Step] = []
        self._incidents: dict[str, tuple[Incident, Path | None]] = {}
        self._overflowed = self._refused = 0
        self._backlog, self._uploads = Backlog(home), Uploads(home)
        self._client: Client | None = None
        self._thread: OwnThread | None = None
        self._wake, self._answered = threading.Event(), threading.Event()
        self._last_round_done, self._lock = threading.Event(), threading.Lock()
        self._closing = self._abandoned = self._has_complained = self._has_spooled = self._is_answering = False
        self._end_is_delivered = False
        self._daemon_asked_at = self._sent_at = self._failed_at = -float("inf")

    @property
    def is_started(self) -> bool:
        return self._thread is not None

    def start(self) -> None:
        if self._thread is None:
            self._thread = OwnThread(self._work)
            self._ask_for_daemon()
            self._thread.start()

    def add_step(self, step: Step) -> None:
        self.start()
        if len(self._steps) >= MOST_QUEUED:
            with contextlib.suppress(IndexError):
                self._steps.popleft()
                self._overflowed += 1
        self._steps.append(step)

    def add_incident(self, incident: Incident) -> None:
        """It is on disk when this returns."""
        path = None
        try:
            path = spool.put(self._home, self._envelope([], [incident]))
        except OSError as error:
            self._cannot_write(error)
        self._keep(incident, path)
        if incident.snapshot:
            self._uploads.add(incident.id)
        self.start()
        self._wake.set()

    def close(self, status: RunStatus | None, answer_requests: Callable[[], None]) -> None:
        """Deliver what is left within a deadline, and spool the rest. With no status, a supervisor tells the end."""
        if self._thread is None or self._closing:
            return
        if status:
            self.run.status, self.run.ended = status, time.time()
        with contained("collecting steps"):
            self.collect()
        began, self._closing = time.monotonic(), True
        self._wake.set()
        # With no thread, as when Python 3.12 is exiting before the first step is sent, everything goes to the spool.
        patience = EXIT_SECONDS_WITHOUT_A_DAEMON if self._thread.is_alive() else 0
        if not self._last_round_done.wait(patience) and self._is_answering:
            self._last_round_done.wait(EXIT_SECONDS - EXIT_SECONDS_WITHOUT_A_DAEMON)
        # The last steps may have opened warnings, whose batches make for one more delivery.
        if self.requests:
            answer_requests()
            self._end_is_delivered = False
        self._answered.set()
        self._thread.join(max(0, began + EXIT_SECONDS - time.monotonic()) if self._is_answering else 0)
        self._abandoned = True
        self._note_snapshots()
        if not self._end_is_delivered:
            self._spool_steps()
        if self._backlog.entries or self._incidents or self._uploads.notes:
            self._ask_for_daemon(unless_within=RESTART_SECONDS if services.reports_locally(self._home) else 0)
        if dropped := self._dropped_steps():
            say(f"stepwatch: {dropped:,} step records were dropped; neither the daemon nor the spool could take them")

    def complain(self, text: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            say(f"stepwatch: {text}")

    def _keep(self, incident: Incident, path: Path | None) -> None:
        """Until the daemon has it. A later revision takes the place of an earlier one, on disk as well."""
        with self._lock:
            earlier, superseded = self._incidents.get(incident.id, (incident, None))
            if earlier.revision > incident.revision:
                return
            self._incidents[incident.id] = incident, path
        if path and superseded:
            spool.remove(superseded)

    def _work(self) -> None:
        for number in itertools.count():
            if self._closing:
                break
            with contained("collecting steps"):
                self.collect()
            with contained("sending to the daemon"):
                if not self._try_to_deliver() and not self._closing:
                    self._do_without_daemon()
            # Rank 0 is enough to show that a job has begun. All the ranks of a large one would swamp the daemon.
            self._wake.wait(FIRST_PAUSE_SECONDS if number < FIRST_ROUNDS and not self.rank else PAUSE_SECONDS)
            self._wake.clear()
        with contained("sending to the daemon"):
            self._last_round()
        self._last_round_done.set()
        self._drop_client()

    def _last_round(self) -> None:
        if self._abandoned:
            return
        if self._client is None and time.monotonic() - self._daemon_asked_at < RESTART_SECONDS:
            # A short script may end before the daemon that it started is up.
            with contextlib.suppress(StepwatchError):
                Client.wait(self._home, EXIT_SECONDS_WITHOUT_A_DAEMON)
        self._end_is_delivered = self._try_to_deliver(is_last=True)
        self._last_round_done.set()
        self._answered.wait()
        if self._is_answering and not self._abandoned:
            self._uploads.wait()
            if not self._end_is_delivered or self._uploads.notes:
                self._end_is_delivered = self._try_to_deliver(is_last=True)
                self._uploads.wait()

    def _try_to_deliver(self, is_last: bool = False) -> bool:
        if time.monotonic() - self._failed_at < SPOOL_SECONDS and not is_last:
            return False
        was_connected = self._client is not None
        try:
            if not (self._client or is_spool_only()):
                found = Client.find(self._home)
                self._client = found and found.connected(ANSWER_SECONDS)
            if self._client:
                self._deliver(self._client, is_last)
                return not self._abandoned
        except StepwatchError as error:
            self._drop_client()
            if was_connected and isinstance(error, DaemonUnavailable) and not error.timed_out:
                # The connection was old, or the daemon has been restarted.
                return self._try_to_deliver(is_last)
            self._failed_at = time.monotonic()
            self.complain(f"{error}; findings are kept in {self._home.spool}")
        self._is_answering = False
        return False

    def _deliver(self, client: Client, is_last: bool) -> None:
        self._note_snapshots()
        uploads = list(self._uploads.notes.copy())
        self._send_incidents(client)
        # Oldest first, because the trend rules pass over a step that comes late.
        while self._backlog.entries and not self._abandoned:
            self._forward_oldest(client)
            self._send_incidents(client)
            if len(self._steps) > MOST_QUEUED / 2:
                self._spool_steps()
        is_due = is_last or time.monotonic() - self._sent_at > HEARTBEAT_SECONDS
        while (is_due or self._in_flight or self._steps) and not self._abandoned:
            self._send_steps(client)
            self._send_incidents(client)
            is_due = False
            if len(self._steps) < FULL_ENVELOPE and not is_last:
                break
        self._take_replies()
        self._uploads.start(client, uploads)

    def _send_incidents(self, client: Client) -> None:
        # Faults first: a daemon with a full disk alerts on the one that it refuses, and sees no more.
        for entry in sorted(self._incidents.copy().values(), key=lambda kept: kept[0].severity != "fault"):
            incident, path = entry
            try:
                client.deliver(self._envelope([], [incident]))
            except Refused:
                if path:
                    self._forward(client, path)
            self._is_answering = True
            with self._lock:
                if self._incidents.get(incident.id) is entry:
                    del self._incidents[incident.id]
            if path:
                spool.remove(path)

    def _send_steps(self, client: Client) -> None:
        envelope = self._envelope(self._next_steps(), [])
        try:
            self._show(client.deliver(envelope).warnings)
        except Refused:
            try:
                self._show(client.deliver(wire.decode_own(wire.encode(envelope))).warnings)
            except (Refused, wire.BadEnvelope) as error:
                self._refused += len(envelope.steps)
                self.complain(f"some steps were refused ({error})")
        self._in_flight, self._sent_at, self._is_answering = [], time.monotonic(), True

    def _forward_oldest(self, client: Client) -> None:
        oldest = self._backlog.entries[0]
        if not self._forward(client, oldest.path):
            self._refused += oldest.steps
        self._backlog.forget(oldest)

    def _forward(self, client: Client, path: Path) -> bool:
        try:
            if delivered := forwarder.forward(client, path):
                self._is_answering = True
                self._show(delivered[1].warnings)
        except Refused as error:
            self.complain(str(error))
            return False
        except forwarder.Unreadable as error:
            # Whoever empties the spool next will take it.
            self.complain(str(error))
        return True

    def _do_without_daemon(self) -> None:
        self._backlog.forget_taken()
        self._take_replies()
        self._note_snapshots()
        # Fewer and larger files while nobody takes them.
        pause = min(max(SPOOL_SECONDS, self._backlog.age / 20), LONGEST_SPOOL_SECONDS)
        if time.monotonic() - self._sent_at >= pause or len(self._steps) > MOST_QUEUED / 4:
            self._spool_steps()
        if self._ask_for_daemon(unless_within=RESTART_SECONDS) and services.reports_locally(self._home):
            self.complain("the daemon is not running; starting it again")
        elif self._backlog.age > 2 * LONGEST_SPOOL_SECONDS:
            self.complain(f"no daemon is following {self._home.spool}, so nobody is alerted; start `stepwatch daemon`")

    def _spool_steps(self) -> None:
        """If the disk refuses them, they stay in memory."""
        self._sent_at, self._has_spooled = time.monotonic(), True
        try:
            for incident, path in list(self._incidents.copy().values()):
                if path is None:
                    self._keep(incident, spool.put(self._home, self._envelope([], [incident])))
            for _ in range(len(self._steps) + 1):
                self._backlog.put(self._envelope(self._next_steps(), []))
                self._in_flight = []
                if not (self._steps or self._in_flight):
                    break
            if self._abandoned and self._backlog.dropped_steps:
                # The count in the file before this one was taken before that file pushed others out.
                spool.put(self._home, self._envelope([], []))
        except OSError as error:
            self._cannot_write(error)

    def _next_steps(self) -> list[Step]:
        """They stay in `_in_flight` until they are safe."""
        with self._lock, contextlib.suppress(IndexError):
            steps = self._in_flight
            weight = FULL_ENVELOPE if steps else 0.0
            while weight < FULL_ENVELOPE:
                steps.append(self._steps.popleft())
                weight += 1 + len(steps[-1].layers) / 10
        return steps

    def _take_replies(self) -> None:
        if self._has_spooled:
            self._show(spool.take_replies(self._home, self.process))

    def _show(self, warnings: Iterable[Incident]) -> None:
        for warning in warnings:
            self.warnings.append(warning.id)
            self.requests.append(warning)
            say(explain(warning, links.printed_link(self._home, warning.id)))

    def _note_snapshots(self) -> None:
        for warning in self.snapshots.copy():
            self._uploads.add(warning)

    def _envelope(self, steps: list[Step], incidents: list[Incident]) -> Envelope:
        return Envelope(
            run=msgspec.structs.replace(self.run, dropped_steps=self._dropped_steps()),
            process=self.process,
            rank=self.rank,
            steps=steps,
            incidents=incidents,
            rules=self.rules,
            snapshots=self.snapshots.copy(),
            vitals=self.vitals(),
        )

    def _dropped_steps(self) -> int:
        return self._overflowed + self._refused + self._backlog.dropped_steps

    def _ask_for_daemon(self, unless_within: float = 0) -> bool:
        """Whether one has been started."""
        if time.monotonic() - self._daemon_asked_at < unless_within:
            return False
        self._daemon_asked_at = time.monotonic()
        try:
            return services.start_daemon(self._home)
        except OSError as error:
            self.complain(f"cannot start the daemon ({error.strerror})")
            return False

    def _drop_client(self) -> None:
        if self._client and self._client.connection:
            self._client.connection.close()
        self._client = None

    def _cannot_write(self, error: OSError) -> None:
        self.complain(f"cannot write to {self._home.spool} ({error.strerror})")
