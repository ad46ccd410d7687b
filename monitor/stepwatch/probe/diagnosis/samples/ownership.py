"""Which elements of a batch came from which sample: known from the loader, measured, or else guessed from shapes."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.samples.collation import NOBODY, along, axis_of, is_even, owners_in
from stepwatch.probe.diagnosis.samples.concatenated import owners_of_edges, owners_of_entries, owners_when_joined
from stepwatch.probe.diagnosis.samples.own_order import may_have_own_order, owners_in_own_order
from stepwatch.probe.diagnosis.samples.reload_samples import (
    Fields,
    Path,
    collates_by_chance,
    collating,
    differing,
    fields_of,
    is_fixed,
    load_all,
)
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.runtime.torch_compat import is_nested

_known: weakref.WeakKeyDictionary[Batch, Ownership] = weakref.WeakKeyDictionary()


class Blame(NamedTuple):
    positions: Sequence[int] = ()
    """Among the batch's indices. Where it has none, these are rows."""
    rows: Sequence[int] = ()
    is_proved: bool = False
    packed_rows: Sequence[int] = ()
    """Where each row holds several samples, the rows that these lie in. `rows` then counts samples."""
    is_sound: bool = False
    """They set the fault off, but its cause lies in the model, in the rest of the batch or in chance."""

    @property
    def is_bad(self) -> bool:
        """Whether there are samples that the data is better without."""
        return bool(self) and self.is_proved and not self.is_sound

    def __bool__(self) -> bool:
        return bool(self.positions)


@dataclass
class Ownership:
    count: int
    owners: Fields
    is_certain: bool
    size: int | None = None
    """The number of rows, which is less than `count` after a collate function that filters."""
    by_chance: frozenset[Path] = frozenset()
    """Fields that the collate function makes differently each time. It may have mixed their samples."""
    joined: Sequence[Tensor] = ()
    """Where the batch lists its samples, the owner of each entry of what the script may join them to."""

    @property
    def vectors(self) -> list[Tensor]:
        """The owner of each row, node, edge or box: one vector for each way in which a field is divided."""
        found = [owners.reshape(-1) for owners in self.owners.values() if axis_of(owners) is not None]
        return [*{tuple(vector.tolist()): vector for vector in found}.values()]

    @property
    def rows(self) -> Tensor | None:
        """The owner of each row. None where the samples are listed, or joined end to end."""
        stacked = [v for v in self.vectors if is_even(v, self.count) or len(v) == self.size == len(v.unique())]
        return min(stacked, key=len, default=None)

    def blame(self, positions: Sequence[int], *, is_proved: bool) -> Blame:
        owners = self.rows
        rows = positions if owners is None else [row for row, at in enumerate(owners.tolist()) if at in positions]
        packed = next((each for each in self.owners.values() if each.dim() == 2 and min(each.shape) > 1), None)
        if owners is not None or packed is None:
            return Blame(positions, rows, is_proved)
        packed_rows = [row for row, own in enumerate(packed.tolist()) if not {*positions}.isdisjoint(own)]
        return Blame(positions, rows, is_proved, packed_rows)

    def holders(self, path: Path, marked: Tensor) -> Blame:
        """The samples that hold the marked elements of a field."""
        if (owners := self.owners.get(path)) is None:
            return Blame()
        positions = sorted({*owners.expand(marked.shape)[marked.cpu()].unique().tolist()} - {NOBODY})
        return self.blame(positions, is_proved=self.is_certain and path not in self.by_chance)

    def elements_of(self, positions: Sequence[int], path: Path, shape: torch.Size) -> Tensor | None:
        """True at each element of a field that is one of these samples'. None where its owners are unknown."""
        if (owners := self.owners.get(path)) is None:
            return None
        return torch.isin(owners, torch.tensor(positions, dtype=owners.dtype, device="cpu")).expand(shape)

    def sole_owner(self, paths: Sequence[Path]) -> int | None:
        """The sample that all these fields belong to, in a batch that lists its samples."""
        found = [self.owners.get(path) for path in paths]
        owners = {None if each is None or each.dim() else int(each) for each in found}
        return owners.pop() if len(owners) == 1 else None

    def suggested(self, along_axes: Sequence[Tensor]) -> list[list[int]]:
        """Whose the bad positions of a computed tensor are, for each way in which it may be laid out."""
        rows = torch.arange(self.count, device="cpu") if self.rows is None else self.rows
        vectors = [rows, *self.vectors, *self.joined]
        found = [vector[axis] for axis in along_axes for vector in vectors if len(vector) == len(axis)]
        if along_axes and len(along_axes[0]) > len(rows) > 0 and len(along_axes[0]) % len(rows) == 0:
            flat = along_axes[0]
            found += [rows[flat.view(len(rows), -1).any(1)], rows[flat.view(-1, len(rows)).any(0)]]
        distinct = dict.fromkeys(tuple(sorted({*owners.tolist()} - {NOBODY})) for owners in found)
        return [[*positions] for positions in distinct if positions]

    def is_plainly_by_row(self, along_axes: Sequence[Tensor]) -> bool:
        """Whether a tensor's first axis, and no other, is as long as the batch, or as its nodes or boxes."""
        lengths = [len(axis) for axis in along_axes]
        # A batch of texts has no fields.
        sizes = [*map(len, self.vectors)] if self.owners else [self.count]
        fitting = [size for size in sizes if [size] == lengths[:1]]
        return self.is_certain and (self.count == 1 or (len(fitting) == 1 and lengths[0] not in lengths[1:2]))


def ownership_of(batch: Batch) -> Ownership:
    if batch not in _known:
        _known[batch] = _find(batch)
    return _known[batch]


def indices_by_row(batch: Batch) -> list[int] | None:
    """In the order of fetching where the batch has no rows, or their order could not be measured."""
    ownership = ownership_of(batch) if can_collate_again(batch) or may_have_own_order(batch) else None
    rows = ownership.rows if ownership and ownership.is_certain else None
    return batch.indices() if rows is None or NOBODY in rows else batch.samples(rows.tolist())


def can_collate_again(batch: Batch) -> bool:
    return batch.custom_collate is not None and len(batch.loader_indices() or ()) > 1 and bool(batch.kept)


def _find(batch: Batch) -> Ownership:
    size, fields = batch.size or 0, {path: t for path, t in fields_of(batch).items() if not is_nested(t)}
    count = len(batch.loader_indices() or ()) if batch.custom_collate else 0
    if (count or size) == 1:
        return Ownership(1, dict.fromkeys(fields, torch.tensor(0, device="cpu")), is_certain=True)
    with contained("measuring a collate function"):
        if can_collate_again(batch) and (items := load_all(batch)):
            with collating(batch) as collate:
                owners = owners_in(batch, collate, items)
                inexact = differing(fields, collate(items)) if owners else frozenset()
            if owners:
                by_chance = (
                    inexact if inexact and (is_fixed(batch) or collates_by_chance(batch, items)) else frozenset()
                )
                return Ownership(count, owners, True, size, by_chance, owners_when_joined(fields, owners))
    is_reordered, keys = False, batch.loader_indices() or []
    with contained("measuring a dataset's order"):
        if may_have_own_order(batch) and (own := owners_in_own_order(batch, keys)) is not None:
            if own:
                return Ownership(len(keys), own, True, size)
            is_reordered = True
    is_stacked = batch.custom_collate is None and batch.source is not None
    guesses = {path: _by_shape(batch, path, tensor, is_stacked=is_stacked) for path, tensor in fields.items()}
    is_square = any(tensor.shape[:2] == (size, size) for tensor in fields.values())
    is_certain = not is_reordered and (batch.custom_collate is None or not (count or is_square))
    return Ownership(size, {path: owners for path, owners in guesses.items() if owners is not None}, is_certain)


def _by_shape(batch: Batch, path: Path, tensor: Tensor, *, is_stacked: bool) -> Tensor | None:
    size = batch.size or 0
    rows = torch.arange(size, device="cpu")
    if is_stacked and tensor.shape[:1] == (size,):
        return along(rows, 0, tensor.dim())
    if (row := _place_in_a_list(batch, path)) is not None:
        return rows[row]
    if not tensor.is_meta and (owners := owners_of_edges(batch, tensor)) is not None:
        return along(owners, 1, 2)
    if size in tensor.shape[:2]:
        return along(rows, tensor.shape.index(size), tensor.dim())
    if tensor.dim() and not tensor.is_meta and (owners := owners_of_entries(batch, len(tensor), tensor)) is not None:
        return along(owners, 0, tensor.dim())
    return None


def _place_in_a_list(batch: Batch, path: Path) -> int | None:
    """For a batch that is a list of samples and not a stack of them. The innermost list of its size counts."""
    fields = fields_of(batch)
    for depth, key in reversed([*enumerate(path)]):
        siblings = {p[depth]: t for p, t in fields.items() if p[:depth] == path[:depth]}
        stacked = all(tensor.dim() and tensor.size(0) == batch.size for tensor in siblings.values())
        if isinstance(key, int) and set(siblings) == set(range(batch.size or 0)) and not stacked:
            return key
    return None
