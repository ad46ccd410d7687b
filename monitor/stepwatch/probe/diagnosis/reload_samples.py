"""Loads a batch's samples again, one by one, for what only that can tell.

A collate function may sort or filter its samples, so that row N is not the Nth index. And when a loader raises, its
error does not say for which sample.
"""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stepwatch.probe.capture import datasets
from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis import reachable
from stepwatch.probe.diagnosis.isolation import ONE_AT_A_TIME, Sandbox, muted
from stepwatch.probe.diagnosis.reachable import Abort
from stepwatch.probe.runtime import randomness, torch_compat, trees
from stepwatch.probe.runtime.torch_compat import is_cpu
from stepwatch.probe.stats.transfers import same_values

SECONDS = 3
_Fields = dict[tuple[Any, ...], Tensor]


def failing_positions(batch: Batch) -> list[int]:
    """Positions among the batch's indices at which the dataset raises, or gives what cannot be stacked."""
    loaded = {}
    with contextlib.suppress(Abort), _undisturbing(batch):
        loaded = {} if batch.dataset is None else dict(_items(batch))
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
    if batch.dataset is None:
        return []
    singles: dict[int, _Fields] = {}
    with contextlib.suppress(Abort), _undisturbing(batch):
        for position, item in _items(batch):
            with contextlib.suppress(Exception):
                single = Batch(batch.custom_collate([item]))
                singles[position] = dict(zip(single.paths, single.tensors, strict=True))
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
def _undisturbing(batch: Batch) -> Iterator[None]:
    """What loading changes, such as a counter, a transform's generator or the data itself, is as before afterwards."""
    can_stop_writes = torch_compat.Feature.RERUNS not in torch_compat.missing
    with (
        ONE_AT_A_TIME,
        randomness.preserved(),
        muted(),
        reachable.preserved([batch.dataset, batch.custom_collate], with_datasets=True),
        _WriteProtection(math.inf) if can_stop_writes else contextlib.nullcontext(),
    ):
        yield


class _WriteProtection(Sandbox):
    def run(self, op: torch_compat.Operator, args: list[Any], kwargs: dict[str, Any]) -> Any:
        # It may wrap the dataset's own array.
        return super().run(op, [args[0].clone()] if "lift_fresh" in op.name() else args, kwargs)


def _items(batch: Batch) -> Iterator[tuple[int, Any]]:
    deadline = time.monotonic() + SECONDS
    for position, key in enumerate(batch.loader_indices() or ()):
        if time.monotonic() > deadline:
            return
        dataset, index = datasets.beneath_subsets(batch.dataset, key)
        try:
            yield position, dataset[index]
        except Exception as error:
            if isinstance(error, Abort) or "read-only" in str(error):
                # It met a protection of ours, which says nothing about the sample.
                return
            yield position, error


def _fits_another_row_better(batch: Batch, single: _Fields, likeness: tuple[int, int]) -> bool:
    return any(_likeness(batch, other, single) > likeness for other in range(batch.size or 0))


def _likeness(batch: Batch, row: int, single: _Fields) -> tuple[int, int]:
    """In how many fields, and elements, a row equals a sample that was collated alone, padding aside.

    The elements count because a short sample may be how a longer one begins.
    """
    fields = elements = 0
    for path, whole in zip(batch.paths, batch.tensors, strict=True):
        alone = single.get(path)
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
