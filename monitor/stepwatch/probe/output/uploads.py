"""Sends snapshots to a daemon that has another home, on a thread of their own so that heartbeats go on."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import deque
from pathlib import Path

from stepwatch.cleanup import tidying
from stepwatch.errors import StepwatchError
from stepwatch.home import spool
from stepwatch.home.paths import Home, daemon_url
from stepwatch.probe.runtime.background import OwnThread
from stepwatch.probe.runtime.containment import contained
from stepwatch.settings import load_limits
from stepwatch.transport import forwarder
from stepwatch.transport.client import Client


class Uploads:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._known: set[str] = set()
        self.notes: deque[Path] = deque()
        self._thread: OwnThread | None = None

    def add(self, incident: str) -> None:
        """Noted on disk, so that the courier can finish what this process does not."""
        if daemon_url() and incident not in self._known:
            self._known.add(incident)
            with contextlib.suppress(OSError):
                if (self._home.snapshots / incident).is_dir():
                    self.notes.append(spool.put_snapshot(self._home, incident))

    def start(self, client: Client, notes: list[Path]) -> None:
        """Upload those of the notes whose incidents the daemon has by now."""
        if notes and not (self._thread and self._thread.is_alive()):
            arguments = (dataclasses.replace(client, connection=None), notes)
            self._thread = OwnThread(self._work, *arguments)
            if not self._thread.start():
                self._work(*arguments)

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _work(self, client: Client, notes: list[Path]) -> None:
        with contained("uploading a snapshot"), contextlib.suppress(StepwatchError):
            for note in notes:
                if note in self.notes:
                    forwarder.upload(client, self._home, note)
                    self.notes.remove(note)
            # This home has no daemon to keep its snapshots within their quota.
            tidying.tidy_files(self._home, load_limits(self._home))
