"""Measures where a collate function puts each sample: change some samples, collate again, and see what changed.

An owner is a sample's position among the batch's indices. A field's owners broadcast to its shape.
"""

from __future__ import annotations

import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.samples.reload_samples import SECONDS, Collate, Fields, comparable, copied, fields_of
from stepwatch.probe.stats.transfers import same_values

NOBODY = -1
_EXACT_IN_EVERY_FLOAT = 256


def owners_in(batch: Batch, collate: Collate, items: list[Any]) -> Fields:
    """The owners of the batch's own fields, given its samples as they were loaded again."""
    actual, control = _dense(fields_of(batch)), _dense(collate(items))
    measured = measure(collate, items)
    exact = {path: own for path, own in measured.items() if path in actual and same_values(control[path], actual[path])}
    if exact and len(exact) == len(measured):
        # A tokenizer's fields do not change with the numbers in a sample.
        has_others = any(t.dim() > 1 and batch.size in t.shape[:2] for path, t in actual.items() if path not in exact)
        return (owners_by_content(batch, collate, items, actual) if has_others else {}) | exact
    # Random augmentation changes the values. It leaves the layout alone, unless the order depends on them or on chance.
    matched = owners_by_content(batch, collate, items, actual)
    if not all(map(is_in_order, matched.values())):
        return matched | exact
    if not (exact or all(map(is_in_order, measured.values()))):
        return matched
    # Another order than that of a field which came out the same may be one of chance.
    orders = [owners.reshape(-1).tolist() for owners in exact.values() if axis_of(owners) is not None]
    measured = {path: own for path, own in measured.items() if is_in_order(own) or own.reshape(-1).tolist() in orders}
    is_alike = all(path in control and control[path].shape == tensor.shape for path, tensor in actual.items())
    fitting = {
        path: owners
        for path, owners in measured.items()
        if path in actual and (is_alike or _is_free_of_sizes(owners, actual[path], len(items)))
    }
    return matched | fitting | exact


def measure(collate: Collate, items: list[Any]) -> Fields:
    """The owners of what these items collate to. Nothing, if samples are mixed or their values decide the layout."""
    control, deadline = _dense(collate(items)), time.monotonic() + SECONDS
    # A single number may be a length, or what the samples are sorted by.
    for scalars in (True, False) if control else ():
        try:
            changed = [copied(item, _another, scalars=scalars) for item in items]
        except Exception:
            return {}
        if owners := _by_change(collate, items, changed, control, deadline):
            return owners
    return {}


def axis_of(owners: Tensor) -> int | None:
    """The one axis along which the owner varies."""
    axes = [axis for axis, length in enumerate(owners.shape) if length > 1]
    return axes[0] if len(axes) == 1 else None


def along(vector: Tensor, axis: int, dimensions: int) -> Tensor:
    return vector.reshape([-1 if each == axis else 1 for each in range(dimensions)])


def is_even(vector: Tensor, count: int) -> bool:
    """Whether each sample has as many entries as every other."""
    return int(vector.min()) >= 0 and len(vector.reshape(-1).bincount(minlength=count).unique()) == 1


def _by_change(collate: Collate, items: list[Any], changed: list[Any], control: Fields, deadline: float) -> Fields:
    """Each bit of the position halves the samples. An element with one owner changes with exactly one half."""
    codes = {path: torch.zeros_like(tensor, dtype=torch.int32) for path, tensor in control.items()}
    owned: Fields = {}
    for bit in range((len(items) - 1).bit_length()):
        halves = []
        for half in (0, 1):
            mixed = [changed[at] if at >> bit & 1 == half else item for at, item in enumerate(items)]
            fields = _dense(collate(mixed)) if time.monotonic() < deadline else {}
            if any(path not in fields or fields[path].shape != tensor.shape for path, tensor in control.items()):
                return {}
            halves.append({path: _differs(fields[path], tensor) for path, tensor in control.items()})
        for path, code in codes.items():
            low, high = halves[0][path], halves[1][path]
            if bool((low & high).any()) or not torch.equal(owned.setdefault(path, low | high), low | high):
                return {}
            code.add_(high, alpha=1 << bit)
    found = {path: codes[path].masked_fill_(~mask, NOBODY) for path, mask in owned.items() if mask.any()}
    if any(int(owners.max()) >= len(items) for owners in found.values()):
        return {}
    return {path: _compact(owners, len(items)) for path, owners in found.items()}


def _compact(owners: Tensor, count: int) -> Tensor:
    """Where a whole field or each of its slices has one owner, its padding is that sample's too."""
    unowned = owners == NOBODY
    if bool(((owners == owners.max()) | unowned).all()):
        return owners.max().long()
    for axis, length in enumerate(owners.shape):
        vector = owners.movedim(axis, 0).reshape(length, -1).amax(1).long()
        if bool(((owners == along(vector, axis, owners.dim())) | unowned).all()):
            absent = {*range(count)} - {*vector.tolist()}
            if length == count and len(absent) == 1:
                vector[vector == NOBODY] = absent.pop()
            return along(vector, axis, owners.dim())
    return owners


def _another(value: Any) -> Any:
    """A different value that is likely to be as valid: a class stays a class, and a box keeps its size."""
    if isinstance(value, np.ndarray | np.number):
        wide = np.asarray(value).astype(bool if value.dtype.kind == "b" else np.float64)
        return _another(torch.from_numpy(wide)).numpy().astype(value.dtype)[()]
    if not isinstance(value, Tensor):
        return type(value)(0 if value != value else value - 1 if value > 0 else value + 1)
    if value.dtype is torch.bool:
        return ~value
    if value.is_complex():
        return value.nan_to_num() + 1
    stepped = torch.where(value > 0, value - 1, value + 1)
    if not value.is_floating_point():
        return stepped
    return torch.where(value.abs() > _EXACT_IN_EVERY_FLOAT, value / 2, stepped).nan_to_num(0, 0, 0)


def owners_by_content(batch: Batch, collate: Collate, items: list[Any], actual: Fields) -> Fields:
    """For texts, pictures and sorting by value: each row is compared with each sample, collated alone."""
    size, deadline = batch.size or 0, time.monotonic() + SECONDS
    axes: dict[Any, int] = {}
    scores = torch.zeros(size, len(items), dtype=torch.long, device="cpu")
    for position, item in enumerate(items):
        if time.monotonic() > deadline:
            return {}
        for path, alone in collate([item]).items():
            whole = actual.get(path)
            if whole is None or alone.dim() != whole.dim() or alone.layout is not torch.strided:
                continue
            axis = next((a for a in range(min(2, whole.dim())) if whole.size(a) == size and alone.size(a) == 1), None)
            if axis is not None and axes.setdefault(path, axis) == axis:
                # The elements count because a short sample may be how a longer one begins.
                scores[:, position] += _rows_like(whole.movedim(axis, 0), alone.cpu().select(axis, 0)) * alone.numel()
    best = (scores == scores.amax(1, keepdim=True)) & (scores > 0)
    if size == len(items) and bool(best.diagonal().all()):
        vector = torch.arange(size, device="cpu")
    else:
        vector = best.long().argmax(1).masked_fill(best.sum(1) != 1, NOBODY)
    if not bool((vector != NOBODY).any()):
        return {}
    return {path: along(vector, axis, actual[path].dim()) for path, axis in axes.items()}


def _rows_like(rows: Tensor, sample: Tensor) -> Tensor:
    """Which rows hold the sample, with any padding before or after it."""
    found = torch.zeros(len(rows), dtype=torch.bool, device="cpu")
    for cut in ([slice(size) for size in sample.shape], [slice(-size, None) for size in sample.shape]):
        part = rows[(slice(None), *cut)]
        if sample.numel() and part.shape[1:] == sample.shape:
            found |= ~_differs(part, sample).reshape(len(rows), -1).any(1)
    return found


def is_in_order(owners: Tensor) -> bool:
    firsts = [*dict.fromkeys(owners.reshape(-1).tolist())] if axis_of(owners) is not None else []
    return firsts == sorted(firsts)


def _is_free_of_sizes(owners: Tensor, field: Tensor, count: int) -> bool:
    if (axis := axis_of(owners)) is None:
        return not owners.dim()
    return owners.dim() == field.dim() and owners.numel() == field.size(axis) and is_even(owners, count)


def _differs(first: Tensor, second: Tensor) -> Tensor:
    return (first != second) & ~(first.isnan() & second.isnan())


def _dense(fields: Fields) -> Fields:
    return {path: tensor.detach().as_subclass(Tensor).cpu() for path, tensor in comparable(fields).items()}
