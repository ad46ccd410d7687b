"""Explains a loss that has leapt and stayed high: whether the weights are the cause, and what changed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.models import parameters_of
from stepwatch.probe.diagnosis.explain.spike import Height, Leap
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.faults.check import Check
from stepwatch.probe.faults.context import FaultContext
from stepwatch.probe.faults.spikes.episode import Episode, raised
from stepwatch.probe.runtime import trees
from stepwatch.probe.sampling.sample import some_weights
from stepwatch.probe.stats.transfers import Norms
from stepwatch.rules.loop.loss_spike import RULE
from stepwatch.text.explanation import rounded

_LARGER_UPDATES = 3
_LARGER_FACTOR = 10
_MEND_THE_SCHEDULE = "check the schedule, and go back to a checkpoint from before the leap"
_MEND_THE_STATE = "go back to a checkpoint from before the leap, then lower the learning rate or clip the gradients"


class WeightValues(NamedTuple):
    """A few thousand of the weights, as they were at one step."""

    step: int
    values: Tensor | None

    @classmethod
    def of(cls, check: Check) -> WeightValues:
        return cls(check.step.number, some_weights(check.parameters))

    def moved_since(self, earlier: WeightValues) -> float:
        """As a share of their norm then. It waits for the device."""
        now, then = self.values, earlier.values
        if now is None or then is None or now.shape != then.shape:
            return math.nan
        return float((now.cpu() - then.cpu()).double().norm() / then.cpu().norm())


class _Code(NamedTuple):
    """What made the loss."""

    lines: list[object]
    factors: list[float]
    """The plain numbers that it multiplied by, such as the weight of a term."""

    @classmethod
    def of(cls, check: Check) -> _Code:
        calls = [call for call in check.tape.calls if call.grad_enabled]
        products = (call for call in calls if "mul" in call.name)
        arguments = (leaf for call in products for _, leaf in trees.leaves(call.args))
        return cls([call.site for call in calls], [abs(each) for each in arguments if type(each) in (int, float)])

    def differs_from(self, earlier: _Code) -> bool:
        # Mixup's factor may leap in any step, but stays below 1.
        pairs = zip(earlier.factors, self.factors, strict=False)
        return self.lines != earlier.lines or any(now >= max(_LARGER_FACTOR * then, 1) for then, now in pairs)


class Reference(NamedTuple):
    """An ordinary step, to compare a harmed model with."""

    step: int
    batch: Batch | None
    height: Height
    code: _Code
    parameters: list[int]
    weights: Norms
    values: WeightValues
    earlier_values: WeightValues | None

    @classmethod
    def of(cls, context: FaultContext, check: Check, height: Height, earlier: Reference | None) -> Reference:
        batch, weights = next(iter(check.step.batches), None), context.readings.norms(check.parameters)
        parameters, values = [*map(id, check.parameters)], WeightValues.of(check)
        earlier_values = earlier.values if earlier and earlier.parameters == parameters else None
        return cls(check.step.number, batch, height, _Code.of(check), parameters, weights, values, earlier_values)

    def has_other_code_than(self, check: Check) -> bool:
        return _Code.of(check).differs_from(self.code)


class _Growth(NamedTuple):
    """Of the parameter whose norm has grown most."""

    key: int
    before: float
    after: float
    typical: float
    """A parameter's norm, before."""

    @classmethod
    def since(cls, reference: Reference, context: FaultContext, check: Check) -> _Growth | None:
        if not (reference.parameters and reference.parameters == [*map(id, check.parameters)]):
            return None
        now = context.readings.norms(check.parameters)
        context.readings.resolve(wait=True)
        norms = zip(reference.parameters, reference.weights.each().tolist(), now.each().tolist(), strict=True)
        typical = reference.weights.total() / math.sqrt(len(reference.parameters))
        return cls(*max(norms, key=lambda each: each[2] - each[1]), typical)

    @property
    def is_large(self) -> bool:
        return self.after > max(2 * self.before, self.typical)


def explain(
    context: FaultContext,
    check: Check,
    leap: Leap,
    episode: Episode,
    reference: Reference,
    loss_on: Callable[[Batch], float],
) -> Finding | None:
    """None where a new layer, another loss function or other data may have raised the loss with no harm done."""
    held = (parameter for optimizer in context.models.optimizers_in_use() for parameter in parameters_of(optimizer))
    present = [*context.models.named_state().values(), *held, *check.tape.all_loose_parameters()]
    if not {*map(id, present)}.issuperset(reference.parameters):
        return None
    if reference.has_other_code_than(check) and not episode.rate_has_jumped:
        return None
    growth = _Growth.since(reference, context, check)
    # A term that is switched on inside a module raises the loss at once, and with the weights much as they were.
    if not (episode.rate_has_jumped or episode.has_climbed or (growth and growth.is_large)):
        return None
    summary = (
        f"the loss leapt at step {episode.began}, from about {rounded(leap.base)} to as much as "
        f"{rounded(max(episode.losses))}, and is still about {rounded(episode.latest_loss)}"
    )
    finding = Finding(RULE, summary, _MEND_THE_STATE, site=check.site, spike=leap.record)
    then, again = reference.height, loss_on(reference.batch) if reference.batch else math.nan
    if again > max(raised(leap.level), leap.level.times(then.loss, 2)):
        finding.evidence.append(
            f"no sample of this batch is to blame: the batch of step {reference.step} had a loss of "
            f"{rounded(then.loss)}, and with the present weights it has {rounded(again)}"
        )
    elif again <= raised(leap.level) or not (episode.rate_has_jumped or episode.has_climbed):
        return None
    if episode.rate_has_jumped:
        finding.summary += f"; the learning rate rose from {episode.rate_before:.3g} to {episode.rate:.3g}"
        finding.fix = _MEND_THE_SCHEDULE
    largest = rounded(max(height.norm for height in episode.heights))
    finding.evidence.append(
        f"the gradient norm reached {largest}; at step {reference.step} it was {rounded(then.norm)}"
    )
    if growth:
        _compare_the_updates(check, reference, finding)
        _name_the_layer(context, growth, reference, finding)
    return finding


def _compare_the_updates(check: Check, reference: Reference, finding: Finding) -> None:
    if (first := reference.earlier_values) is None:
        return
    then, now = reference.values, WeightValues.of(check)
    usual, moved = then.moved_since(first), now.moved_since(then)
    if math.inf > moved > _LARGER_UPDATES * usual * max((now.step - then.step) / (then.step - first.step), 1):
        finding.evidence.append(
            f"the updates grew: from step {then.step} to {now.step} the weights moved by {rounded(moved)} times "
            f"their norm, and from step {first.step} to {then.step} by {rounded(usual)} times"
        )


def _name_the_layer(context: FaultContext, growth: _Growth, reference: Reference, finding: Finding) -> None:
    names = {id(tensor): name for name, tensor in context.models.named_state().items()}
    key, before, after, _ = growth
    if key in names and after > 1.5 * before:
        finding.module = names[key].rpartition(".")[0] or None
        finding.evidence.append(
            f"the weights that grew most since step {reference.step} are {names[key]}: "
            f"their norm went from {rounded(before)} to {rounded(after)}"
        )
