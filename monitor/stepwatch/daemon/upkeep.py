"""Applies the home's limits, and removes runs with their files."""

from __future__ import annotations

import logging
import threading

from stepwatch.cleanup import tidying
from stepwatch.daemon.ingest.intake import Intake
from stepwatch.daemon.storage import retention
from stepwatch.daemon.storage.store import Store
from stepwatch.home.paths import Home
from stepwatch.settings import load_limits

log = logging.getLogger(__name__)


class Upkeep:
    def __init__(self, home: Home, store: Store, intake: Intake) -> None:
        self._home, self._store, self._intake = home, store, intake
        self._lock, self._was_within = threading.Lock(), True

    def tidy(self) -> dict[str, int]:
        """The sizes afterwards. With limits that cannot be read it raises, and deletes nothing."""
        with self._lock:
            limits = load_limits(self._home)
            tidying.tidy_files(self._home, limits)
            is_within = retention.tidy(self._store, limits.history_mb * 1e6)
            if self._was_within and not is_within:
                log.warning(
                    "the database exceeds history_mb with nothing left to downsample; see `stepwatch prune --help`"
                )
            self._was_within = is_within
        return {
            "history_bytes": retention.used_bytes(self._store),
            "snapshot_bytes": tidying.snapshot_bytes(self._home),
        }

    def remove_run(self, run: str) -> None:
        # The files first: on a full disk, that makes room for the transaction.
        tidying.remove_run_files(self._home, run, [incident.id for incident in self._store.incidents_of(run)])
        self._intake.remove_run(run, lambda: retention.remove_run(self._store, run))
