"""Divides a saved batch among its samples: as the probe measured it, or else only as far as its shapes leave no doubt.

A sample is known by its position, as in `Owners`. Without owners, a position is a row.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stepwatch.report.fields import Piece, bad_values
from stepwatch.report.tensors import Array, Flags, Tensor
from stepwatch.schema.records import Manifest, Node, Passage

NOBODY = -1
_ALIGNED = re.compile(r"mask|position|type_ids|segment", re.I)


class Leaf(NamedTuple):
    node: Node
    path: tuple[str | int, ...]
    lists: tuple[int, ...]
    """The depths at which the path goes through a list with one item for each sample."""

    def name(self, without: int | None = None) -> str:
        keys = [str(key) for depth, key in enumerate(self.path) if depth != without]
        return ".".join(key for key in keys if not key.startswith("_")) or "0"


@dataclass(frozen=True)
class _Field:
    name: str
    values: Array
    bad: Flags
    words: Array | None
    owners: Array
    """They broadcast to the values."""
    axis: int | None
    """The one along which the owner varies."""
    is_stacked: bool
    """Every sample has as many rows as every other."""
    is_too_long: bool

    def pieces(self, position: int) -> Iterator[Piece]:
        def piece(name: str, index: tuple[object, ...], start: int = 0, is_stacked: bool = False) -> Piece:
            values, bad = np.asarray(self.values[index]), np.asarray(self.bad[index])  # type: ignore[index]
            words = None if self.words is None else np.asarray(self.words[index])  # type: ignore[index]
            return Piece(name, values, bad, words, start, is_stacked, self.is_too_long)

        own = self.owners == position
        if not own.any():
            return
        if own.size == 1 and self.axis is None:
            yield piece(self.name, (...,))
        elif self.axis is None:
            own = np.broadcast_to(own, self.values.shape)
            yield piece(self.name, (own,), int(own.argmax()) % own.shape[-1])
        else:
            rows, before = np.flatnonzero(own), (slice(None),) * self.axis
            if not self.is_stacked:
                yield piece(self.name, (*before, rows), int(rows[0]))
                return
            for row in rows:
                yield piece(f"{self.name}, row {row}" if len(rows) > 1 else self.name, (*before, row), is_stacked=True)


class Samples:
    def __init__(self, manifest: Manifest, tensors: dict[str, Tensor]) -> None:
        saved, self._manifest = manifest.batch, manifest
        self.size = (saved.owners and len(saved.members)) or saved.size or 0
        leaves = [*_leaves(saved.content, self.size)] if saved.content else []
        arrays = {
            key: (leaf, tensor.values)
            for leaf in leaves
            if leaf.node.kind != "value" and (tensor := tensors.get(key := leaf.node.key or ""))
            if tensor.values is not None
        }
        self.is_measured = bool(saved.owners)
        # A batch class's private notes, such as where each graph begins, repeat the names of its fields.
        self.notes = {key for key in arrays if "#" in key and self.is_measured and key not in saved.owners}
        owners = _stored_owners(manifest, arrays) if saved.owners and self.size > 1 else _by_shape(arrays, self.size)
        self._depth = _depth_of_the_list({key: arrays[key][0] for key in owners if not owners[key].ndim}, owners)
        self.names = {key: self._name(key, leaf, owners.get(key)) for key, (leaf, _) in arrays.items()}
        """Each field's name, without its place in a list of samples."""
        self._fields = [self._field(key, arrays[key][1], owners[key]) for key in arrays if key in owners]
        self.shared = [
            self._whole(key, values) for key, (_, values) in arrays.items() if key not in (*owners, *self.notes)
        ]
        self._listed = {
            (leaf.path[: self._depth], leaf.path[self._depth]): int(owners[key])
            for key, (leaf, _) in arrays.items()
            if self._depth in leaf.lists and key in owners and not owners[key].ndim
        }
        self._values = [leaf for leaf in leaves if leaf.node.kind == "value" and leaf.lists]

    def pieces(self, position: int) -> list[Piece]:
        return [piece for field in self._fields for piece in field.pieces(position)]

    @functools.cached_property
    def marked(self) -> set[int]:
        """The samples that hold a bad value."""
        owners = (np.broadcast_to(f.owners, f.bad.shape)[f.bad] for f in self._fields if f.bad.any())
        return {int(owner) for found in owners for owner in np.unique(found)}

    @functools.cached_property
    def _by_row(self) -> list[int]:
        """The owner of each row. Empty where the samples are listed, packed or joined end to end."""
        return min((f.owners.ravel().tolist() for f in self._fields if f.is_stacked), key=len, default=[])

    def rows(self, position: int) -> list[int]:
        if self._by_row:
            return [row for row, owner in enumerate(self._by_row) if owner == position]
        packed = next((f for f in self._fields if f.axis is None and f.owners.ndim == 2), None)
        return np.flatnonzero((packed.owners == position).any(1)).tolist() if packed else []

    def texts(self, position: int) -> dict[str, str]:
        """What is no tensor, such as a file's name."""
        found = {}
        for leaf in self._values:
            depth = self._depth if self._depth in leaf.lists else leaf.lists[-1]
            # The batch's own parts may happen to be as many as its samples.
            if (depth or self.size > 2) and self._owner_of_item(leaf.path[:depth], leaf.path[depth]) == position:
                found[leaf.name(depth)] = str(leaf.node.value)
        return found

    def _owner_of_item(self, path: tuple[str | int, ...], item: str | int) -> int | None:
        if (path, item) in self._listed:
            return self._listed[path, item]
        if len(self._by_row) == self.size:
            return self._by_row[int(item)]
        return int(item) if self._is_in_order else None

    @functools.cached_property
    def _is_in_order(self) -> bool:
        orders = (field.owners[field.owners != NOBODY] for field in self._fields)
        are_listed_in_order = all(item == owner for (_, item), owner in self._listed.items())
        return are_listed_in_order and all((np.diff(order) >= 0).all() for order in orders)

    def _name(self, key: str, leaf: Leaf, owners: Array | None) -> str:
        return leaf.name(self._depth) if owners is not None and not owners.ndim and self._depth in leaf.lists else key

    def _whole(self, key: str, values: Array, is_transposed: bool = False) -> Piece:
        defect = self._manifest.defect
        if defect and self.names.get(defect.field) != self.names[key]:
            defect = None
        bad = bad_values(values.T, defect).T if is_transposed else bad_values(values, defect)
        passage = next((passage for passage in self._manifest.passages if passage.field == key), None)
        words = _words(passage, values) if passage else None
        return Piece(self.names[key], values, bad, words, is_too_long=bool(defect and defect.longest is not None))

    def _field(self, key: str, values: Array, owners: Array) -> _Field:
        axes = [axis for axis, length in enumerate(owners.shape) if length > 1 or (self.size == 1 and owners.ndim)]
        axis = axes[0] if len(axes) == 1 or (axes and self.size == 1) else None
        counts = np.unique(owners, return_counts=True)[1]
        # A few rows each are crops or answers. Many are the nodes or the boxes of samples that happen to be alike.
        has_rows = counts[0] == 1 or (counts[0] <= 10 and axis == 0 and values.ndim > 1 and values[0].size > 8)
        is_stacked = bool(axis is not None and len({*counts.tolist()}) == 1 and has_rows)
        whole = self._whole(key, values, is_transposed=axis == 1 and values.ndim == 2)
        return _Field(whole.name, values, whole.bad, whole.words, owners, axis, is_stacked, whole.is_too_long)


Arrays = dict[str, tuple[Leaf, Array]]


def _leaves(node: Node, size: int, path: tuple[str | int, ...] = (), lists: tuple[int, ...] = ()) -> Iterator[Leaf]:
    """In the batch's own order, which its file does not keep."""
    if node.kind in ("tensor", "array", "value"):
        yield Leaf(node, path, lists)
    is_list = len(node.children) == size and not node.names
    for key, child in zip(node.names or range(len(node.children)), node.children, strict=False):
        yield from _leaves(child, size, (*path, key), (*lists, len(path)) if is_list else lists)


def _stored_owners(manifest: Manifest, arrays: Arrays) -> dict[str, Array]:
    found = {}
    for key, owners in manifest.batch.owners.items():
        shape = arrays[key][1].shape if key in arrays else None
        if shape is None or math.prod(owners.shape) != len(owners.positions) or not owners.positions:
            continue
        fits = len(owners.shape) == len(shape) and all(a in (1, b) for a, b in zip(owners.shape, shape, strict=True))
        if fits or not owners.shape:
            found[key] = np.array(owners.positions).reshape(owners.shape)
    # An attention mask does not change with the tokens, so nothing was measured. It lies over the same positions.
    for key, (_, values) in arrays.items():
        alike = [found[other] for other in found if arrays[other][1].shape == values.shape]
        is_aligned = values.ndim == 2 and alike and all(np.array_equal(alike[0], each) for each in alike)
        if key not in found and is_aligned and alike[0].ndim and _ALIGNED.search(key):
            found[key] = alike[0]
    return found


def _by_shape(arrays: Arrays, size: int) -> dict[str, Array]:
    shapes = [values.shape for _, values in arrays.values() if values.ndim]
    all_fit = all(size in shape[:2] for shape in shapes)
    found = {}
    for key, (leaf, values) in arrays.items() if size else ():
        depth = leaf.lists[-1] if leaf.lists else None
        if depth is not None and (depth or size > 2):
            if not all_fit:
                found[key] = np.array(leaf.path[depth])
                continue
            if depth and size > 1:
                continue
        # Among fields of other lengths, a matrix may be the edges of graphs or a list of boxes.
        if size in values.shape[:2] and (all_fit or (len(values) == size and values.ndim != 2)):
            axis = values.shape.index(size)
            found[key] = np.arange(size).reshape([-1 if each == axis else 1 for each in range(values.ndim)])
            if size == 1 and axis:
                found[key] = np.array(0)
        elif size == 1:
            found[key] = np.array(0)
    return found


def _depth_of_the_list(leaves: dict[str, Leaf], owners: dict[str, Array]) -> int | None:
    """That at which each item is one sample's."""
    for depth in sorted({depth for leaf in leaves.values() for depth in leaf.lists}, reverse=True):
        items = {(leaf.path[: depth + 1], int(owners[key])) for key, leaf in leaves.items() if depth in leaf.lists}
        if len(items) == len({item for item, _ in items}) == len({(item[:-1], owner) for item, owner in items}):
            return depth
    return None


def _words(passage: Passage, values: Array) -> Array | None:
    """Each element's text, or None."""
    words = np.full(values.shape, None, object)
    try:
        line = np.moveaxis(words, passage.axis, -1)[tuple(passage.row)]
        line[passage.start : passage.start + len(passage.pieces)] = passage.pieces
    except (IndexError, ValueError):
        return None
    return words
