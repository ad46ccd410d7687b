"""Starts a witness where no daemon on this host will be one."""

from __future__ import annotations

import contextlib

from stepwatch import services
from stepwatch.deaths.box import Box
from stepwatch.home import Home


def summon_witness(home: Home, box: Box) -> None:
    with contextlib.suppress(OSError):
        services.start_detached(home, "witness", ["-m", "stepwatch.deaths", str(box.folder)])
