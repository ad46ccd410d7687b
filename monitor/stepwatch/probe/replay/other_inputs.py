"""Swaps in the targets of a step with no loader: the tensors that it uses and has not made itself."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from stepwatch.probe.capture.tape import Tape, next_number
from stepwatch.probe.diagnosis.tracing.other_inputs import name_of_callee
from stepwatch.probe.snapshot.reading import Contents


class OtherInputs:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self.unused = [*contents.manifest.other_inputs]
        self._began_at: int | None = None
        self._seen: dict[int, Tensor] = {}

    def begin(self, swapped_in: Sequence[Tensor]) -> None:
        """The model is being called with the saved batch."""
        self._began_at, self._seen = next_number(), {id(tensor): tensor for tensor in swapped_in}

    def swap_in(self, callee: object, tensors: Sequence[Tensor], tape: Tape) -> None:
        for tensor in tensors if self.unused else ():
            if self._began_at is None or tensor.requires_grad or id(tensor) in self._seen:
                continue
            self._seen[id(tensor)] = tensor
            if (number := tape.number_of(tensor)) is None or number < self._began_at:
                self._swap(name_of_callee(callee), tensor, tape)

    def _swap(self, function: str, tensor: Tensor, tape: Tape) -> None:
        for entry in sorted(self.unused, key=lambda entry: entry.function != function):
            saved = self._contents.batches[entry.key]
            # The batch may have had another size, and an edit may have changed the function.
            fits = saved.shape == tensor.shape or (entry.function == function and saved.dim() == tensor.dim())
            if fits and saved.dtype == tensor.dtype:
                # Not a write into its memory, which may be the script's whole dataset.
                tensor.data = saved.to(tensor.device, copy=True)
                # Running its recorded op again would give the old values.
                tape.forget(tensor)
                self.unused.remove(entry)
                return
