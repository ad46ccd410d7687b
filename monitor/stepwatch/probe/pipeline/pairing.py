"""Finds a loss that compares the model's output for one loader's samples with another loader's, in another order."""

from __future__ import annotations

from collections.abc import Iterator

from stepwatch.probe.capture.functions import nature_of
from stepwatch.probe.capture.tape import Call, Outside, maker_of, outside_uses
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.loop.pipeline_facts import UnpairedTargets


def unpaired_targets(step: LiveStep) -> Iterator[UnpairedTargets]:
    """A batch with several fields has its own labels, so it is no mere half of the data."""
    if len(step.batches) != 2 or any(len(batch.names) != 1 for batch in step.batches):
        return
    first, second = step.batches
    orders = [(batch.loader_indices(), batch.indices()) for batch in step.batches]
    if not all(own and theirs and own != theirs for own, theirs in zip(*orders, strict=True)):
        return
    if first.origin.dataset.length != second.origin.dataset.length:
        return
    calls = step.tape.all_calls()
    for call in filter(_is_a_loss, step.tape.calls):
        targets = maker_of(call.operands[1], calls, _copies)
        inputs = {each.batch for each in outside_uses(calls, call.operands[:1]) if each.batch}
        if isinstance(targets, Outside) and len(inputs) == 1 and {*inputs, targets.batch} == {first, second}:
            yield UnpairedTargets(call.site)
            return


def _is_a_loss(call: Call) -> bool:
    """A loss of the script's own may be one between two distributions."""
    callee = call.callee()
    is_a_function = call.training is None and callee and (nature_of(callee).is_loss or call.name == "nll_loss")
    is_a_module = isinstance(callee, torch_compat.Loss) and type(callee).__module__.startswith("torch.")
    return len(call.operands) >= 2 and bool(is_a_function or is_a_module)


def _copies(call: Call) -> bool:
    return call.training is None and nature_of(call.callee()).copies
