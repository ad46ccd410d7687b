"""Which rows of a batch are guilty.

Shapes suggest rows. The proof is a re-run with those rows swapped for others, in which the fault must vanish.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stepwatch.probe.batches import Batch
from stepwatch.probe.diagnosis.rerun import Field, Observed, Outcome, Rerun, Substitute
from stepwatch.probe.diagnosis.sandbox import Abort
from stepwatch.records import Defect

SEARCH_SECONDS = 2.5
_DONORS_TRIED = 4


class Inconclusive(Exception):
    pass


class Trial(NamedTuple):
    """A way to ask whether the step fails, with its own batch or with another in its place."""

    rerun: Rerun
    fails: Callable[[Outcome], bool]
    other_batch: Substitute = lambda field, tensor: tensor


def defective(tensor: Tensor, defect: Defect) -> Tensor:
    """True at each value that is outside the defect's range, or is not finite."""
    values = tensor.cpu().double()
    # A float field that is used as an index is cut to whole numbers first.
    judged = values.trunc() if defect.whole_numbers else values
    bad = ~(values.isfinite() & (judged >= defect.low) & (judged <= defect.high))
    return bad if defect.ignore is None else bad & (values != defect.ignore)


def rows_of(field: Field, bad: Tensor) -> list[int]:
    """The rows that hold the marked elements of a batch field."""
    size, bad = field.batch.size, bad.cpu()
    if size is None or not bad.any():
        return []
    if (row := own_row(field)) is not None:
        return [row]
    if size == 1:
        return [0]
    if (axis := _row_axis(bad, size)) is not None:
        return _positions(bad.movedim(axis, 0).reshape(size, -1).any(1))
    if bad.dim() and (owners := _owners(field, size)) is not None:
        return sorted(set(owners[bad.reshape(len(bad), -1).any(1)].tolist()))
    return []


def own_row(field: Field) -> int | None:
    """The row that a field belongs to, in a batch that is a list of samples and not a stack of them."""
    batch = field.batch
    path = batch.paths[batch.names.index(field.name)]
    for depth, key in enumerate(path):
        siblings = {p[depth]: t for p, t in zip(batch.paths, batch.tensors, strict=True) if p[:depth] == path[:depth]}
        stacked = all(tensor.dim() and len(tensor) == batch.size for tensor in siblings.values())
        if isinstance(key, int) and set(siblings) == set(range(batch.size or 0)) and not stacked:
            return key
    return None


def suggested_rows(along_axes: Sequence[Tensor], size: int) -> list[list[int]]:
    """What the bad positions of a tensor mean in rows, for each way in which it may be laid out; likeliest first."""
    found = [_positions(axis) for axis in along_axes if len(axis) == size]
    if along_axes and len(along_axes[0]) > size and len(along_axes[0]) % size == 0:
        found += [_positions(along_axes[0].view(size, -1).any(1)), _positions(along_axes[0].view(-1, size).any(0))]
    return [rows for rows in found if rows]


def guilty_rows(trial: Trial, batch: Batch, suggestions: list[list[int]]) -> list[int] | None:
    """The rows without which the step passes; None where that cannot be established."""
    (rerun, fails, other_batch), size = trial, batch.size or 0
    if size < 2 or not any(f.batch is batch and _row_axis(f.tensor, size) is not None for f in rerun.fields):
        return None
    deadline = min(rerun.scene.deadline, time.monotonic() + SEARCH_SECONDS)

    def fails_with(rows: Sequence[int]) -> bool:
        """Row i of the re-run is row rows[i] of the batch."""

        def substitute(field: Field, tensor: Tensor) -> Tensor:
            tensor = other_batch(field, tensor)
            axis = _row_axis(tensor, size) if field.batch is batch else None
            return tensor if axis is None else tensor.index_select(axis, torch.tensor(rows, device=tensor.device))

        if time.monotonic() > deadline:
            raise Inconclusive
        outcome = rerun.run(Observed(rerun.scene), substitute)
        if isinstance(outcome.error, Abort):
            raise Inconclusive
        return fails(outcome)

    try:
        for rows in suggestions:
            others = [row for row in range(size) if row not in rows]
            if others and not fails_with(_keeping(others, others, size)):
                return rows
        suspected = {row for rows in suggestions[:1] for row in rows}
        donors = sorted(range(size), key=lambda row: row in suspected)[:_DONORS_TRIED]
        donor = next((row for row in donors if not fails_with([row] * size)), None)
        if donor is None:
            return None
        return (
            _bisect(
                [row for row in range(size) if row != donor], lambda kept: fails_with(_keeping(kept, [donor], size))
            )
            or None
        )
    except Inconclusive:
        return None


def _keeping(kept: Collection[int], donors: Sequence[int], size: int) -> list[int]:
    return [row if row in kept else donors[row % len(donors)] for row in range(size)]


def _bisect(rows: list[int], fails_keeping: Callable[[list[int]], bool]) -> list[int]:
    if not fails_keeping(rows):
        return []
    if len(rows) == 1:
        return rows
    middle = len(rows) // 2
    return _bisect(rows[:middle], fails_keeping) + _bisect(rows[middle:], fails_keeping)


def _row_axis(tensor: Tensor, size: int) -> int | None:
    return next((axis for axis, length in enumerate(tensor.shape[:2]) if length == size), None)


def _owners(field: Field, size: int) -> Tensor | None:
    """The row of each entry of a field that was concatenated: from a row vector, lengths or offsets beside it."""
    total, own = len(field.tensor), field.tensor
    vectors = [tensor.cpu() for tensor in field.batch.tensors if tensor.dim() == 1 and tensor is not own]
    for vector in [*vectors, *([own[:, 0].cpu()] if own.dim() == 2 else [])]:
        whole = vector.long()
        if not len(whole) or not bool((whole == vector).all()) or int(whole.min()) < 0:
            continue
        ascending = bool((whole.diff() >= 0).all())
        if len(whole) == total and ascending and 0 < int(whole.max()) < size:
            return whole
        if len(whole) == size and int(whole.sum()) == total:
            return torch.repeat_interleave(whole)
        if len(whole) in (size, size + 1) and ascending and int(whole[0]) == 0 and size <= int(whole[-1]) <= total:
            return torch.bucketize(torch.arange(total), whole, right=True) - 1
    return None


def _positions(mask: Tensor) -> list[int]:
    return mask.nonzero().flatten().tolist()
