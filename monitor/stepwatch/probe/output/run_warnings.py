"""The warnings of a run, this process's and the daemon's, and the batches that the daemon's still want."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator

from stepwatch.access import links
from stepwatch.home.paths import Home
from stepwatch.schema.records import Incident
from stepwatch.text.explanation import explain, say


class RunWarnings:
    """Any thread may call its methods."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._ids: dict[str, None] = {}
        self.requests: deque[Incident] = deque()
        """The daemon's warnings that want a batch, which only a training thread may save."""

    def ids(self) -> list[str]:
        """The oldest first."""
        return list(self._ids)

    def add_own(self, warning: Incident) -> None:
        self._ids[warning.id] = None

    def show(self, warnings: Iterable[Incident]) -> None:
        """Those that the daemon has answered with."""
        for warning in warnings:
            self._ids[warning.id] = None
            self.requests.append(warning)
            say(explain(warning, links.printed_link(self._home, warning.id)))

    def take_requests(self) -> Iterator[Incident]:
        with contextlib.suppress(IndexError):
            while True:
                yield self.requests.popleft()
