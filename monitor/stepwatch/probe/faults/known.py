"""The faults that have been reported, for as long as they explain further bad values."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch import Tensor

from stepwatch.probe.capture.models import Model
from stepwatch.probe.stats.transfers import has_nonfinite
from stepwatch.rules.faults import nonfinite_state
from stepwatch.schema.records import Incident


class KnownFaults:
    def __init__(self) -> None:
        self.cause: Incident | None = None
        """It explains bad values, from its report until a step is clean again."""
        self.latest: Incident | None = None
        self.ruined: dict[str, Callable[[], Tensor | None]] = {}
        """Weights, buffers and optimizer state that are known to be bad."""

    def note(self, incident: Incident, *, lasts: bool) -> None:
        self.latest = incident
        if lasts:
            self.cause = incident

    def explains_the_weights(self, step: int) -> bool:
        """An evaluation after that step may have found them spoilt already."""
        latest = self.latest
        return bool(self.cause or (latest and (latest.rule, latest.step) == (nonfinite_state.RULE.name, step)))

    def end_cause(self) -> None:
        self.cause = None

    def forget(self) -> None:
        """So that the next fault is diagnosed, however many have come before."""
        self.cause = self.latest = None

    def add_ruined(self, name: str, tensor: Tensor) -> None:
        self.ruined[name] = weakref.ref(tensor)

    def add_ruined_buffer(self, model: Model, path: str) -> None:
        """A module may put a new tensor in its place on every step."""
        owner = weakref.ref(model)
        self.ruined[model.label(path)] = lambda: found.buffers().get(path) if (found := owner()) else None

    def forget_mended(self) -> None:
        """As after a checkpoint has been loaded. It waits for the device."""
        self.ruined = {n: get for n, get in self.ruined.items() if (t := get()) is not None and has_nonfinite(t)}
