"""Links to the dashboard that are printed for its owner."""

from __future__ import annotations

import contextlib
from typing import TextIO

from stepwatch.access import signed_links
from stepwatch.home.paths import Home
from stepwatch.transport import services


def printed_link(home: Home, incident: str, stream: TextIO | None = None) -> str | None:
    """Only where `stream` is a terminal does it let a browser in: logs get shared.

    A training process names no stream, since an experiment tracker in it may upload what goes to the terminal.
    """
    dashboard = services.find(home, "dashboard")
    if dashboard is None:
        return None
    kind: signed_links.Kind | None = "terminal" if stream and is_terminal(stream) else None
    return link(dashboard, services.incident_path(incident), kind)


def link(dashboard: services.Address, path: str, kind: signed_links.Kind | None) -> str:
    if kind is None or dashboard.token is None:
        return dashboard.url + path
    return f"{dashboard.url}{path or '/'}{'&' if '?' in path else '?'}token={signed_links.issue(dashboard.token, kind)}"


def is_terminal(stream: TextIO) -> bool:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return stream.isatty()
    return False
