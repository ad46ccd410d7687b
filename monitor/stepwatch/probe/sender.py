"""Carries steps and incidents to the daemon from a background thread. The training thread never waits for it."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from stepwatch import services, spool
from stepwatch.client import Client
from stepwatch.errors import StepwatchError
from stepwatch.explanation import explain, say
from stepwatch.home import Home
from stepwatch.probe.containment import contained
from stepwatch.records import Envelope, Incident, Run, RunStatus, Step, Tuning, new_id
from stepwatch.vitals import Vitals

MOST_QUEUED = 10_000
MOST_PER_ENVELOPE = 200
PAUSE_SECONDS = 0.25
HEARTBEAT_SECONDS = 5
RESTART_SECONDS = 20
EXIT_SECONDS = 2


class Sender:
    def __init__(self, home: Home, run: Run, rank: int) -> None:
        self._home, self.run, self.rank, self._process = home, run, rank, new_id()
        self._steps: deque[Step] = deque()
        self._in_flight: list[Step] = []
        self.rules: dict[str, Tuning] = {}
        self.warnings: list[str] = []
        self.requests: deque[Incident] = deque()
        """The daemon's warnings that still want a batch. Only the training thread may touch tensors."""
        self.snapshots: dict[str, str] = {}
        self.vitals: Callable[[], Vitals | None] = lambda: None
        """Called on the sender's thread for each envelope."""
        self._incidents: deque[tuple[Incident, Path | None]] = deque()
        self._wake, self._closing = threading.Event(), False
        self._thread: threading.Thread | None = None
        self._has_complained = False
        self._daemon_asked_at = self._delivered_at = 0.0

    def start(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="stepwatch-sender", daemon=True)
            self._ask_for_daemon()
            self._thread.start()

    def add_step(self, step: Step) -> None:
        self.start()
        if len(self._steps) >= MOST_QUEUED:
            with contextlib.suppress(IndexError):
                self._steps.popleft()
                self.run.dropped_steps += 1
        self._steps.append(step)

    def add_incident(self, incident: Incident) -> None:
        """It is on disk when this returns."""
        self._incidents.append((incident, self._spool(self._envelope([], [incident]))))
        self.start()
        self._wake.set()

    def close(self, status: RunStatus | None, answer_requests: Callable[[], None]) -> None:
        """Deliver what is left within a deadline, and spool the rest. With no status, a supervisor tells the end."""
        if self._thread is None:
            return
        if status:
            self.run.status, self.run.ended = status, time.time()
        self._closing, self._delivered_at = True, 0.0
        self._wake.set()
        self._thread.join(EXIT_SECONDS)
        steps = [*self._in_flight, *self._steps.copy()]
        unanswered = bool(self.requests)
        answer_requests()
        if steps or unanswered or not self._delivered_at:
            self._spool(self._envelope(steps, []))

    def _work(self) -> None:
        while True:
            last_round = self._closing
            if last_round:
                # A short script may end before the daemon that it started is up.
                with contextlib.suppress(StepwatchError):
                    Client.wait(self._home, EXIT_SECONDS / 2)
            with contained("sending to the daemon"):
                self._deliver(force=last_round)
            if last_round:
                return
            self._wake.wait(PAUSE_SECONDS)
            self._wake.clear()

    def _deliver(self, force: bool) -> None:
        try:
            client = Client.find(self._home)
            if client is None:
                self._delivered_at = 0.0
                if time.monotonic() - self._daemon_asked_at > RESTART_SECONDS and not self._closing:
                    self.complain("the daemon is not running; starting it again")
                    self._ask_for_daemon()
                return
            client = dataclasses.replace(client, timeout=5)
            due = force or time.monotonic() - self._delivered_at > HEARTBEAT_SECONDS
            while due or self._in_flight or self._steps or self._incidents:
                self._send_one(client)
                due = False
                if len(self._steps) < MOST_PER_ENVELOPE and not self._closing:
                    break
        except StepwatchError as error:
            self._delivered_at = 0.0
            self.complain(f"{error}; findings are kept in {self._home.spool}")

    def _send_one(self, client: Client) -> None:
        while self._steps and len(self._in_flight) < MOST_PER_ENVELOPE:
            self._in_flight.append(self._steps.popleft())
        incidents = list(self._incidents.copy())
        receipt = client.deliver(self._envelope(self._in_flight, [incident for incident, _ in incidents]))
        self._in_flight, self._delivered_at = [], time.monotonic()
        for _, path in incidents:
            self._incidents.popleft()
            if path:
                with contextlib.suppress(OSError):
                    path.unlink()
        for warning in receipt.warnings:
            self.warnings.append(warning.id)
            self.requests.append(warning)
            say(explain(warning, services.incident_link(self._home, warning.id)))

    def _envelope(self, steps: list[Step], incidents: list[Incident]) -> Envelope:
        return Envelope(
            run=self.run,
            process=self._process,
            rank=self.rank,
            steps=steps,
            incidents=incidents,
            rules=self.rules,
            snapshots=self.snapshots.copy(),
            vitals=self.vitals(),
        )

    def _spool(self, envelope: Envelope) -> Path | None:
        try:
            return spool.put(self._home, envelope)
        except OSError as error:
            self.complain(f"cannot write to {self._home.spool} ({error.strerror})")
            return None

    def _ask_for_daemon(self) -> None:
        self._daemon_asked_at = time.monotonic()
        try:
            services.start_daemon(self._home)
        except OSError as error:
            self.complain(f"cannot start the daemon ({error.strerror})")

    def complain(self, text: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            say(f"stepwatch: {text}")
