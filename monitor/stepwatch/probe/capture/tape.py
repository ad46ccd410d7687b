"""The record from which a step can be run again: its top-level calls, and how tensors flowed between them.

Results are remembered by number and never held, so the record keeps no activation or graph alive.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from stepwatch.probe.capture.budget import Budget, Kept, is_tiny, size_of
from stepwatch.probe.runtime.randomness import RandomState
from stepwatch.probe.runtime.sites import Site

MOST_CALLS = 4096
MOST_HELD_BYTES = 32 * 2**20
next_number = itertools.count().__next__


class Outside:
    """A tensor that the recorded calls did not make: a batch field, a weight or a leftover of an earlier step."""

    __slots__ = ("_kept", "original", "requires_grad")

    def __init__(self, original: Callable[[], Tensor | None], requires_grad: bool, kept: Kept | None = None) -> None:
        self.original, self.requires_grad, self._kept = original, requires_grad, kept

    def get(self) -> Tensor | None:
        tensor = self.original()
        return self._kept.get() if tensor is None and self._kept else tensor

    @property
    def is_as_first_seen(self) -> bool:
        """True where only a copy is left, which lacks whatever the step then wrote into the tensor."""
        return self._kept is not None and self._kept.is_copy and self.original() is None


Operand = int | Outside


class Call(Struct, eq=False):
    callee: Callable[[], Callable[..., Any] | None]
    arguments: Any
    operands: list[Operand]
    site: Site | None
    grad_enabled: bool
    autocast: dict[str, torch.dtype]
    random: RandomState | None
    first_node: int
    """The number of the first autograd node that the call may have made."""
    training: bool | None = None
    """A module's mode; None for a function."""
    in_place: bool = False
    results: list[int] | None = None
    """None when the call has not returned."""


class Tape:
    def __init__(self, earlier: Tape | None = None) -> None:
        """A graph built on the `earlier` tape may still be differentiated on this one."""
        self.calls: list[Call] = []
        self.is_full = False
        self.earlier = earlier
        if earlier:
            earlier.earlier = None
        self.last_scalar: tuple[int, Tensor] | None = None
        """The newest one-element result that has a graph: the loss, if backward never comes."""
        self._known: dict[int, tuple[Callable[[], Tensor | None], Operand]] = {}
        self._parameters: list[Outside] = []
        self._held_bytes = 0

    def add(self, call: Call) -> None:
        self.calls.append(call)
        self.is_full = len(self.calls) >= MOST_CALLS

    def all_calls(self) -> list[Call]:
        return [*self.earlier.calls, *self.calls] if self.earlier else self.calls

    def loose_parameters(self) -> list[Tensor]:
        """Trainable tensors that were used outside any module."""
        return [tensor for outside in self._parameters if (tensor := outside.original()) is not None]

    def all_loose_parameters(self) -> list[Tensor]:
        if not (self._parameters or (self.earlier and self.earlier._parameters)):
            return []
        return self.loose_parameters() + (self.earlier.loose_parameters() if self.earlier else [])

    def number_of(self, tensor: Tensor) -> int | None:
        """The number under which a recorded call returned this tensor."""
        known = self._known.get(id(tensor))
        if known and known[0]() is tensor and isinstance(known[1], int):
            return known[1]
        return self.earlier.number_of(tensor) if self.earlier and tensor.requires_grad else None

    def operand(self, tensor: Tensor, budget: Budget) -> Operand:
        known = self._known.get(id(tensor))
        if known and known[0]() is tensor:
            return known[1]
        if tensor.requires_grad and (number := self.number_of(tensor)) is not None:
            return number
        room = MOST_HELD_BYTES - self._held_bytes
        if isinstance(tensor, torch.nn.Parameter) or (tensor.grad_fn is None and is_tiny(tensor)):
            size = 0 if torch.nn.parameter.is_lazy(tensor) else size_of(tensor)
            # A held tensor gets no weak reference, with which torch would refuse to swap a parameter.
            outside = Outside((lambda: tensor) if size <= room else weakref.ref(tensor), tensor.requires_grad)
        else:
            kept, size = budget.keep(tensor, room)
            outside = Outside(kept.original, tensor.requires_grad, kept)
        self._held_bytes += size if size <= room else 0
        self._known[id(tensor)] = (outside.original, outside)
        if tensor.requires_grad and tensor.grad_fn is None:
            self._parameters.append(outside)
        return outside

    def forget(self, tensor: Tensor) -> None:
        self._known.pop(id(tensor), None)

    def returned(self, call: Call, results: list[Tensor]) -> None:
        call.results = []
        for tensor in results:
            number = next_number()
            call.results.append(number)
            if type(tensor) is Tensor or not isinstance(tensor, torch.nn.Parameter):
                self._known[id(tensor)] = (weakref.ref(tensor), number)
                if tensor.grad_fn is not None and tensor.numel() == 1:
                    self.last_scalar = (number, tensor.detach())
