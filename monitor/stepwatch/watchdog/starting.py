"""Starts a watchdog where no daemon on this host will be one."""

from __future__ import annotations

import contextlib

from stepwatch.home.paths import Home
from stepwatch.transport import services
from stepwatch.watchdog.status_dir import StatusDir


def start_watchdog(home: Home, directory: StatusDir, during: services.During = contextlib.nullcontext) -> None:
    with contextlib.suppress(OSError):
        services.start_detached(home, "witness", ["-m", "stepwatch.watchdog", str(directory.folder)], during)
