"""Finds a tensor of an earlier batch that stands in for a field of each new one, as after a slip in a name."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from stepwatch.probe.capture.batches import Batch, Marks
from stepwatch.probe.capture.tape import Call, Operand, Outside
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.torch_compat import is_cpu
from stepwatch.probe.stats.transfers import readable, subsample
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.loop.pipeline_facts import StaleTensor

STEPS_OF_A_PASS = 12
MOST_LOOKS = 400
Uses = dict[Outside, Call]
"""Each tensor that calls were given and did not make, with the first of them."""


class _Sight(NamedTuple):
    tensor: weakref.ref[Tensor]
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
        for tensor, call, field in itertools.islice(found, 1):
            values = readable(batch.fields[field]) if batch.kept else None
            unused = repr(subsample(values, 256).tolist()) if values is not None and is_cpu(values) else ""
            is_again = latest and latest.tensor() is tensor and step.number - latest.step <= 1
            # A field that is the same in each batch, such as a grid, may well be taken from the first.
            in_a_row = latest.in_a_row + 1 if latest and is_again and latest.unused != unused else 1
            self._latest = _Sight(weakref.ref(tensor), step.number, unused, in_a_row)
            yield StaleTensor(call.site, field, bool(step.backwards), in_a_row)

    def _in_training(self, step: LiveStep, batch: Batch) -> Iterator[tuple[Tensor, Call, str]]:
        """A step that uses nothing of its batch may be fitting a single one on purpose."""
        calls, loss = step.tape.all_calls(), step.tape.last_scalar
        uses = _uses(calls, [call for call in calls if call.training is not None], loss[:1] if loss else ())
        used = {outside.position for outside in uses if outside.batch is batch}
        for tensor, call in self._stale(uses, batch) if used else ():
            for position, shape in enumerate(batch.shapes):
                if position not in used and shape is not None and shape.numel() == tensor.numel():
                    yield tensor, call, batch.names[position]

    def _in_evaluation(self, step: LiveStep, batch: Batch) -> Iterator[tuple[Tensor, Call, str]]:
        """Its loose code is not recorded, so only what modules are given is known."""
        modules = [(call, callee) for call in step.tape.calls if isinstance(callee := call.callee(), nn.Module)]
        models = [call for call, module in modules if next(module.parameters(), None) is not None]
        inputs = _uses(step.tape.calls, [call for call in models if not isinstance(call.callee(), torch_compat.Loss)])
        if len(stale := [*self._stale(inputs, batch)]) == len(inputs):
            for tensor, call in stale:
                for name, shape in zip(batch.names, batch.shapes, strict=True):
                    if shape and shape[1:].numel() == tensor.shape[1:].numel():
                        yield tensor, call, name
        losses = (call for call, module in modules if isinstance(module, torch_compat.Loss))
        targets = {target: call for call in losses for target in call.operands[1:2] if isinstance(target, Outside)}
        for tensor, call in self._stale(targets, batch):
            if tensor.shape in batch.shapes[1:]:
                yield tensor, call, batch.names[batch.shapes.index(tensor.shape, 1)]

    def _stale(self, uses: Uses, batch: Batch) -> Iterator[tuple[Tensor, Call]]:
        """Those that some loader has given, but not with this batch."""
        for outside, call in uses.items():
            tensor = outside.original()
            if tensor is None or not tensor.dim() or torch_compat.is_nested(tensor):
                continue
            if self._marks.has(tensor) and batch not in self._marks.of([tensor]):
                yield tensor, call


def _uses(calls: list[Call], ends: list[Call], results: Iterable[int] = ()) -> Uses:
    """What leads to these calls and results, apart from weights."""
    wanted: set[Operand] = {*results}
    uses: Uses = {}
    last = {*ends}
    for call in reversed(calls):
        if call in last or not wanted.isdisjoint(call.results or ()):
            wanted.update(call.operands)
            uses.update((each, call) for each in call.operands if isinstance(each, Outside) and not each.requires_grad)
    return uses
