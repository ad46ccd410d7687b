"""What this process tells the daemon about being alive."""

from __future__ import annotations

import os

from stepwatch.home import Home
from stepwatch.probe.probe import Probe
from stepwatch.probe.sender import Sender
from stepwatch.records import RunStatus
from stepwatch.vitals import Vitals


class Pulse:
    def __init__(self, home: Home, sender: Sender, probe: Probe) -> None:
        self._home, self._sender, self._probe = home, sender, probe

    @property
    def was_terminated(self) -> bool:
        """Whether SIGTERM has arrived, whoever handled it."""
        return False

    def start(self) -> None:
        self._sender.vitals = lambda: Vitals(pid=os.getpid())

    def stop(self, outcome: RunStatus = "finished") -> None:
        """The process stops being watched. Also called in a forked child, which must leave the parent's files alone."""
        self._sender.vitals = lambda: None
