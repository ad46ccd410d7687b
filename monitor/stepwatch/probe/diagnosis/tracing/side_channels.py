"""Tensors that pass into or out of a module other than by its call: `self.kl`, a hook's features, `model.cond = x`."""

from __future__ import annotations

import contextlib
import itertools
import types
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from stepwatch.probe.capture.tape import Call, Operand, Outside, call_of_node
from stepwatch.probe.diagnosis.side_effects import reachable
from stepwatch.probe.diagnosis.side_effects.stand_ins import Abort
from stepwatch.probe.runtime.torch_compat import node_number


def maker_of(tensor: Tensor | None, calls: Sequence[Call]) -> Call | None:
    """The module's call in which a tensor with a graph was computed."""
    call = call_of_node(_node_of(tensor), calls)
    return call if call and call.training is not None else None


def side_outputs(calls: Sequence[Call], wanted: Sequence[Operand]) -> dict[Outside, Call]:
    """The operands that no call has returned, although one has made them."""
    used = itertools.chain(wanted, *(call.operands for call in calls))
    with_graphs = {operand for operand in used if isinstance(operand, Outside) and operand.requires_grad}
    return {operand: maker for operand in with_graphs if (maker := maker_of(operand.original(), calls))}


def holding(hooks: Iterable[object], outputs: Collection[Outside]) -> list[object]:
    """The hooks that have stored one of these."""
    wanted = {id(operand.original()) for operand in outputs}
    found: list[object] = []
    for hook in hooks if outputs else ():
        with contextlib.suppress(Abort):
            if not wanted.isdisjoint(map(id, reachable.reached([hook]))):
                found.append(hook)
    return found


def attribute_tensors(calls: Sequence[Call]) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Those that may be data, on the modules that these calls use."""
    modules = {id(callee): callee for call in calls if isinstance(callee := call.callee(), nn.Module)}
    for member in (member for module in modules.values() for member in module.modules()):
        for name, value in vars(member).items():
            if type(value) is Tensor and value.dim() and not value.requires_grad:
                yield member, name, value


class Place(NamedTuple):
    """Where a call leaves a tensor: under a dict's key, or with no key in a list."""

    holder: Any
    key: object
    rank: int
    """Among the tensors that the same call leaves there."""

    def tensors(self) -> list[Tensor]:
        value: Any = self.holder if self.key is None else dict.get(self.holder, self.key)
        if issubclass(type(value), list | tuple | dict):
            values = dict.values(value) if isinstance(value, dict) else value
            return [item for item in itertools.islice(values, reachable.LONGEST_FOLLOWED) if type(item) is Tensor]
        return [value] if type(value) is Tensor else []

    def made_since(self, first_node: int) -> Tensor | None:
        fresh = [tensor for tensor in self.tensors() if _node_of(tensor) >= first_node]
        return fresh[self.rank] if self.rank < len(fresh) else None


def places_of(outputs: dict[Outside, Call], calls: Sequence[Call], roots: list[object]) -> dict[Outside, list[Place]]:
    """A second run of each maker leaves its own tensor in one of these."""
    found: dict[Outside, list[Place]] = {operand: [] for operand in outputs}
    by_id = {id(operand.original()): operand for operand in outputs}
    for place in _candidates(roots) if outputs else ():
        tensors = place.tensors()
        for at, tensor in enumerate(tensors):
            if operand := by_id.get(id(tensor)):
                rank = sum(maker_of(earlier, calls) is outputs[operand] for earlier in tensors[:at])
                found[operand].append(place._replace(rank=rank))
    return found


def _candidates(roots: list[object]) -> Iterator[Place]:
    everything = reachable.reached(roots)
    variables = {id(each.__globals__): each.__globals__ for each in everything if type(each) is types.FunctionType}
    for holder in (*everything, *variables.values()):
        if type(holder) is list:
            yield Place(holder, None, 0)
        elif issubclass(type(holder), dict):
            yield from (Place(holder, key, 0) for key in [*dict.keys(holder)][: reachable.LONGEST_FOLLOWED])


def _node_of(tensor: Tensor | None) -> int:
    return -1 if tensor is None or tensor.grad_fn is None else node_number(tensor.grad_fn)
