"""A request to stop a run is a file in the home, where only the home's owner and its daemon can write."""

from __future__ import annotations

import contextlib
from pathlib import Path

from stepwatch.home.paths import Home, write_private
from stepwatch.schema.records import Run


def put(home: Home, run: Run) -> None:
    write_private(_path(home.prepare(), run), b"")


def has_come(home: Home, run: Run) -> bool:
    with contextlib.suppress(OSError):
        return _path(home, run).exists()
    return False


def _path(home: Home, run: Run) -> Path:
    # A job that continues the run later has another attempt's number, and so is not stopped.
    return home.replies / f"{run.id}-stop-{run.attempt}"
