"""Starts a witness where no daemon on this host will be one."""

from __future__ import annotations

import contextlib

from stepwatch.home.paths import Home
from stepwatch.transport import services
from stepwatch.watchdog.status_dir import Box


def summon_witness(home: Home, box: Box) -> None:
    with contextlib.suppress(OSError):
        services.start_detached(home, "witness", ["-m", "stepwatch.watchdog", str(box.folder)])
