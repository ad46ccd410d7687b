"""ReLU layers whose units have stopped firing."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stepwatch.probe.capture.models import Models
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.habits.warner import Warner
from stepwatch.probe.sampling.autograd_graph import GraphSample
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.loop import dead_units

DEAD_SHARE = 0.9
LOOKS_AT_DEAD_UNITS = 6
LEAST_ROWS = 128


@dataclass
class _Units:
    most_active: float = 0
    fired: NDArray[np.bool_] | None = None
    looks: int = 0
    rows: int = 0


class DeadUnits:
    def __init__(self, warner: Warner, models: Models) -> None:
        self._warner, self._models = warner, models
        self._units: dict[str, _Units] = {}

    def judge(self, graph: GraphSample, step: LiveStep) -> None:
        state = self._models.named_state(in_use=True) if graph.relus else {}
        owners = {id(tensor): name.rpartition(".")[0] for name, tensor in state.items()}
        firing: dict[str, tuple[NDArray[np.bool_], int]] = {}
        for weight, reading, rows in graph.relus:
            if (name := owners.get(id(weight))) and reading.ready and reading.finite and len(reading.values) >= 8:
                fired, seen = firing.get(name, (np.zeros(len(reading.values), bool), 0))
                firing[name] = (
                    (fired | (reading.values > 0), seen + rows) if len(fired) == len(reading.values) else (fired, seen)
                )
        for name, (fired, rows) in firing.items():
            units = self._units.setdefault(f"{step.job} {name} {len(fired)}", _Units())
            units.most_active = max(units.most_active, float(fired.mean()))
            units.fired = fired if units.fired is None else units.fired | fired
            units.looks, units.rows = units.looks + 1, units.rows + rows
            alive = float(units.fired.mean())
            if alive > 1 - DEAD_SHARE:
                units.fired, units.looks, units.rows = None, 0, 0
            elif (
                units.looks >= self._warner.needed(dead_units.RULE, LOOKS_AT_DEAD_UNITS)
                and units.rows >= LEAST_ROWS
                and units.most_active > 2.5 * alive
            ):
                summary = f"{1 - alive:.0%} of the ReLU units after {name} were 0 for the last {units.rows:,} rows"
                self._warner.warn(Finding(dead_units.RULE, summary, module=name), step)
