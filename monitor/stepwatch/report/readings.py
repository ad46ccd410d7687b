"""One topic of a run: in stretches to draw, and each quantity's last value to print."""

from __future__ import annotations

from typing import Protocol

import msgspec

from stepwatch.schema.summaries import Series, Stretch, Topic, Window


class Source(Protocol):
    def series(self, run: str, topic: Topic, window: Window) -> Series: ...


class Readings:
    def __init__(self, client: Source, run: str, topic: Topic, window: Window) -> None:
        self._client, self._run, self._topic, self._window = client, run, topic, window
        self._closer: dict[Window, Series] = {}
        self.series = client.series(run, topic, window)

    def last(self, name: str) -> Stretch:
        """The last step at which `name` was read. It is several steps only where the daemon has thinned them."""
        stretch = _last(self.series, name)
        assert stretch
        while stretch.first < stretch.last:
            closer = _last(self._within(stretch), name)
            if closer is None or closer.last - closer.first >= stretch.last - stretch.first:
                break
            stretch = closer
        return stretch

    def per_update(self, name: str) -> str:
        """Under accumulation, the quantity that a script would log: the update's, and not each batch's."""
        return f"update_{name}" if f"update_{name}" in self.series.names else name

    def _within(self, stretch: Stretch) -> Series:
        window = msgspec.structs.replace(self._window, first=stretch.first, last=min(stretch.last, self._window.last))
        # Most quantities end in the same stretch.
        if window not in self._closer:
            self._closer[window] = self._client.series(self._run, self._topic, window)
        return self._closer[window]


def _last(series: Series, name: str) -> Stretch | None:
    return next((stretch for stretch in reversed(series.stretches) if name in stretch.values), None)
