"""Loads a batch's samples again, one by one, for what only that can tell.

A collate function may sort or filter its samples, so that row N is not the Nth index. And when a loader raises, its
error does not say for which sample.
"""

from __future__ import annotations

import contextlib
import copy
import random
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwatch.probe import datasets, randomness, trees
from stepwatch.probe.batches import Batch
from stepwatch.probe.diagnosis.sandbox import muted
from stepwatch.probe.internals import is_cpu
from stepwatch.probe.readings import same_values

SECONDS = 3
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def failing_positions(batch: Batch) -> list[int]:
    """Positions among the batch's indices at which the dataset raises, or gives what cannot be stacked."""
    with _undisturbing():
        loaded = dict(_items(batch))
    failing = [position for position, item in loaded.items() if isinstance(item, Exception)]
    if not failing and batch.custom_collate is None:
        return _odd_in_shape(loaded)
    return failing if len(failing) < len(loaded) or len(loaded) == 1 else []


def _odd_in_shape(items: dict[int, Any]) -> list[int]:
    shapes = {at: tuple(tensor.shape for tensor in trees.split(item, arrays=True)[1]) for at, item in items.items()}
    usual = statistics.mode(shapes.values()) if shapes else None
    odd = [position for position, shape in shapes.items() if shape != usual]
    return odd if len(odd) < len(shapes) / 2 else []


def positions_of(batch: Batch, rows: list[int]) -> list[int]:
    """Where these rows' samples stand among the batch's indices. A row that cannot be placed is left out."""
    if batch.custom_collate is None or not isinstance(batch.keys, list) or len(batch.keys) < 2:
        return rows
    singles: dict[int, dict[str, Tensor]] = {}
    with _undisturbing():
        for position, item in _items(batch):
            with contextlib.suppress(Exception):
                singles[position] = Batch(batch.custom_collate([item])).fields
    positions = []
    for row in rows:
        scores = {position: _likeness(batch, row, fields) for position, fields in singles.items()}
        best = [position for position, score in scores.items() if score == max(scores.values())]
        if len(best) > 1 and row in best and _fits_another_row_better(batch, singles[row], scores[row]):
            best.remove(row)
        # With nothing to go by, the order is taken to be unchanged, unless rows are missing.
        if batch.size == len(batch.keys) and (row in best or row not in scores):
            positions.append(row)
        elif len(best) == 1:
            positions += best
    return positions


@contextlib.contextmanager
def _undisturbing() -> Iterator[None]:
    with randomness.preserved(), muted():
        yield


def _items(batch: Batch) -> Iterator[tuple[int, Any]]:
    deadline, copies = time.monotonic() + SECONDS, dict[int, Any]()
    for position, key in enumerate(batch.loader_indices() or ()):
        if time.monotonic() > deadline:
            return
        dataset, index = datasets.beneath_subsets(batch.dataset, key)
        try:
            if id(dataset) not in copies:
                copies[id(dataset)] = _stand_in(dataset)
            yield position, copies[id(dataset)][index]
        except Exception as error:
            yield position, error


def _stand_in(dataset: Any) -> Any:
    """What loading changes on the dataset, such as a counter, a generator or an open file, changes on this copy."""
    if not hasattr(dataset, "__dict__"):
        return dataset
    clone = copy.copy(dataset)
    vars(clone).update((name, copy.deepcopy(v)) for name, v in vars(dataset).items() if isinstance(v, _GENERATORS))
    return clone


def _fits_another_row_better(batch: Batch, single: dict[str, Tensor], likeness: tuple[int, int]) -> bool:
    return any(_likeness(batch, other, single) > likeness for other in range(batch.size or 0))


def _likeness(batch: Batch, row: int, single: dict[str, Tensor]) -> tuple[int, int]:
    """In how many fields, and elements, a row equals a sample that was collated alone, padding aside.

    The elements count because a short sample may be how a longer one begins.
    """
    fields = elements = 0
    for name, whole in batch.fields.items():
        alone = single.get(name)
        if alone is None or alone.dim() != whole.dim() or whole.layout is not torch.strided or not is_cpu(whole):
            continue
        axis = next((a for a in range(min(2, whole.dim())) if whole.size(a) == batch.size and alone.size(a) == 1), None)
        if axis is not None:
            ours, theirs = whole.select(axis, row), alone.select(axis, 0)
            front = ours[tuple(slice(size) for size in theirs.shape)]
            back = ours[tuple(slice(-size, None) for size in theirs.shape)]
            if not theirs.numel() or any(same_values(part, theirs) for part in (front, back)):
                fields, elements = fields + 1, elements + theirs.numel()
    return fields, elements
