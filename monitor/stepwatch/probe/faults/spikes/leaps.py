"""How far a loss, a gradient norm or a buffer has to go to be taken for a spike, given what else speaks for one."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor, nn

from stepwatch.probe.capture.tape import Call
from stepwatch.probe.diagnosis.blame.outliers import Outlier
from stepwatch.probe.diagnosis.explain.spike import Height, Leap
from stepwatch.probe.faults.check import Check
from stepwatch.probe.stats.levels import Level
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.text.explanation import rounded

TIMES_FOR_A_BUFFER = 100
ABSURD_WIDTHS = 100
BEYOND_A_REWARD = 300
"""Before the first reward a run has shown nothing of its scale, and one of 1,000 in a batch of 32 is usual."""


def leap_in(check: Check, height: Height, loss: Level, norm: Level, outlier: Outlier | None) -> Leap | None:
    """A converged model makes rare mistakes that are huge beside its usual loss, so the run's start counts too."""
    labels = check.step.labels
    # A squared error's tail is far longer than a cross-entropy's.
    has_a_long_tail = not (labels and labels.classes)
    loss_limit = max(loss.limit(has_a_long_tail=has_a_long_tail), loss.start * (1.5 if has_a_long_tail else 0.25))
    in_loss = height.loss > loss_limit
    in_norm = height.norm > max(norm.limit(), 10 * norm.start) and norm.exceeds(height.norm, 20)
    leaps = Leap("loss", height.loss, loss, loss.top), Leap("gradient norm", height.norm, norm, norm.top)
    if outlier:
        # Batch norm damps even an absurd value.
        in_loss |= (
            loss.exceeds(height.loss, 1 if outlier.distance > ABSURD_WIDTHS else 3) and height.loss > loss.start / 4
        )
        in_norm |= norm.exceeds(height.norm, 5) and height.norm > norm.start
    elif _makes_its_own_data(check):
        in_loss &= is_enormous(leaps[0], 10_000) and height.loss > BEYOND_A_REWARD**2
        in_norm &= is_enormous(leaps[1], 1000) and height.norm > 10 * BEYOND_A_REWARD
    elif not norm.is_established:
        in_loss, in_norm = in_loss and is_enormous(leaps[0]), in_norm and is_enormous(leaps[1])
    return leaps[0] if in_loss else leaps[1] if in_norm else None


def leap_of_a_buffer(step: LiveStep, outlier: Outlier) -> str | None:
    """Words for the largest. Batch norm hides an outlier from the loss, and keeps it in its running statistics."""
    peaks = []
    for model in step.models_with_buffers():
        buffers = model.buffers()
        for path, copy in step.saved_buffers(model).items():
            if path in buffers and buffers[path].numel() and copy.numel():
                peaks.append((_peak(buffers[path]), _peak(copy), model.label(path)))
    # A quantiser's running range takes only a hundredth of the value.
    times = TIMES_FOR_A_BUFFER / 10 if outlier.distance > ABSURD_WIDTHS else TIMES_FOR_A_BUFFER
    leaps = [(now, before, name) for now, before, name in peaks if 0 < times * before < now < math.inf]
    if not leaps:
        return None
    now, before, name = max(leaps)
    return f"buffer {name} leapt to {rounded(now)} from {rounded(before)}"


def _peak(tensor: Tensor) -> float:
    return float(tensor.detach().abs().max())


def is_enormous(leap: Leap, times_the_start: float = 100) -> bool:
    """Such a leap is reported even where no sample can be proved to have caused it."""
    return leap.level.exceeds(leap.value, 1000) and leap.value > times_the_start * leap.level.start


def _makes_its_own_data(check: Check) -> bool:
    """As in reinforcement learning, where a rare reward is a huge surprise and the very thing to learn from."""
    calls = () if check.step.batches else check.tape.all_calls()
    return any(call.training is not None and not call.grad_enabled for call in calls) or _has_a_fixed_target(
        check, calls
    )


def _has_a_fixed_target(check: Check, calls: Sequence[Call]) -> bool:
    """A target network may be frozen, or its result detached. A frozen backbone's result passes the head first."""
    wanted, models, is_fixed = {*check.goal.tensors}, 0, False
    for call in reversed(calls):
        if wanted.isdisjoint(call.results or ()):
            continue
        module = call.callee()
        trains = {weight.requires_grad for weight in module.parameters()} if isinstance(module, nn.Module) else set()
        models, is_fixed = models + bool(trains), is_fixed or trains == {False} or call.name == "detach"
        wanted.update(() if trains else call.operands)
    return is_fixed and models > 1
