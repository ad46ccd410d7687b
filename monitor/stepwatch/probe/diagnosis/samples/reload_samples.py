"""Loads a batch's samples again, and collates them again, without any effect on the script."""

from __future__ import annotations

import contextlib
import copy
import math
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from stepwatch.probe.capture import datasets
from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.side_effects import reachable
from stepwatch.probe.diagnosis.side_effects.file_changes import refusing_writes
from stepwatch.probe.diagnosis.side_effects.muting import muted
from stepwatch.probe.diagnosis.side_effects.stand_ins import Abort
from stepwatch.probe.diagnosis.tracing.isolation import ONE_AT_A_TIME, Sandbox
from stepwatch.probe.guards.kernels import KERNELS
from stepwatch.probe.runtime import randomness, torch_compat, trees
from stepwatch.probe.stats.transfers import readable, same_values

SECONDS = 5
Key = TypeVar("Key")
Path = tuple[Any, ...]
Fields = dict[Path, Tensor]
Collate = Callable[[Sequence[Any]], Fields]
_unloadable: weakref.WeakSet[Batch] = weakref.WeakSet()
"""A slow dataset is waited for only once."""


@dataclass(frozen=True)
class _Key:
    """Stands for a sample of a dataset that loads whole batches at once."""

    key: int


class Collated(dict[Path, Tensor]):
    """A batch's tensors, with the lists that go with them."""

    def __init__(self, value: object) -> None:
        super().__init__(fields_of(batch := Batch(value)))
        self.lists = lists_of(batch)


def lists_of(batch: Batch) -> dict[Path, Sequence[Any]]:
    """Those that hold no tensor, such as the samples' lengths."""
    return {path: leaf for path, leaf in trees.leaves(batch.skeleton) if type(leaf) in (list, tuple) and leaf}


def fields_of(batch: Batch) -> Fields:
    return dict(zip(batch.paths, batch.tensors, strict=False))


def load(batch: Batch) -> dict[int, Any]:
    """What the dataset gives or raises, by position among the batch's indices, for as many as time allows."""
    if batch.dataset is not None:
        with contextlib.suppress(Abort), ONE_AT_A_TIME, _put_back(batch.dataset), _undisturbing() as discarded:
            return dict(_items(batch, discarded))
    return {}


def is_fixed(batch: Batch) -> bool:
    """Loading a sample runs none of the script's code."""
    return type(datasets.beneath(batch.dataset)) in (list, TensorDataset, Tensor, type(None))


def loading_alone(batch: Batch) -> contextlib.AbstractContextManager[Callable[[int], Fields]]:
    """Makes a batch of any one sample. The script may not have come to it yet."""
    collate, code = batch.custom_collate or default_collate, [batch.dataset, batch.custom_collate]
    return loading_with(code, lambda key: collate([batch.dataset[key]]), is_early=True)


def filled_up(batch: Batch) -> Fields:
    """A short batch at its loader's size, with its samples repeated. Nothing where it cannot be made."""
    if not (items := load_all(batch)) or isinstance(items[0], _Key):
        return {}
    collate, size = batch.custom_collate or default_collate, batch.origin.batch_size or 0
    with loading_with(collate, lambda _: collate([copied(items[at % len(items)]) for at in range(size)])) as make:
        fields = make(None)
    return fields if fields.keys() >= {*batch.paths} else {}


@contextlib.contextmanager
def loading_with(
    code: object, make: Callable[[Any], object], *, is_early: bool = False
) -> Iterator[Callable[[Any], Fields]]:
    """`make` runs `code`, with new random numbers each time. It gives nothing where that raises.

    With `is_early`, no cache is filled, in memory or on disk.
    """

    def load(keys: object) -> Fields:
        with contextlib.suppress(Exception):
            return fields_of(Batch(make(keys)))
        return {}

    with contextlib.ExitStack() as stack:
        stack.enter_context(ONE_AT_A_TIME)
        is_protected = False
        with contextlib.suppress(Abort):
            stack.enter_context(_put_back(code, is_early=is_early))
            stack.enter_context(_undisturbing())
            if is_early:
                stack.enter_context(refusing_writes())
            is_protected = True
        yield load if is_protected else lambda keys: {}


def load_all(batch: Batch) -> list[Any] | None:
    items = [] if batch in _unloadable else [item for item in load(batch).values() if not isinstance(item, Exception)]
    if items and len(items) == len(batch.loader_indices() or ()):
        return items
    _unloadable.add(batch)
    return None


@contextlib.contextmanager
def collating(batch: Batch) -> Iterator[Collate]:
    """The batch's own collate function, with the same random numbers each time. It gives nothing where it raises."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(ONE_AT_A_TIME)
        rewind = None
        with contextlib.suppress(Abort):
            # Once for all calls: a method of the dataset reaches all of it.
            loaded_from = batch.dataset if loads_several(batch) else None
            rewind = stack.enter_context(_put_back([batch.custom_collate, loaded_from]))

        def collate(items: Sequence[Any]) -> Fields:
            if rewind and batch.custom_collate:
                rewind()
                with contextlib.suppress(Exception), _undisturbing():
                    if isinstance(items[0], _Key):
                        return Collated(batch.custom_collate(batch.dataset.__getitems__([i.key for i in items])))
                    return Collated(batch.custom_collate([copied(item) for item in items]))
            return {}

        yield collate


def collates_by_chance(batch: Batch, items: Sequence[Any]) -> bool:
    """Whether the collate function draws random numbers, from a global generator or from one of its own."""
    if (collate := batch.custom_collate) is None or isinstance(items[0], _Key):
        return False
    with loading_with(collate, lambda _: collate([copied(item) for item in items])) as make:
        before, first, second = randomness.whole_state(), make(None), make(None)
        has_drawn = not randomness.is_same(before, randomness.whole_state())
        return has_drawn or bool(differing(first, second))


def comparable(fields: dict[Key, Tensor]) -> dict[Key, Tensor]:
    dense = ((path, t) for path, t in fields.items() if t.layout is torch.strided and not torch_compat.is_nested(t))
    return {path: t for path, t in dense if readable(t) is not None}


def differing(fields: Fields, others: Fields) -> frozenset[Path]:
    own = comparable(fields)
    return frozenset(path for path, t in own.items() if path not in others or not same_values(t, others[path]))


def failing_positions(loaded: dict[int, Any]) -> list[int]:
    failing = [position for position, item in loaded.items() if isinstance(item, Exception)]
    return failing if len(failing) < len(loaded) or len(loaded) == 1 else []


def copied(value: Any, change: Callable[[Any], Any] | None = None, *, scalars: bool = True) -> Any:
    """A deep copy, with `change` applied to its tensors and numbers. Without `scalars`, single numbers are spared."""
    if isinstance(value, Tensor):
        is_changed = change and value.layout is torch.strided and (scalars or value.numel() > 1)
        return change(value.detach()) if change and is_changed else value.detach().clone()
    if isinstance(value, np.ndarray | np.number):
        is_changed = change and value.dtype.kind in "fiub" and (scalars or value.size > 1)
        return change(value) if change and is_changed else value.copy()
    if type(value) in (int, float):
        return change(value) if change and scalars else value
    if _is_list_of_numbers(value):
        return [*map(change, value)] if change else [*value]
    if type(value) in (list, tuple, dict) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        keys, children = trees.parts(value) or ((), ())
        return trees.build(type(value), keys, [copied(child, change, scalars=scalars) for child in children])
    # Left to itself, deepcopy would copy all of the storage that a tensor is a view of.
    memo = {id(part): copied(part, change, scalars=scalars) for part in _data_in(value, trees.DEEPEST, {})}
    return copy.deepcopy(value, memo)


def _is_list_of_numbers(value: Any) -> bool:
    return type(value) is list and {*map(type, value)} <= {int, float}


def _data_in(value: Any, depth: int, searched: dict[int, int]) -> Iterator[Any]:
    """Objects may refer to each other, so `searched` has the depth to which each has been."""
    if isinstance(value, Tensor | np.ndarray) or _is_list_of_numbers(value):
        yield value
    elif isinstance(value, torch.utils.data.Dataset | torch.nn.Module):
        raise Abort("a sample refers to more than can be copied")
    elif depth > searched.get(id(value), 0) and not isinstance(value, type):
        searched[id(value)], found = depth, trees.parts(value)
        for child in found[1] if found else getattr(value, "__dict__", {}).values():
            yield from _data_in(child, depth - 1, searched)


def _put_back(code: object, *, is_early: bool = False) -> contextlib.AbstractContextManager[Callable[[], None]]:
    """What it changes, such as a counter, a transform's generator or the data itself, is as before afterwards."""
    return reachable.preserved([code], with_datasets=True, spares_caches=is_early)


@contextlib.contextmanager
def _undisturbing() -> Iterator[list[str]]:
    can_stop_writes = torch_compat.Feature.RERUNS not in torch_compat.missing
    with (
        randomness.preserved(),
        muted() as discarded,
        KERNELS.paused(),
        _WriteProtection(math.inf) if can_stop_writes else contextlib.nullcontext(),
    ):
        yield discarded


class _WriteProtection(Sandbox):
    def needs_guard(self, args: Any) -> bool:
        """On the host, the op's own error does no harm."""
        return bool(args) and isinstance(args[0], Tensor) and not (torch_compat.is_cpu(args[0]) or args[0].is_meta)

    def run(self, op: torch_compat.Operator, args: list[Any], kwargs: dict[str, Any]) -> Any:
        # It may wrap the dataset's own array.
        return super().run(op, [args[0].clone()] if "lift_fresh" in op.name() else args, kwargs)


def loads_several(batch: Batch) -> bool:
    dataset = datasets.beneath_subsets(batch.dataset, 0)[0]
    return not isinstance(batch.keys, int) and callable(getattr(type(dataset), "__getitems__", None))


def _items(batch: Batch, discarded: Sequence[str]) -> Iterator[tuple[int, Any]]:
    deadline, is_at_once = time.monotonic() + SECONDS, loads_several(batch)
    for position, key in enumerate(batch.loader_indices() or ()):
        if time.monotonic() > deadline:
            return
        dataset, index = datasets.beneath_subsets(batch.dataset, key)
        try:
            items = batch.dataset.__getitems__([key]) if is_at_once else [dataset[index]]
            yield position, items[0] if type(items) is list and len(items) == 1 else _Key(key)
        except Exception as error:
            is_of_a_file = isinstance(error, FileNotFoundError | FileExistsError)
            is_unwritten = is_of_a_file and any(name in str(error) for name in discarded)
            if isinstance(error, Abort) or "read-only" in str(error) or is_unwritten:
                # It met a protection of ours, which says nothing about the sample.
                return
            yield position, error
