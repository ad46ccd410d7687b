"""Takes nested values apart into their tensors and puts them together again."""

from __future__ import annotations

import contextlib
import enum
import functools
import operator
import os
import weakref
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

DEEPEST = 8
TENSORS = frozenset({Tensor, torch.nn.Parameter})
_LONG_LIST = 256
_MOST_ATTRIBUTES = 64
_MOST_TENSORS_TO_REPEAT = 1024
_LARGEST_HELD_ARRAY = 2**20
ATOMS = frozenset({int, float, bool, str, bytes, slice, type(None), type(...), torch.dtype, torch.device, torch.Size})
_ARRAY_DTYPES = ("float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool")
_NOT_DATA = (ModuleType, enum.Enum, BaseException, torch.utils.data.Dataset, torch.optim.Optimizer)
_CODE = (type, torch.nn.Module, FunctionType, MethodType, functools.partial)
"""Any other callable may be data, as a batch of graphs is."""


class Leaf(NamedTuple):
    position: int
    is_array: bool = False


class Branch(NamedTuple):
    kind: type
    keys: Sequence[Any]
    children: Sequence[Any]


class Unheld(NamedTuple):
    """A large array, which is there only as long as the script holds it."""

    get: Callable[[], Any]


def split(value: object, *, arrays: bool = False) -> tuple[Any, list[Tensor]]:
    """A skeleton that holds no tensor, and the tensors. With `arrays`, numeric NumPy arrays count as tensors."""
    tensors: list[Tensor] = []
    return _split(value, tensors, arrays, DEEPEST, {}), tensors


def split_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Sequence[Tensor]]:
    """As `split((args, kwargs))` where `kwargs` are plain values. It is quick if `args` are those or tensors."""
    if (places := _places_of_tensors(tuple(map(type, args)))) is None:
        return split((args, kwargs))
    children, tensors = [*args], []
    for place, leaf in places:
        tensors.append(args[place])
        children[place] = leaf
    # Calling the class would run Python.
    given = tuple.__new__(Branch, (tuple, range(len(args)), children))
    return tuple.__new__(Branch, (tuple, range(2), [given, kwargs])), tensors


@functools.lru_cache(maxsize=256)
def _places_of_tensors(kinds: tuple[type, ...]) -> list[tuple[int, Leaf]] | None:
    """None unless each is a tensor's type or a plain value's."""
    places = [place for place, kind in enumerate(kinds) if kind in TENSORS]
    return [(place, Leaf(at)) for at, place in enumerate(places)] if {*kinds} <= TENSORS | ATOMS else None


@functools.lru_cache(maxsize=256)
def flat(kind: type, keys: Sequence[Any]) -> Branch:
    """The skeleton of a container that holds nothing but tensors."""
    return Branch(kind, keys, [Leaf(position) for position in range(len(keys))])


def tensors_in(value: object) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [] if value is None else split(value)[1]


def join(skeleton: Any, tensors: Sequence[Tensor]) -> Any:
    if type(skeleton) is Leaf:
        tensor = tensors[skeleton.position]
        return tensor.numpy() if skeleton.is_array else tensor
    if type(skeleton) is Branch:
        return build(skeleton.kind, skeleton.keys, [join(child, tensors) for child in skeleton.children])
    if type(skeleton) is Unheld:
        if (array := skeleton.get()) is None:
            raise ReferenceError("the step uses an array that has since been freed")
        return array
    return skeleton


def leaves(skeleton: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each tensor's Leaf and each other value, with the keys that lead to it."""
    if type(skeleton) is Branch:
        for key, child in zip(skeleton.keys, skeleton.children, strict=True):
            yield from leaves(child, (*path, key))
    else:
        yield path, skeleton


def path_name(path: Sequence[object]) -> str:
    return ".".join(str(key) for key in path if not str(key).startswith("_")) or "0"


def parts(value: Any) -> tuple[Sequence[Any], Sequence[Any]] | None:
    """The keys and children of a container, or None for anything else."""
    if isinstance(value, list | tuple):
        return getattr(value, "_fields", range(len(value))), value
    if isinstance(value, dict | UserDict):
        return list(value.keys()), list(value.values())
    if isinstance(value, (_NOT_DATA, _CODE)):
        return None
    kind: type = type(value)
    attributes = getattr(value, "__dict__", None)
    if attributes is None and (slots := _slots_of(kind)):
        attributes = {}
        for slot in slots:
            with contextlib.suppress(AttributeError):
                attributes[slot.__name__] = slot.__get__(value)
    if not isinstance(attributes, dict) or len(attributes) > _MOST_ATTRIBUTES:
        return None
    if not (_can_be_built(kind) or any(isinstance(each, Tensor) for each in attributes.values())):
        return None
    return list(attributes), list(attributes.values())


@functools.lru_cache(maxsize=256)
def _can_be_built(kind: type) -> bool:
    """One with a base that is written in C, as a DataFrame's blocks are, has more state than its attributes."""
    allocators = (base for base in kind.__mro__ if type(vars(base).get("__new__")) is BuiltinFunctionType)
    return next(allocators) in (object, SimpleNamespace)


@functools.lru_cache(maxsize=256)
def _slots_of(kind: type) -> list[MemberDescriptorType]:
    """A path's slots are caches, and hold no data."""
    bases = [] if issubclass(kind, os.PathLike) else [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [member for base in bases for member in vars(base).values() if type(member) is MemberDescriptorType]


def build(kind: Any, keys: Sequence[Any], children: Sequence[Any]) -> Any:
    """An instance of `kind`, made without running a constructor of the user's."""
    if issubclass(kind, tuple):
        return tuple.__new__(kind, children) if hasattr(kind, "_fields") else kind(children)
    if issubclass(kind, list):
        items = list.__new__(kind)
        items.extend(children)
        return items
    if issubclass(kind, dict):
        mapping = kind.__new__(kind)
        for key, child in zip(keys, children, strict=True):
            mapping[key] = child
        return mapping
    instance = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
    attributes = dict(zip(keys, children, strict=True))
    if issubclass(kind, UserDict):
        attributes = {"data": attributes}
    if kind.__dictoffset__:
        # A property may have the name of an attribute.
        object.__getattribute__(instance, "__dict__").update(attributes)
    else:
        for name, child in attributes.items():
            object.__setattr__(instance, name, child)
    return instance


def _split(value: Any, tensors: list[Tensor], arrays: bool, depth: int, searched: dict[int, int]) -> Any:
    """Objects may form a graph, so `searched` has the containers that are not searched again, with their depths."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return Leaf(len(tensors) - 1)
    kind = type(value)
    if kind in ATOMS or not depth:
        return value
    if kind is memoryview:
        return _harmless_to_hold(value)
    if isinstance(value, np.ndarray):
        if not (arrays and value.dtype.name in _ARRAY_DTYPES and value.dtype.isnative):
            return _harmless_to_hold(value)
        tensors.append(torch.from_numpy(np.require(value, requirements=("C", "W"))))
        return Leaf(len(tensors) - 1, is_array=True)
    if searched.get(id(value), 0) >= depth:
        return value
    found = (range(len(value)), value) if kind is tuple else parts(value)
    if found is None or (len(found[1]) > _LONG_LIST and type(found[1][0]) in ATOMS):
        return value
    searched[id(value)] = depth
    children = [_split(child, tensors, arrays, depth - 1, searched) for child in found[1]]
    if all(map(operator.is_, children, found[1])):
        return value
    if len(tensors) < _MOST_TENSORS_TO_REPEAT:
        del searched[id(value)]
    return Branch(kind, found[0], children)


def _harmless_to_hold(value: Any) -> Any:
    """A view would keep all of its buffer alive, and keep the script from closing an mmap."""
    if value.nbytes > _LARGEST_HELD_ARRAY:
        return Unheld(weakref.ref(value))
    if isinstance(value, np.ndarray):
        return value if value.flags.owndata else np.array(value)
    return memoryview(value.tobytes())
