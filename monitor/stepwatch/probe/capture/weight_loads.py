"""Counts how often the script has put other weights into a model that it trains, as for the next trial or client."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from stepwatch.probe.capture.models import Models, parameters_of
from stepwatch.probe.stats.transfers import readable, subsample

_VALUES_COMPARED = 64


class WeightLoads:
    """The loads between two backward passes count as one, or as none if the last puts the weights back."""

    def __init__(self) -> None:
        self._earlier, self._tick = 0, -1
        self._before: dict[int, Any] = {}
        self._changed: set[int] = set()

    @property
    def count(self) -> int:
        return self._earlier + bool(self._changed)

    def before_load(self, module: nn.Module, models: Models) -> None:
        if models.tick != self._tick:
            self._earlier, self._tick, self._before, self._changed = self.count, models.tick, {}, set()
        # No optimizer updates a target network.
        trained = {id(each) for optimizer in models.optimizers() for each in parameters_of(optimizer)}
        own = [each for each in nn.Module.parameters(module) if id(each) in trained and each.requires_grad]
        if own and id(own[-1]) not in self._before:
            self._before[id(own[-1])] = _some_values(own[-1])

    def after_load(self, module: nn.Module) -> None:
        for each in nn.Module.parameters(module) if self._before else ():
            if id(each) in self._before:
                (self._changed.discard if _some_values(each) == self._before[id(each)] else self._changed.add)(id(each))


def _some_values(parameter: Tensor) -> Any:
    values = readable(parameter)
    return None if values is None else subsample(values, _VALUES_COMPARED).tolist()
