"""Follows samples through a dataset that shuffles what it holds between epochs."""

from __future__ import annotations

import datetime
import sys
from collections.abc import Hashable, Iterable
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor

from stepwatch.probe.capture import datasets
from stepwatch.probe.capture.index_uses import index_uses
from stepwatch.probe.runtime.copies import bytes_of
from stepwatch.probe.runtime.torch_compat import is_cpu

_NUMBERS = (int, float, np.number, np.bool_)


class MovedSamples:
    """A sample has moved only if all that the dataset looks up by its index has moved to one place."""

    def __init__(self) -> None:
        self._noted: dict[int, tuple[Hashable, object]] = {}
        """Each key with its entries, whose ids may be in the key."""
        self._first_indices: dict[int, int | None] = {}

    def note(self, dataset: object, indices: Iterable[int]) -> None:
        new = [index for index in indices if index not in self._noted]
        columns = _columns(dataset) if new else []
        for index in new if columns else ():
            for row in _rows(columns, slice(index, index + 1)):
                self._noted[index] = _key(row), row

    def first_index(self, index: int) -> int | None:
        """Where the sample that is there now was noted. None for one that has taken the place of a noted one."""
        return self._first_indices.get(index, index)

    def look(self, dataset: object) -> bool:
        """Returns whether any has moved."""
        columns = _columns(dataset) if self._noted else []
        noted = {key: index for index, (key, _) in self._noted.items()}
        found: dict[int, int] = {}
        if any([*map(_key, _rows(columns, slice(at, at + 1)))] != [key] for at, (key, _) in self._noted.items()):
            keys = [*map(_key, _rows(columns, slice(None)))]
            # Labels alone do not tell samples apart.
            if len({*keys}) > len(keys) / 2:
                found = {at: noted[key] for at, key in enumerate(keys) if key in noted}
        self._first_indices = {**dict.fromkeys(found.values()), **found}
        return any(at != index for at, index in found.items())


def _columns(dataset: object) -> list[Any]:
    """What it holds with an entry for each sample. Nothing if that does not tell which sample is where."""
    count, looked_up = datasets.length(dataset), index_uses(dataset).looked_up_in
    attributes = [*getattr(dataset, "__dict__", {}).items()]
    # A table that is looked up by a file's name has no order.
    held = {name: each for name, each in attributes if hasattr(type(each), "__getitem__") and not _is_unordered(each)}
    held = {name: each for name, each in held.items() if count and datasets.length(each) == count}
    held = {f"{name}.iloc" if f"{name}.iloc" in looked_up else name: each for name, each in held.items()}
    if is_all_known := bool(looked_up) and looked_up <= held.keys():
        held = {name: each for name, each in held.items() if name in looked_up}
    if not all(name.endswith(".iloc") or _is_read_by_position(each) for name, each in held.items()):
        return []
    # Numbers alone may be the samples or their order, or as well a seed or a target for each.
    return [*held.values()] if is_all_known or not all(map(_is_numeric, _rows([*held.values()], slice(1)))) else []


def _is_numeric(entry: object) -> bool:
    return all(map(_is_numeric, entry)) if type(entry) is tuple else isinstance(entry, _NUMBERS)


def _is_unordered(value: object) -> bool:
    return isinstance(value, str) or (type(value) is dict and 0 not in value)


def _is_read_by_position(column: Any) -> bool:
    """A frame may be read by its labels, which move with their rows unless the script resets them."""
    if hasattr(type(column), "iloc"):
        return bool(column.index.is_monotonic_increasing)
    return type(column) in (list, np.ndarray) or (type(column) is Tensor and is_cpu(column))


def _rows(columns: list[Any], part: slice) -> Iterable[tuple[Any, ...]]:
    return zip(*(_entries(column, part) for column in columns), strict=True)


def _entries(column: Any, part: slice) -> Iterable[Any]:
    """A matrix's row is given as a hash of its values, which keeps no memory alive."""
    values = column.iloc[part].to_numpy(object) if hasattr(type(column), "iloc") else column[part]
    if isinstance(values, Tensor):
        if values.dim() == 1:
            return list(values.tolist())
        return (hash(bytes_of(row.contiguous(), sys.maxsize)) for row in values.detach())
    if isinstance(values, np.ndarray) and values.ndim > 1:
        return (tuple(row) if values.dtype == object else hash(row.tobytes()) for row in values)
    return list(values)


def _key(entry: Any) -> Hashable:
    if type(entry) is tuple:
        return tuple(map(_key, entry))
    # As text, since NaN equals nothing.
    return str(entry) if isinstance(entry, (str, PurePath, datetime.date, *_NUMBERS)) else id(entry)
