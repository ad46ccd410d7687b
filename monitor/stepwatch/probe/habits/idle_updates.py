"""Updates that are made and cannot change a weight."""

from __future__ import annotations

import weakref

from torch.optim import Optimizer

from stepwatch.probe.capture.models import parameters_of
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.habits.warner import Warner
from stepwatch.probe.runtime import sites
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.loop import frozen_parameter
from stepwatch.text.explanation import number

UPDATES_WITHOUT_GRADIENTS = 20
UPDATES_WITHOUT_A_RATE = 200
"""A schedule may pass through 0, or rest there for an epoch."""
LEAST_RATE = 1e-14


class IdleUpdates:
    def __init__(self, warner: Warner) -> None:
        self._warner = warner
        self._has_had_gradients = False
        self._have_had_a_rate: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._epoch_without_a_rate: int | None = None
        self._without_gradients = self._without_a_rate = 0

    def after_update(self, optimizer: Optimizer, step: LiveStep) -> None:
        if not self._has_had_gradients:
            self._judge_gradients(optimizer, step)
        rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
        if type(rate) is float and rate < LEAST_RATE and _has_no_rate(optimizer):
            if optimizer in self._have_had_a_rate and not self._warner.has_warned(frozen_parameter.RULE):
                self._judge_rate(rate, step)
        else:
            self._without_a_rate = 0
            if optimizer not in self._have_had_a_rate:
                self._have_had_a_rate.add(optimizer)

    def _judge_gradients(self, optimizer: Optimizer, step: LiveStep) -> None:
        # Another library's optimizer, or a hook, may clear the gradients once it has used them.
        is_plain = type(optimizer).__module__.startswith("torch.optim") and not any(optimizer.state.values())
        self._has_had_gradients = not is_plain or any(p.grad is not None for p in parameters_of(optimizer))
        self._without_gradients += not (self._has_had_gradients or step.updated)
        if self._without_gradients == self._warner.needed(frozen_parameter.RULE, UPDATES_WITHOUT_GRADIENTS):
            self._warn(
                f"{type(optimizer).__name__} found no gradient in any of its first {self._without_gradients} updates",
                "call zero_grad() before backward(), not after it, and build the optimizer after the model is final",
                step,
            )

    def _judge_rate(self, rate: float, step: LiveStep) -> None:
        self._without_a_rate += 1
        if self._without_a_rate == 1:
            self._epoch_without_a_rate = step.epoch
        has_lasted = self._without_a_rate >= self._warner.needed(frozen_parameter.RULE, UPDATES_WITHOUT_A_RATE)
        if has_lasted and (step.epoch is None or step.epoch != self._epoch_without_a_rate):
            self._warn(
                f"the learning rate has decayed to {number(rate)}: the last {self._without_a_rate} updates were idle",
                "a scheduler that counts epochs must be stepped once an epoch; otherwise lengthen the schedule",
                step,
            )

    def _warn(self, summary: str, fix: str, step: LiveStep) -> None:
        self._warner.warn(Finding(frozen_parameter.RULE, summary, fix, site=sites.here()), step)


def _has_no_rate(optimizer: Optimizer) -> bool:
    return all(type(group.get("lr")) is float and group["lr"] < LEAST_RATE for group in optimizer.param_groups)
