"""Links to the dashboard that are printed for its owner."""

from __future__ import annotations

import contextlib
import sys
from typing import TextIO

from stepwatch import passes, services
from stepwatch.home import Home


def printed_link(home: Home, incident: str, stream: TextIO | None = None) -> str | None:
    """For printing on `stream`, by default stderr. Only on a terminal does it let a browser in: logs get shared."""
    dashboard = services.find(home, "dashboard")
    if dashboard is None:
        return None
    kind: passes.Kind | None = "terminal" if is_terminal(stream or sys.stderr) else None
    return link(dashboard, services.incident_path(incident), kind)


def link(dashboard: services.Address, path: str, kind: passes.Kind | None) -> str:
    if kind is None or dashboard.token is None:
        return dashboard.url + path
    return f"{dashboard.url}{path or '/'}{'&' if '?' in path else '?'}token={passes.issue(dashboard.token, kind)}"


def is_terminal(stream: TextIO) -> bool:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return stream.isatty()
    return False
