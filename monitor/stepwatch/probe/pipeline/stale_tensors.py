"""Finds a tensor of an earlier batch that stands in for a field of each new one, as after a slip in a name."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from stepwatch.probe.capture.batches import Batch, Marks
from stepwatch.probe.capture.tape import Call, Outside, outside_uses
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.torch_compat import is_cpu
from stepwatch.probe.stats.transfers import readable, subsample
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.loop.pipeline_facts import StaleTensor

STEPS_OF_A_PASS = 12
MOST_LOOKS = 400


class _Old(NamedTuple):
    tensor: Tensor
    call: Call
    field: int

    def fits(self, batch: Batch) -> bool:
        """Whether its rows are like those of the batch's own field. The last batch of a pass may have had fewer."""
        shape = batch.shapes[self.field] if self.field < len(batch.kept) else None
        is_plain = shape and not torch_compat.is_nested(self.tensor)
        return bool(shape and is_plain and shape[1:].numel() == self.tensor.shape[1:].numel())


class _Sight(NamedTuple):
    tensor: weakref.ref[Tensor]
    version: int
    step: int
    unused: str
    """Some values of the field that it has stood in for."""
    in_a_row: int


class StaleTensors:
    def __init__(self, marks: Marks) -> None:
        self._marks, self.looks_left = marks, MOST_LOOKS
        self._pass = self._serial = -1
        self._steps_of_the_pass = 0
        self._latest: _Sight | None = None

    def step_ended(self, step: LiveStep) -> Iterator[StaleTensor]:
        batch = max(step.batches, key=lambda each: each.serial, default=None)
        if not (batch and batch.source and self.looks_left):
            return
        is_new, self._serial = batch.serial > self._serial, batch.serial
        self._steps_of_the_pass = self._steps_of_the_pass + 1 if batch.source.serial == self._pass else 1
        self._pass, (latest, self._latest) = batch.source.serial, (self._latest, None)
        self.looks_left -= len(step.batches) > 1 or self._steps_of_the_pass <= STEPS_OF_A_PASS
        if self._steps_of_the_pass > STEPS_OF_A_PASS or not is_new or step.failed:
            return
        found = self._in_training(step, batch) if step.backwards else self._in_evaluation(step, batch)
        for tensor, call, field in itertools.islice((each for each in found if each.fits(batch)), 1):
            values, version = readable(batch.tensor(field)), torch_compat.version(tensor)
            unused = repr(subsample(values, 256).tolist()) if values is not None and is_cpu(values) else ""
            # The script may refill the tensor, and a field that never changes may well be taken from the first batch.
            is_again = latest and latest.tensor() is tensor and latest.version == version and latest.unused != unused
            in_a_row = latest.in_a_row + 1 if latest and is_again and step.number - latest.step <= 1 else 1
            self._latest = _Sight(weakref.ref(tensor), version, step.number, unused, in_a_row)
            yield StaleTensor(call.site, batch.names[field], bool(step.backwards), in_a_row)

    def _in_training(self, step: LiveStep, batch: Batch) -> list[_Old]:
        """A step that uses nothing of its batch may be fitting a single one on purpose."""
        calls, loss = step.tape.all_calls(), step.tape.last_scalar
        uses = outside_uses(calls, loss[:1] if loss else (), {call for call in calls if call.training is not None})
        used, old = {outside.position for outside in uses if outside.batch is batch}, self._old(uses, batch)
        # With an old and a new input, it is a fixed batch beside the loader's, such as a support set.
        return old if used and used.isdisjoint(each.field for each in old) else []

    def _in_evaluation(self, step: LiveStep, batch: Batch) -> list[_Old]:
        """Its loose code is not recorded, so only what modules are given is known."""
        modules = [(call, callee) for call in step.tape.calls if isinstance(callee := call.callee(), nn.Module)]
        losses = [call for call, module in modules if isinstance(module, torch_compat.Loss)]
        models = [call for call, module in modules if next(module.parameters(), None) is not None]
        inputs = outside_uses(step.tape.calls, (), {*models} - {*losses})
        old = self._old(inputs, batch)
        if old:
            return old if len(old) == len(inputs) else []
        return self._old({o: call for call in losses for o in call.operands[1:2] if isinstance(o, Outside)}, batch)

    def _old(self, uses: dict[Outside, Call], batch: Batch) -> list[_Old]:
        """The fields of other batches, and their copies."""
        tensors = ((tensor, call) for outside, call in uses.items() if (tensor := outside.original()) is not None)
        others = ((tensor, call) for tensor, call in tensors if batch not in self._marks.of([tensor]))
        return [_Old(each, call, at) for each, call in others if (at := self._marks.field_of(each)) is not None]
