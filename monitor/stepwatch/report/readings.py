"""One topic of a run: in stretches to draw, and each quantity's last value to print."""

from __future__ import annotations

import math
from typing import Protocol

import msgspec

from stepwatch.schema.summaries import Series, Stretch, Topic, Trial, Window

MOST_METRICS = 12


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


def final_values(source: Source, run: str, trial: Trial | None = None) -> dict[str, float]:
    """The last update's loss, the mean loss of the last validation pass, and each metric's last value."""
    window = Window(first=trial.first_step, last=trial.last_step, most=64) if trial else Window(most=64)
    validation = msgspec.structs.replace(window, phase="eval")
    found: dict[str, Stretch] = {}
    values: dict[str, float] = {}
    for label, own in (("last training loss", window), ("mean loss of the validation batches", validation)):
        readings = Readings(source, run, "curves", own)
        if (name := readings.per_update("loss")) in readings.series.names:
            values[label] = _mean(readings.last(name), name)
    for own in (window, validation):
        readings = Readings(source, run, "metrics", own)
        for name in readings.series.names[:MOST_METRICS]:
            if (last := readings.last(name)).last >= found.setdefault(name, last).last:
                values[name] = _mean(last, name)
    return values


def _mean(stretch: Stretch, name: str) -> float:
    spread = stretch.values[name]
    return math.nan if spread.nan else math.inf if spread.inf else spread.mean


def _last(series: Series, name: str) -> Stretch | None:
    return next((stretch for stretch in reversed(series.stretches) if name in stretch.values), None)
