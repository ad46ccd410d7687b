"""One norm over hundreds of small host tensors. Joining those of a shape costs a quarter of a norm for each."""

from __future__ import annotations

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stepwatch.probe.runtime import torch_compat

LEAST_TENSORS = 48
LEAST_JOINED = 4
JOINED_ELEMENTS = 2**17
"""So that a copy stays in the processor's cache."""
SIGHTS_BEFORE_A_PLAN = 3
MOST_PLANS = 8


class _Plan(NamedTuple):
    groups: list[Callable[[Sequence[Tensor]], tuple[Tensor, ...]]]
    apart: list[int]


class SmallNorms:
    """A plan holds only positions. On other tensors than it was made for, it gives the right norm or an error."""

    def __init__(self) -> None:
        self._plans: dict[int, _Plan | None] = {}
        self._sights: Counter[int] = Counter()

    def total(self, tensors: Sequence[Tensor]) -> float | None:
        """None where there is no quick way."""
        count = len(tensors)
        if count not in self._plans and len(self._plans) < MOST_PLANS:
            self._sights[count] += 1
            if self._sights[count] >= SIGHTS_BEFORE_A_PLAN:
                self._plans[count] = _plan_for(tensors)
        if (plan := self._plans.get(count)) is None:
            return None
        try:
            norms = [torch.linalg.vector_norm(torch.cat(pick(tensors))) for pick in plan.groups]
            norms += torch_compat.foreach_norm([*map(tensors.__getitem__, plan.apart)]) if plan.apart else ()
        except RuntimeError:
            self._plans[count] = None
            return None
        return math.hypot(*map(Tensor.item, norms))


def _plan_for(tensors: Sequence[Tensor]) -> _Plan | None:
    alike, groups = defaultdict(list), []
    for position, tensor in enumerate(tensors):
        if tensor.dtype not in (torch.float32, torch.float64) or not torch_compat.is_cpu(tensor):
            return None
        if tensor.layout is torch.strided and tensor.dim() and tensor.numel():
            alike[tensor.shape].append(position)
    for shape, positions in alike.items():
        if (most := JOINED_ELEMENTS // shape.numel()) >= LEAST_JOINED:
            chunks = (positions[first : first + most] for first in range(0, len(positions), most))
            groups += [chunk for chunk in chunks if len(chunk) >= LEAST_JOINED]
    apart = sorted(set(range(len(tensors))).difference(*groups))
    return _Plan([operator.itemgetter(*group) for group in groups], apart) if groups else None
