"""Tells an evaluation from a dry run, as for counting FLOPs or an export, whose input may come from `torch.empty`."""

from __future__ import annotations

from stepwatch.probe.capture.tape import Call, Outside
from stepwatch.probe.faults.context import FaultContext
from stepwatch.probe.step.live_step import LiveStep

MOST_ROWS = 2
_COMPARED = 256
FEWEST_OF_A_DATASET = 3
"""After so many such calls with different inputs, the script is going through its data one sample at a time."""


class DryRuns:
    """One is a call on a row or two that no loader gave, in a script that trains from a loader or has not trained."""

    def __init__(self, context: FaultContext) -> None:
        self._context = context
        self._after_step, self._inputs = 0, set[object]()

    def made_the_output(self, step: LiveStep, call: Call) -> bool:
        if (trained := self._context.tracker.trained_last) and not trained.batches:
            return False
        given = call.operands[0] if call.operands else None
        tensor = given.get() if isinstance(given, Outside) and given.batch is None else None
        if tensor is None or tensor.is_nested or tensor.is_sparse or not tensor.dim() or len(tensor) > MOST_ROWS:
            return False
        if step.batches:
            # The step of an evaluation's last batch lasts until the next fetch.
            is_later = call is not next((each for each in step.tape.calls if each.training is not None), None)
            return is_later and len(tensor) != step.batches[0].size
        # A dry run that is repeated has the same input each time.
        self._note(step, repr(tensor.reshape(-1)[:_COMPARED].tolist()))
        return len(self._inputs) <= FEWEST_OF_A_DATASET

    def note_passed(self, step: LiveStep) -> None:
        """An evaluation whose output has no NaN."""
        if not step.batches:
            self._note(step, len(self._inputs))

    def _note(self, step: LiveStep, inputs: object) -> None:
        if self._after_step != step.number:
            self._after_step, self._inputs = step.number, set()
        if len(self._inputs) <= FEWEST_OF_A_DATASET:
            self._inputs.add(inputs)
