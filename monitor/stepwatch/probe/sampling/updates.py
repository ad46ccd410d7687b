"""Notices the updates that are out of the ordinary, for the loop rules."""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.probe.capture.models import parameters_of
from stepwatch.probe.runtime import sites, torch_compat
from stepwatch.probe.stats.transfers import Norms, Readings
from stepwatch.rules.loop.facts import TINY_RATE, Update

MOST_IDLE_PASSES = 16
"""After this many backward passes that leave it alone, a gradient belongs to a model that has done training."""


@dataclass(slots=True)
class _Optimizer:
    reference: weakref.ref[Optimizer]
    key: int
    updates: int = 0
    highest_rate: float = 0


@dataclass
class _Leftover:
    """A gradient that an update has used, and that nothing is known to have cleared since."""

    parameter: weakref.ref[Tensor]
    gradient: weakref.ref[Tensor]
    before_backward: Norms | None = None
    version: int = 0
    idle_passes: int = 0
    was_added_to: bool = False
    """By a backward pass. Gradients that are copied in, as for master weights, need no clearing."""


class UpdateWatch:
    def __init__(self, readings: Readings) -> None:
        self._readings, self._keys = readings, itertools.count()
        self._optimizers: dict[int, _Optimizer] = {}
        self.leftovers: dict[int, _Leftover] = {}
        self._has_had_gradients = False

    def cleared(self, owner: Optimizer | nn.Module) -> None:
        self.leftovers.pop(id(owner), None)
        if isinstance(owner, nn.Module):
            for leftover in self.leftovers.values():
                if leftover.before_backward and any(p is leftover.parameter() for p in owner.parameters()):
                    leftover.before_backward = None

    def before_backward(self) -> None:
        for optimizer, leftover in list(self.leftovers.items()):
            parameter, gradient = leftover.parameter(), leftover.gradient()
            is_idle = leftover.idle_passes > MOST_IDLE_PASSES
            if is_idle or parameter is None or gradient is None or parameter.grad is not gradient:
                del self.leftovers[optimizer]
                continue
            leftover.version, norms = torch_compat.version(gradient), leftover.before_backward
            if norms is None or (norms.ready and norms.total()):
                # `grad.data.zero_()` leaves no trace but the values.
                leftover.before_backward = self._readings.norms([gradient])

    def after_backward(self) -> None:
        for leftover in self.leftovers.values():
            if (gradient := leftover.gradient()) is not None:
                has_changed = torch_compat.version(gradient) != leftover.version
                leftover.was_added_to |= has_changed
                leftover.idle_passes = 0 if has_changed else leftover.idle_passes + 1

    def after_update(self, optimizer: Optimizer, was_cleared: bool, is_first_of_step: bool) -> Update | None:
        """`was_cleared` says that its own zero_grad has run since its last update. A module's may cover only a part."""
        rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
        known = self._optimizers.get(id(optimizer)) or self._add(optimizer)
        known.updates += 1
        has_reused = not was_cleared and self._has_reused(optimizer)
        if not self._has_had_gradients:
            # Another library's optimizer, or a hook, may clear the gradients once it has used them.
            is_plain = type(optimizer).__module__.startswith("torch.optim") and not any(optimizer.state.values())
            self._has_had_gradients = not is_plain or any(p.grad is not None for p in parameters_of(optimizer))
        highest = rate if isinstance(rate, float) else None
        if highest is not None and highest < TINY_RATE:
            rates = [group.get("lr") for group in optimizer.param_groups]
            highest = max(rates) if all(isinstance(each, float) for each in rates) else None  # type: ignore[type-var]
        if highest is not None and highest > known.highest_rate:
            known.highest_rate = highest
        if self._has_had_gradients and not has_reused and (highest is None or highest >= TINY_RATE):
            return None
        return Update(
            optimizer=type(optimizer).__name__,
            key=known.key,
            number=known.updates,
            site=sites.here(),
            reused_gradients=has_reused,
            has_had_gradients=self._has_had_gradients,
            is_first_of_step=is_first_of_step,
            rate=highest,
            highest_rate=known.highest_rate,
            is_scheduled_alone=len(self._optimizers) == 1 and any("initial_lr" in g for g in optimizer.param_groups),
        )

    def _add(self, optimizer: Optimizer) -> _Optimizer:
        key, known = id(optimizer), self._optimizers
        known[key] = _Optimizer(weakref.ref(optimizer, lambda _: known.pop(key, None)), next(self._keys))
        return known[key]

    def _has_reused(self, optimizer: Optimizer) -> bool:
        before = self.leftovers.pop(id(optimizer), None)
        parameter = next((p for p in reversed(optimizer.param_groups[-1]["params"]) if p.grad is not None), None)
        if parameter is None or parameter.grad is None:
            return False
        self.leftovers[id(optimizer)] = _Leftover(weakref.ref(parameter), weakref.ref(parameter.grad))
        norms = before.before_backward if before and before.was_added_to else None
        return bool(norms and norms.ready and norms.total() > 0)
