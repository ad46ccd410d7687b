"""The daemon as the witness of the processes on its own host.

It goes by the boxes in its home, never by an envelope: a client cannot make it read a file or signal a process.
"""

from __future__ import annotations

import logging
from pathlib import Path

from stepwatch.home.paths import Home
from stepwatch.schema.records import Envelope
from stepwatch.watchdog import status_dir
from stepwatch.watchdog.machine import Host
from stepwatch.watchdog.watchdog import Witness

SWEEP_SECONDS = 300

log = logging.getLogger(__name__)


class Neighbours:
    def __init__(self, home: Home, host: Host) -> None:
        self._home, self._host = home, host
        self._witnesses: dict[Path, Witness] = {}
        self._done_with: set[Path] = set()
        self._since_sweep = 0.0

    def look(self, seconds: float) -> list[Envelope]:
        boxes = {found.folder: found for found in status_dir.boxes_here(self._home)}
        self._done_with &= boxes.keys()
        for folder in boxes.keys() - self._witnesses.keys() - self._done_with:
            if status := boxes[folder].status():
                self._witnesses[folder] = Witness(boxes[folder], status, self._host)
        envelopes = []
        # Oldest first: a process that makes itself a new box ends in the old one and lives in the new.
        for folder, witness in list(self._witnesses.items()):
            try:
                if not witness.status.has_own_witness and (envelope := witness.look(seconds)):
                    envelopes.append(envelope)
            except Exception:
                log.exception("process %d can no longer be followed, except by its heartbeats", witness.status.pid)
                witness.has_finished = True
            if witness.has_finished or witness.status.has_own_witness:
                self._done_with.add(folder)
                del self._witnesses[folder]
        self._since_sweep += seconds
        if self._since_sweep > SWEEP_SECONDS:
            self._since_sweep = 0
            status_dir.sweep(self._home)
        return envelopes
