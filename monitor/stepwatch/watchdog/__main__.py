"""The watchdog as a program, for a process whose daemon is on another host. It lasts as long as that process."""

from __future__ import annotations

import contextlib
import signal
import sys
import time
from pathlib import Path

from stepwatch.errors import StepwatchError
from stepwatch.home.paths import Home, daemon_url
from stepwatch.schema.records import Envelope
from stepwatch.transport.delivery import DeliveryQueue, deliver_one
from stepwatch.watchdog.machine import Host
from stepwatch.watchdog.status_dir import StatusDir, sweep
from stepwatch.watchdog.watchdog import LONGEST_TICK, LOOK_SECONDS, Watchdog

TIMEOUT_SECONDS = 2


class ReportSender:
    """Each one supersedes the last, so none is worth queueing behind a daemon that is away."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._queue = DeliveryQueue(home, TIMEOUT_SECONDS)
        self._activity: str | None = None

    def send(self, envelope: Envelope | None) -> None:
        if not (envelope and envelope.vitals and (checkup := envelope.vitals.checkup)):
            return
        with contextlib.suppress(StepwatchError, OSError):
            if envelope.vitals.ending:
                deliver_one(self._home, envelope, TIMEOUT_SECONDS)
            elif daemon_url():
                self._queue.add_urgent(envelope.process, envelope, save=False)
                self._queue.deliver_all()
            else:
                self._queue.forget_taken()
                if self._queue.is_empty or checkup.activity != self._activity:
                    # Cleared first, so that a report which the disk refuses is tried again.
                    self._activity = None
                    self._queue.add_urgent(envelope.process, envelope)
                    self._activity = checkup.activity


def main(folder: Path) -> None:
    # A scheduler signals every process of a job, and this one has yet to tell what that did to the others.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    home, directory = Home.current(), StatusDir(folder)
    # A second try, for a read that met a write.
    if not (status := directory.status() or directory.status()):
        return
    watchdog, reports, looked_at = Watchdog(directory, status, Host()), ReportSender(home), time.monotonic()
    if sys.platform != "win32":
        # Slurm suspends a job with this, and SIGSTOP two seconds later.
        signal.signal(signal.SIGTSTP, lambda *_: _announce_suspension(watchdog, reports))
    while not watchdog.has_finished:
        before, looked_at = looked_at, time.monotonic()
        reports.send(watchdog.look(min(looked_at - before, LONGEST_TICK)))
        time.sleep(0 if watchdog.has_finished else LOOK_SECONDS)
    sweep(home)


def _announce_suspension(watchdog: Watchdog, reports: ReportSender) -> None:
    reports.send(watchdog.suspended())
    # Until SIGSTOP comes, another report would take that back.
    time.sleep(5)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
