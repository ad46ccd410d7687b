"""The record from which a step can be run again: its top-level calls, and how tensors flowed between them.

Results are remembered by number and never held, so the record keeps no activation or graph alive.
"""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from msgspec import Struct, field
from torch import Tensor
from torch.nn import Parameter

from stepwatch.probe.capture import casts
from stepwatch.probe.capture.batches import Batch, Marks
from stepwatch.probe.capture.budget import Budget, Kept, is_tiny, size_of
from stepwatch.probe.runtime import randomness, torch_compat, trees
from stepwatch.probe.runtime.accelerators import other_kinds
from stepwatch.probe.runtime.randomness import RandomState
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.runtime.torch_compat import any_autocast_enabled, cuda_has_started, next_node_number

MOST_CALLS = 4096
MOST_HELD_BYTES = 32 * 2**20
next_number = itertools.count().__next__


class Outside(Struct, eq=False):
    """A tensor that the recorded calls did not make: a batch field, a weight or a leftover of an earlier step."""

    original: Callable[[], Tensor | None]
    requires_grad: bool
    kept: Kept | None = None
    batch: Batch | None = None
    """The batch that has kept it, as its field at `position`."""
    position: int = 0
    is_rewritten: bool = False
    """The script has written to it since an earlier step used it."""

    def get(self) -> Tensor | None:
        if (tensor := self.original()) is not None:
            return tensor
        return self.batch.kept_tensor(self.position) if self.batch else self.kept.get() if self.kept else None

    @property
    def is_as_first_seen(self) -> bool:
        """True where only a copy is left, which lacks whatever the step then wrote into the tensor."""
        is_copy = self.batch.is_copied(self.position) if self.batch else bool(self.kept and self.kept.is_copy)
        return is_copy and self.original() is None


Operand = int | Outside


class Call(Struct, eq=False):
    target: Any
    """A model is referred to weakly, since it must stay free to go."""
    args: Any
    """A skeleton of the arguments; None where they are just the operands."""
    kwargs: dict[str, Any]
    operands: list[Operand]
    site: Site | None
    grad_enabled: bool
    autocast: dict[str, torch.dtype] | None
    random: RandomState | None
    first_node: int
    """The number of the first autograd node that the call may have made."""
    training: bool | None
    """A module's mode; None for a function."""
    in_place: bool
    results: list[int] | None = None
    """None when the call has not returned."""

    def callee(self) -> Callable[..., Any] | None:
        found: Callable[..., Any] | None = self.target() if type(self.target) is weakref.ref else self.target
        return found

    @property
    def name(self) -> str:
        """Of a function. A module has none."""
        return str(getattr(self.callee(), "__name__", ""))

    def arguments(self, tensors: list[Tensor]) -> tuple[Sequence[Any], dict[str, Any]]:
        joined: tuple[Any, Any] = (tensors, self.kwargs) if self.args is None else trees.join(self.args, tensors)
        return joined


def call_of_node(number: int, calls: Sequence[Call]) -> Call | None:
    """The last to begin before the autograd node with this number was made."""
    return next((call for call in reversed(calls) if call.first_node <= number), None)


def maker_of(
    operand: Operand | None, calls: Sequence[Call], passes_on: Callable[[Call], bool]
) -> Call | Operand | None:
    """The call that has made it, or the outside tensor that it is, behind calls that pass their first operand on."""
    for call in reversed(calls):
        if operand in (call.results or ()):
            if not (call.operands and passes_on(call)):
                return call
            operand = call.operands[0]
    return operand


def calls_behind(calls: Sequence[Call], wanted: Iterable[object], ends: Collection[Call] = ()) -> Iterator[Call]:
    """Those that lead to these results and calls, the latest first."""
    operands = {*wanted}
    for call in reversed(calls):
        if call in ends or not operands.isdisjoint(call.results or ()):
            operands.update(call.operands)
            yield call


def outside_uses(calls: Sequence[Call], wanted: Iterable[Operand], ends: Collection[Call] = ()) -> dict[Outside, Call]:
    """The tensors that lead to these results and calls, apart from weights. Each with the first call that uses it."""
    uses = ((each, call) for call in calls_behind(calls, wanted, ends) for each in call.operands)
    return {each: call for each, call in uses if isinstance(each, Outside) and not each.requires_grad}


class Tape(Struct, eq=False):
    earlier: Tape | None = None
    """A graph built on that one may still be differentiated on this one."""
    calls: list[Call] = field(default_factory=list)
    parameters: list[Outside] = field(default_factory=list)
    is_full: bool = False
    last_scalar: tuple[int, Tensor] | None = None
    """The newest one-element result that has a graph: the loss, if backward never comes."""
    _known: dict[int, tuple[Callable[[], Tensor | None], Operand]] = field(default_factory=dict)
    _beneath: dict[int, tuple[Callable[[], Tensor | None], int]] = field(default_factory=dict)
    """A subclass's result is a view of a plain tensor, which outlives it in a cast."""
    _by_node: dict[tuple[int, int], int] = field(default_factory=dict)
    """The number of each result that has a graph, by its autograd node's and its place among that node's."""
    _held_bytes: int = 0

    @property
    def room(self) -> int:
        """For tensors that it holds, in bytes."""
        return MOST_HELD_BYTES - self._held_bytes

    def continued(self) -> Tape:
        self.earlier = None
        return Tape(self)

    def as_it_is(self) -> Tape:
        """For a look that may come some steps later, when this one has let go of the one before it."""
        return copy.copy(self) if self.earlier else self

    def record(
        self,
        target: Any,
        skeleton: Any,
        kwargs: dict[str, Any],
        tensors: Sequence[Tensor],
        site: Site | None,
        marks: Marks,
        budget: Budget,
        is_random: bool = True,
        training: bool | None = None,
        in_place: bool = False,
        random: randomness.RandomState | None = None,
    ) -> Call:
        """Unless it is given the state of all generators, a random call keeps that of torch's."""
        operands: list[Operand] = []
        for tensor in tensors:
            if (known := self._known.get(id(tensor))) and known[0]() is tensor:
                operands.append(known[1])
            elif (
                (mark := marks.by_id.get(id(tensor)))
                and mark[2] is not None
                and mark[0]() is tensor
                and (batch := mark[1]())
            ):
                operands.append(outside := Outside(mark[0], tensor.requires_grad, None, batch, mark[2]))
                if outside.requires_grad and tensor.is_leaf:
                    self.parameters.append(outside)
                self._known[id(tensor)] = (mark[0], outside)
            elif mark and self.earlier and (number := self.earlier.number_to_remake(tensor)) is not None:
                # A prefetcher has made it from the batch during the step before.
                operands.append(number)
            else:
                operands.append(self.operand(tensor, budget))
        if is_random and random is None:
            has_devices = cuda_has_started() or other_kinds
            random = randomness.torch_state() if has_devices else {"torch": torch.default_generator.get_state()}
        call = Call(
            target,
            skeleton,
            kwargs if skeleton is None else {},
            operands,
            site,
            torch.is_grad_enabled(),
            torch_compat.autocast_state() if any_autocast_enabled() else None,
            random,
            next_node_number(),
            training,
            in_place,
        )
        self.calls.append(call)
        if len(self.calls) >= MOST_CALLS:
            self.is_full = True
        return call

    def returned(self, call: Call, result: object) -> list[Tensor]:
        results = [result] if type(result) is Tensor else trees.tensors_in(result)
        call.results = numbers = []
        for tensor in results:
            numbers.append(number := next_number())
            if type(tensor) is Tensor or not isinstance(tensor, Parameter):
                self._known[id(tensor)] = (weakref.ref(tensor), number)
                if tensor.requires_grad and (node := tensor.grad_fn) is not None:
                    self._by_node[torch_compat.node_number(node), tensor.output_nr] = number
                    if tensor.numel() == 1:
                        self.last_scalar = (number, tensor.detach())
                if type(tensor) is not Tensor and (base := casts.tensor_beneath(tensor)) is not None:
                    self._beneath[id(base)] = (weakref.ref(base), number)
        return results

    def operand(self, tensor: Tensor, budget: Budget) -> Operand:
        if (known := self._known.get(id(tensor))) and known[0]() is tensor:
            return known[1]
        requires_grad = tensor.requires_grad
        if requires_grad and (number := self.number_of(tensor)) is not None:
            return number
        if (source := self._cast_from(tensor)) is not None:
            return self._record_cast(source, tensor)
        outside = self._keep(tensor, budget)
        self._known[id(tensor)] = (outside.original, outside)
        if requires_grad and tensor.is_leaf:
            self.parameters.append(outside)
        return outside

    def number_of(self, tensor: Tensor) -> int | None:
        """The number under which a recorded call returned this tensor."""
        known = self._known.get(id(tensor))
        if known and known[0]() is tensor and type(known[1]) is int:
            return known[1]
        return self.earlier.number_of(tensor) if self.earlier and tensor.requires_grad else None

    def number_to_remake(self, tensor: Tensor) -> int | None:
        """Only if this tape's calls are enough to compute it, which they are not after a running mean."""
        if (number := self.number_of(tensor)) is None:
            return None
        wanted = {number}
        for call in reversed(self.calls):
            if call.results and not wanted.isdisjoint(call.results):
                wanted.difference_update(call.results)
                wanted.update(operand for operand in call.operands if isinstance(operand, int))
        return None if wanted else number

    def site_of_last_scalar(self) -> Site | None:
        number = self.last_scalar[0] if self.last_scalar else None
        return next((call.site for call in reversed(self.calls) if number in (call.results or ())), None)

    def count_known(self, ids: set[int]) -> int:
        """At most so many of the tensors with these ids have been seen."""
        return len(self._known.keys() & ids)

    def forget(self, tensor: Tensor) -> None:
        self._known.pop(id(tensor), None)
        self._beneath.pop(id(torch_compat.base_of(tensor)), None)

    def all_calls(self) -> list[Call]:
        return [*self.earlier.calls, *self.calls] if self.earlier else self.calls

    def loose_parameters(self) -> list[Tensor]:
        """Trainable tensors that were used outside any module."""
        return [tensor for outside in self.parameters if (tensor := outside.original()) is not None]

    def all_loose_parameters(self) -> list[Tensor]:
        return self.loose_parameters() + (self.earlier.loose_parameters() if self.earlier else [])

    def _cast_from(self, tensor: Tensor) -> int | None:
        """The number of the result that it is a cast of."""
        if not tensor.requires_grad and (base := casts.tensor_beneath(tensor)) is not None:
            known = self._beneath.get(id(base))
            return known[1] if known and known[0]() is base else self.number_of(base)
        return next((self._by_node[edge] for edge in casts.edges_behind(tensor) if edge in self._by_node), None)

    def _record_cast(self, source: int, tensor: Tensor) -> Operand:
        site = self.all_calls()[-1].site
        call = Call(
            casts.repeating(tensor), None, {}, [source], site, True, None, None, next_node_number(), None, False
        )
        self.calls.append(call)
        self.returned(call, tensor)
        return self._known[id(tensor)][1]

    def _keep(self, tensor: Tensor, budget: Budget) -> Outside:
        room = self.room
        if isinstance(tensor, Parameter) or (tensor.is_leaf and is_tiny(tensor)):
            size = 0 if torch.nn.parameter.is_lazy(tensor) else size_of(tensor)
            # A held tensor gets no weak reference, with which torch would refuse to swap a parameter.
            outside = Outside((lambda: tensor) if size <= room else weakref.ref(tensor), tensor.requires_grad)
        else:
            kept, size = budget.keep(tensor, room)
            outside = Outside(kept.original, tensor.requires_grad, kept)
        self._held_bytes += size if size <= room else 0
        if not (outside.requires_grad or isinstance(tensor, Parameter)):
            outside.is_rewritten = budget.is_rewritten(tensor)
        return outside
