"""Gradients that pile up from one update to the next."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.habits.warner import Warner
from stepwatch.probe.runtime import sites, torch_compat
from stepwatch.probe.stats.transfers import Norms, Readings
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.loop import gradients_not_cleared

STEPS_IN_A_ROW = 10
MOST_IDLE_PASSES = 16
"""After this many backward passes that leave it alone, a gradient belongs to a model that has done training."""


@dataclass
class _Leftover:
    """A gradient that an update has used, and that nothing is known to have cleared since."""

    parameter: weakref.ref[Tensor]
    gradient: weakref.ref[Tensor]
    streak: int = 0
    before_backward: Norms | None = None
    version: int = 0
    idle_passes: int = 0
    was_added_to: bool = False
    """By a backward pass. Gradients that are copied in, as for master weights, need no clearing."""


class Uncleared:
    def __init__(self, warner: Warner, readings: Readings) -> None:
        self._warner, self._readings = warner, readings
        self.leftovers: dict[int, _Leftover] = {}
        self._just_cleared: set[int] = set()
        """The optimizers whose zero_grad has run since their last update. A module's may cover only a part."""

    def cleared(self, owner: Optimizer | nn.Module) -> None:
        if isinstance(owner, Optimizer):
            self._just_cleared.add(id(owner))
            self.leftovers.pop(id(owner), None)
        else:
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
            leftover.version = torch_compat.version(gradient)
            if leftover.before_backward is None or (
                leftover.before_backward.ready and leftover.before_backward.total()
            ):
                # `grad.data.zero_()` leaves no trace but the values.
                leftover.before_backward = self._readings.norms([gradient])

    def after_backward(self) -> None:
        for leftover in self.leftovers.values():
            if (gradient := leftover.gradient()) is not None:
                has_changed = torch_compat.version(gradient) != leftover.version
                leftover.was_added_to |= has_changed
                leftover.idle_passes = 0 if has_changed else leftover.idle_passes + 1

    def after_update(self, optimizer: Optimizer, step: LiveStep) -> None:
        if id(optimizer) in self._just_cleared:
            self._just_cleared.remove(id(optimizer))
            return
        parameter = next((p for p in reversed(optimizer.param_groups[-1]["params"]) if p.grad is not None), None)
        before = self.leftovers.pop(id(optimizer), None)
        if parameter is None or parameter.grad is None or self._warner.has_warned(gradients_not_cleared.RULE):
            return
        norms = before.before_backward if before and before.was_added_to else None
        streak = before.streak + 1 if before and norms and norms.ready and norms.total() > 0 else 0
        self.leftovers[id(optimizer)] = _Leftover(weakref.ref(parameter), weakref.ref(parameter.grad), streak)
        if streak >= self._warner.needed(gradients_not_cleared.RULE, STEPS_IN_A_ROW):
            summary = (
                f"the last {streak} updates by {type(optimizer).__name__} each used the sum of all gradients so far"
            )
            self._warner.warn(Finding(gradients_not_cleared.RULE, summary, site=sites.here()), step)
