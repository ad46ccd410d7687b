"""Keeps the weights as they are where taking the gradients away does not do so."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.probe.capture.models import parameters_of
from stepwatch.probe.faults.weight_copy import WeightCopy
from stepwatch.probe.faults.withheld_gradients import zero_gradients

_SCALED_BY_THE_RATE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD)
_BY_HAND = "the script updates its weights with no torch optimizer, or in compiled code"


def disable_own_step(optimizer: Optimizer, /, *args: object, **kwargs: object) -> None:
    """An optimizer that is not torch's may fail on a missing gradient, or move the weights without one."""
    kind: Any = type(optimizer)
    if not kind.step.__module__.startswith(("torch.", "stepwatch.")):

        def step(self: Optimizer, closure: object = None, *args: object, **kwargs: object) -> object:
            with torch.enable_grad():
                return closure() if callable(closure) else None

        kind.step = step


def make_state(optimizer: Optimizer) -> None:
    """As its first update would, since a script may read it. With no gradient and no rate, no weight moves."""
    parameters = [each for each in parameters_of(optimizer) if each.grad is not None]
    if optimizer.state or type(optimizer) not in _SCALED_BY_THE_RATE:
        return
    # With an epsilon that is 0, or rounds to it, Adam would divide 0 by 0.
    if any(group.get("eps") == 0 for group in optimizer.param_groups) or any(p.dtype is torch.half for p in parameters):
        return
    twin = copy.copy(optimizer)
    twin.param_groups = [group | {"lr": 0.0} for group in optimizer.param_groups]
    zero_gradients(parameters)
    with torch.no_grad():
        # Beneath the hooks, which would take it for an update.
        inspect.unwrap(type(twin).step)(twin)


class FrozenWeights:
    """No hook runs before a hand-written update, so it is undone when its step has ended."""

    def __init__(self, most_bytes: float, note: Callable[[str], None]) -> None:
        self._most_bytes, self._note = most_bytes, note
        self._copy: WeightCopy | None = None
        self._copied: list[int] = []

    def undo_update(self, weights: Sequence[Tensor]) -> None:
        if self._copy and self._copy.restore():
            self._note(f"{_BY_HAND}, so the check put them back after each step but the first")
        if self._copied != (ids := [*map(id, weights)]):
            self._copy, self._copied = WeightCopy(weights, self._most_bytes), ids
        elif self._copy and not self._copy.is_whole:
            self._note(f"if {_BY_HAND}, they have changed during the check: they could not be copied")

    def release(self) -> None:
        self._copy, self._copied = None, []
