"""Which rows of a batch are guilty.

Shapes suggest rows. The proof is a re-run with those rows swapped for others, in which the fault must vanish.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.concatenated import owners_along, owners_of_edges, owners_of_entries
from stepwatch.probe.diagnosis.reachable import Abort
from stepwatch.probe.diagnosis.rerun import Field, Observed, Outcome, Rerun, Substitute
from stepwatch.schema.records import Defect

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
    if (owners := owners_of_edges(field.batch, field.tensor)) is not None:
        return _rows_among(owners, bad.any(0))
    if (axis := _row_axis(bad, size)) is not None:
        return _positions(bad.movedim(axis, 0).reshape(size, -1).any(1))
    if bad.dim() and (owners := owners_of_entries(field.batch, len(bad), field.tensor)) is not None:
        return _rows_among(owners, bad.reshape(len(bad), -1).any(1))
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


def suggested_rows(along_axes: Sequence[Tensor], batch: Batch) -> list[list[int]]:
    """What the bad positions of a tensor mean in rows, for each way in which it may be laid out; likeliest first."""
    size = batch.size or 1
    found = [_positions(axis) for axis in along_axes if len(axis) == size]
    if along_axes and len(along_axes[0]) != size and (owners := owners_along(batch, len(along_axes[0]))) is not None:
        # Another axis may have the batch's size by chance.
        found.insert(0, _rows_among(owners, along_axes[0]))
    if along_axes and len(along_axes[0]) > size and len(along_axes[0]) % size == 0:
        found += [_positions(along_axes[0].view(size, -1).any(1)), _positions(along_axes[0].view(-1, size).any(0))]
    return [rows for rows in found if rows]


def are_few(rows: list[int], batch: Batch) -> bool:
    """What happens in most rows is no sample's fault."""
    size = batch.size or 0
    return len(rows) <= size / 2 or size <= 2


def guilty_rows(trial: Trial, batch: Batch, suggestions: list[list[int]]) -> list[int] | None:
    """The rows without which the step passes; None where that cannot be established."""
    with contextlib.suppress(Inconclusive):
        return _Search(trial, batch).guilty_rows(suggestions)
    return None


def rows_that_fail_alone(trial: Trial, batch: Batch) -> list[int]:
    """For an error whose cause is unknown. It may lie in how rows stand to each other, as in an unsorted batch."""
    with contextlib.suppress(Inconclusive):
        search = _Search(trial, batch)
        # Samples that are joined end to end would stay put, while their offsets moved.
        if not search.swaps_every_field:
            return []
        rows = search.guilty_rows([]) or []
        if are_few(rows, batch) and all(search.fails_with([row] * search.size) for row in rows):
            return rows
    return []


class _Search:
    def __init__(self, trial: Trial, batch: Batch) -> None:
        self._trial, self._batch, self.size = trial, batch, batch.size or 0
        fields = [field.tensor for field in trial.rerun.fields if field.batch is batch and field.tensor.dim()]
        has_rows = [_row_axis(tensor, self.size) is not None for tensor in fields]
        if self.size < 2 or not any(has_rows):
            raise Inconclusive
        self.swaps_every_field = all(has_rows)
        self._deadline = min(trial.rerun.scene.deadline, time.monotonic() + SEARCH_SECONDS)

    def fails_with(self, rows: Sequence[int]) -> bool:
        """Row i of the re-run is row rows[i] of the batch."""
        rerun, fails, other_batch = self._trial

        def substitute(field: Field, tensor: Tensor) -> Tensor:
            tensor = other_batch(field, tensor)
            axis = _row_axis(tensor, self.size) if field.batch is self._batch else None
            return tensor if axis is None else tensor.index_select(axis, torch.tensor(rows, device=tensor.device))

        if time.monotonic() > self._deadline:
            raise Inconclusive
        outcome = rerun.run(Observed(rerun.scene), substitute)
        if isinstance(outcome.error, Abort):
            raise Inconclusive
        return fails(outcome)

    def guilty_rows(self, suggestions: list[list[int]]) -> list[int] | None:
        size = self.size
        for rows in suggestions:
            others = [row for row in range(size) if row not in rows]
            if others and not self.fails_with(_keeping(others, others, size)):
                return rows
        suspected = {row for rows in suggestions[:1] for row in rows}
        donors = sorted(range(size), key=lambda row: row in suspected)[:_DONORS_TRIED]
        donor = next((row for row in donors if not self.fails_with([row] * size)), None)
        if donor is None:
            return None
        rest = [row for row in range(size) if row != donor]
        return _bisect(rest, lambda kept: self.fails_with(_keeping(kept, [donor], size))) or None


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


def _rows_among(owners: Tensor, bad: Tensor) -> list[int]:
    return sorted(set(owners[bad].tolist()))


def _positions(mask: Tensor) -> list[int]:
    return mask.nonzero().flatten().tolist()
