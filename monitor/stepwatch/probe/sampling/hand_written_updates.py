"""In a loop with no optimizer, one parameter's values show when it is updated and when its gradient is cleared."""

from __future__ import annotations

import math
import operator
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from stepwatch.probe.runtime import sites
from stepwatch.probe.stats.transfers import Reading, Readings
from stepwatch.rules.loop.facts import BY_HAND, Update

WATCHED_PASSES = 100
"""A loop that forgets to clear its gradients does so from the start."""
_SAMPLED_VALUES = 64
_LEAST_COSINE = 0.99


class _Pass(NamedTuple):
    weights: Reading | None
    gradient_before: Reading | None
    gradient_after: Reading | None


class HandWrittenUpdates:
    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        self.is_watching = False
        self._key = 0
        """The parameter's id. Torch refuses to swap one that has a weak reference."""
        self._before: Reading | None = None
        self._passes: deque[_Pass] = deque()
        self._seen = self._updates = 0
        self._is_stale = False
        """An update has used the gradient, and nothing has cleared it since."""

    def before_backward(self, parameters: Sequence[Tensor]) -> None:
        parameter, self.is_watching = self._watched(parameters), False
        self._before = None if parameter is None else self._sample(parameter.grad)

    def after_backward(self, parameters: Sequence[Tensor]) -> Update | None:
        """Returns an update that has used stale gradients. On a device it is known a pass later."""
        self._seen += 1
        if self._seen > WATCHED_PASSES or not parameters:
            return None
        if (parameter := self._watched(parameters)) is None:
            parameter, self._is_stale = max(parameters, key=Tensor.numel), False
            self._passes.clear()
        self._key, self.is_watching, passes = id(parameter), True, self._passes
        passes.append(_Pass(self._sample(parameter), self._before, self._sample(parameter.grad)))
        if len(passes) < 2 or not all(reading.ready for reading in passes[1] if reading):
            return None
        earlier, later = passes.popleft(), passes[0]
        was_updated, was_stale = _has_followed_its_gradient(earlier, later), self._is_stale
        left = _values(later.gradient_before)
        self._is_stale = (was_stale or was_updated) and any(left) and left == _values(earlier.gradient_after)
        self._updates += was_updated
        if not (was_updated and was_stale and (site := sites.here())):
            return None
        return Update(
            optimizer=BY_HAND,
            key=-1,
            number=self._updates,
            site=site,
            reused_gradients=True,
            has_had_gradients=True,
            is_first_of_step=True,
            rate=None,
            highest_rate=0,
        )

    def _watched(self, parameters: Sequence[Tensor]) -> Tensor | None:
        return next((parameter for parameter in parameters if id(parameter) == self._key), None)

    def _sample(self, tensor: Tensor | None) -> Reading | None:
        return None if tensor is None else self._readings.sample(tensor, _SAMPLED_VALUES)


def _has_followed_its_gradient(earlier: _Pass, later: _Pass) -> bool:
    """A teacher's weights change too, as a moving average, and its gradients need no clearing."""
    before, after, gradient = map(_values, (earlier.weights, later.weights, earlier.gradient_after))
    if not len(before) == len(after) == len(gradient):
        return False
    fall = [*map(operator.sub, before, after)]
    return sum(map(operator.mul, fall, gradient)) > _LEAST_COSINE * math.hypot(*fall) * math.hypot(*gradient)


def _values(reading: Reading | None) -> list[float]:
    return reading.numbers if reading else []
