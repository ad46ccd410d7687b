"""The daemon as the watchdog of the processes on its own host.

It goes by its home's status directories, never by an envelope: no client can make it read a file or signal a process.
"""

from __future__ import annotations

import logging
from pathlib import Path

from stepwatch.home.paths import Home
from stepwatch.schema.records import Envelope
from stepwatch.watchdog import status_dir
from stepwatch.watchdog.machine import Host
from stepwatch.watchdog.watchdog import Watchdog

SWEEP_SECONDS = 300

log = logging.getLogger(__name__)


class LocalWatchdogs:
    def __init__(self, home: Home, host: Host) -> None:
        self._home, self._host = home, host
        self._watchdogs: dict[Path, Watchdog] = {}
        self._done_with: set[Path] = set()
        self._since_sweep = 0.0

    def look(self, seconds: float) -> list[Envelope]:
        directories = {found.folder: found for found in status_dir.status_dirs_here(self._home)}
        self._done_with &= directories.keys()
        for folder in directories.keys() - self._watchdogs.keys() - self._done_with:
            if status := directories[folder].status():
                self._watchdogs[folder] = Watchdog(directories[folder], status, self._host)
        envelopes = []
        # Oldest first: a process that makes itself a new status directory ends in the old one and lives in the new.
        for folder, watchdog in list(self._watchdogs.items()):
            try:
                if not watchdog.status.has_own_watchdog and (envelope := watchdog.look(seconds)):
                    envelopes.append(envelope)
            except Exception:
                log.exception("process %d can no longer be followed, except by its heartbeats", watchdog.status.pid)
                watchdog.has_finished = True
            if watchdog.has_finished or watchdog.status.has_own_watchdog:
                self._done_with.add(folder)
                del self._watchdogs[folder]
        self._since_sweep += seconds
        if self._since_sweep > SWEEP_SECONDS:
            self._since_sweep = 0
            status_dir.sweep(self._home)
        return envelopes
