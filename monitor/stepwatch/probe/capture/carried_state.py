"""State that a module carries from step to step in a plain attribute, such as `self.hidden` or a running mean."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stepwatch.probe.capture.budget import size_of
from stepwatch.probe.runtime import torch_compat, trees
from stepwatch.probe.stats.transfers import is_spoilt, readable

MOST_BYTES = 4 * 2**20
MOST_ATTRIBUTES = MOST_UNSET = 16
MOST_WITH_GRAPHS = 4
"""More of them are likely to be stored activations. They are worth copying only where a step may be skipped."""
_LONGEST_SEQUENCE = 8
_OF_EVERY_MODULE = {*vars(nn.Module())}
Key = tuple[int, str]
"""The id of a module, and the name of its attribute."""
_Mark = tuple[weakref.ref[Tensor], int, int]
"""A tensor, its version and its address."""


class SavedAttribute(NamedTuple):
    owner: weakref.ref[nn.Module]
    name: str
    skeleton: Any
    originals: list[weakref.ref[Tensor]]
    copies: list[Tensor]
    """Empty where the attribute was None, as a hidden state is before the first batch."""

    def mend(self, *, even_with_a_graph: bool) -> None:
        """If it has got NaN or Inf. Until its step is over, the script may still need its graph."""
        owner, now = self.owner(), self._now()
        if owner is None or (self.copies and [t.shape for t in now] != [t.shape for t in self.copies]):
            return
        if not even_with_a_graph and any(tensor.requires_grad for tensor in now):
            return
        if _is_spoilt(self.copies) or not _is_spoilt(now):
            return
        if not self.copies:
            # Not None again: a counter or a flag may say that it has been set.
            zeroed = [tensor.detach().nan_to_num(0, 0, 0) for tensor in now]
            vars(owner)[self.name] = trees.join(_split(vars(owner)[self.name])[0], zeroed)
        elif all(
            get() is tensor and not tensor.is_inference() for get, tensor in zip(self.originals, now, strict=True)
        ):
            for tensor, copy in zip(now, self.copies, strict=True):
                tensor.data.copy_(copy)
        else:
            # Not in place: the new value may be a view of the data.
            vars(owner)[self.name] = self.value(Tensor.clone)

    def differs_in_soundness(self) -> bool:
        return bool(self.copies) and _is_spoilt(self.copies) != _is_spoilt(self._now())

    def value(self, copy: Callable[[Tensor], Tensor]) -> object:
        return trees.join(self.skeleton, [*map(copy, self.copies)])

    def _now(self) -> list[Tensor]:
        return [] if (owner := self.owner()) is None else _split(vars(owner).get(self.name))[1]


class CarriedState:
    """One model's attributes of this kind. Those that have never been seen to change are constants."""

    def __init__(self) -> None:
        self.places: dict[Key, weakref.ref[nn.Module]] = {}
        self._constants: dict[Key, list[_Mark]] = {}
        self._changing: set[Key] = set()
        self._by_callee: dict[int, list[tuple[Key, weakref.ref[nn.Module]]]] = {}
        self._activations: set[Key] = set()
        self._is_new = True

    def refresh(self, members: Sequence[nn.Module]) -> None:
        before, self._constants, owners = self._constants, {}, {id(member): member for member in members}
        with_graphs = set()
        for key, tensors in _candidates(members):
            marks = [(weakref.ref(each), torch_compat.version(each), each.data_ptr()) for each in tensors]
            if self._is_new or _are_same(before.get(key, ()), marks):
                self._constants[key] = marks
            else:
                self._changing.add(key)
            if any(each.requires_grad for each in tensors):
                with_graphs.add(key)
        self._changing = {key for key in self._changing if key[0] in owners}
        # Before its first step, any may turn out to change.
        keys = {*self._constants} if self._is_new else self._changing
        self._activations = with_graphs if len(with_graphs) > MOST_WITH_GRAPHS else set()
        self.places = {key: weakref.ref(owners[key[0]]) for key in sorted(keys)[:MOST_ATTRIBUTES]}
        if self._is_new:
            self.places |= {key: weakref.ref(owners[key[0]]) for key in islice(_unset(members), MOST_UNSET)}
        self._by_callee, self._is_new = {}, False

    def changing(self) -> list[Tensor]:
        owners = ((owner(), key[1]) for key, owner in self.places.items() if key in self._changing)
        return [each for owner, name in owners if owner is not None for each in _split(vars(owner).get(name))[1]]

    def save(self, callee: nn.Module, saved: dict[Key, SavedAttribute], *, may_skip: bool) -> None:
        """Only the callee's own: the script may yet set another part's attribute before it calls that part."""
        if (places := self._by_callee.get(id(callee))) is None:
            inside = {*map(id, callee.modules())}
            places = self._by_callee[id(callee)] = [place for place in self.places.items() if place[0][0] in inside]
        room = MOST_BYTES - sum(size_of(copy) for each in saved.values() for copy in each.copies) if places else 0
        for key, reference in places:
            if key in saved or (key in self._activations and not may_skip) or (owner := reference()) is None:
                continue
            skeleton, tensors = _split(value := vars(owner).get(key[1], ()))
            if (tensors or value is None) and (size := sum(map(size_of, tensors))) <= room:
                room -= size
                copies = [tensor.detach().clone() for tensor in tensors]
                saved[key] = SavedAttribute(reference, key[1], skeleton, [*map(weakref.ref, tensors)], copies)


def _is_spoilt(tensors: list[Tensor]) -> bool:
    return any(map(is_spoilt, tensors))


def _candidates(members: Sequence[nn.Module]) -> Iterator[tuple[Key, list[Tensor]]]:
    for member in members:
        # On torch's own layers, a plain tensor is a weight that a hook computes anew, as for pruning.
        if not type(member).__module__.startswith("torch."):
            for name, value in [*vars(member).items()]:
                if type(value) in (Tensor, tuple, list) and (tensors := _split(value)[1]):
                    yield (id(member), name), tensors


def _unset(members: Sequence[nn.Module]) -> Iterator[Key]:
    for member in members:
        if not type(member).__module__.startswith("torch."):
            own = (name for name, value in [*vars(member).items()] if value is None and name not in _OF_EVERY_MODULE)
            yield from ((id(member), name) for name in own)


def _split(value: Any) -> tuple[Any, list[Tensor]]:
    """A tensor of floats, or a few in a tuple or a list as an LSTM's state is. For anything else, no tensors."""
    is_sequence = type(value) in (tuple, list) and len(value) <= _LONGEST_SEQUENCE
    tensors = [*value] if is_sequence else [value]
    if not all(map(_may_be_state, tensors)):
        return None, []
    return trees.split(value)


def _may_be_state(value: Any) -> bool:
    if type(value) is not Tensor or (value.requires_grad and value.is_leaf) or not value.is_floating_point():
        return False
    is_plain = not (torch_compat.is_nested(value) or torch_compat.is_of_a_transform(value))
    return is_plain and value.layout is torch.strided and readable(value) is not None


def _are_same(before: Sequence[_Mark], now: Sequence[_Mark]) -> bool:
    return [(id(get()), *rest) for get, *rest in before] == [(id(get()), *rest) for get, *rest in now]
