"""One sample's share of a field: which of its values are bad, and how its numbers are put into words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stepwatch.report.tensors import Array, Flags, Tensor
from stepwatch.report.view import Cell
from stepwatch.schema.records import Defect, Node
from stepwatch.text.explanation import number

SLICE_LENGTH = 24


@dataclass(frozen=True, eq=False)
class Piece:
    name: str
    values: Array
    bad: Flags
    words: Array | None = None
    """The text of each token that was decoded."""
    start: int = 0
    """Where the samples are joined end to end, the place in the batch at which this one begins."""
    is_stacked: bool = False
    """It may have been padded to the size of the others."""
    is_too_long: bool = False
    """Its length is at fault, and not its values."""

    @property
    def is_whole(self) -> bool:
        return self.values.dtype.kind != "f"

    @property
    def problem(self) -> str:
        if not self.bad.any():
            return ""
        count, first = int(self.bad.sum()), place(int(self.bad.argmax()), self.bad.shape)
        if self.is_too_long:
            return f"{count:,} too many, from {first} on"
        kinds = np.unique(self.values[self.bad])
        some = ", ".join(map(value_text, kinds[:3])) + (", ..." if len(kinds) > 3 else "")
        return f"{count:,} bad ({some}), first at {first}"

    def cell(self, at: int) -> Cell:
        return Cell(value_text(self.values.flat[at]), bool(self.bad.flat[at]), place(at, self.values.shape))

    def cells(self, length: int = SLICE_LENGTH) -> list[Cell]:
        return [*map(self.cell, around(self.bad, length))]


def around(bad: Flags, length: int) -> range:
    """The places around the first bad value, or else the first ones."""
    start = max(0, min(int(bad.argmax()) - length // 3, bad.size - length)) if bad.any() else 0
    return range(start, min(start + length, bad.size))


def place(position: int, shape: tuple[int, ...]) -> str:
    return f"[{', '.join(str(index) for index in np.unravel_index(position, shape))}]"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def bad_values(values: Array, defect: Defect | None) -> Flags:
    bad: Flags = ~np.isfinite(values)
    if defect:
        judged = np.trunc(values) if defect.whole_numbers and values.dtype.kind == "f" else values
        # As float64, or a bound would be rounded to the field's own precision.
        bad = bad | (judged < np.float64(defect.low)) | (judged > np.float64(defect.high))
        if defect.longest is not None and values.ndim:
            bad = bad | _beyond(values, defect.longest)
        if defect.ignore is not None:
            bad &= values != np.float64(defect.ignore)
    return np.asarray(bad)


def _beyond(values: Array, longest: int) -> Flags:
    """What lies past the last position, without the padding that ends the shorter rows."""
    is_late = np.broadcast_to(np.arange(values.shape[-1]) >= longest, values.shape)
    if not is_late.any():
        return is_late
    kinds, counts = np.unique(values[is_late], return_counts=True)
    is_token = values != kinds[counts.argmax()]
    return np.asarray(is_late & np.logical_or.accumulate(is_token[..., ::-1], axis=-1)[..., ::-1])


def statistics(values: Array) -> str:
    is_finite = np.isfinite(values)
    finite, parts = values if is_finite.all() else values[is_finite], []
    if finite.size:
        parts.append(f"{value_text(finite.min())} to {value_text(finite.max())}")
        if values.dtype.kind == "f":
            with np.errstate(all="ignore"):
                parts.append(f"mean {number(float(finite.mean(dtype=np.float64)))}")
    if finite.size < values.size:
        counts = {"NaN": int(np.isnan(values).sum()), "Inf": int(np.isinf(values).sum())}
        parts += [f"{count:,} {name}" for name, count in counts.items() if count]
    return ", ".join(parts) or "empty"


def value_text(value: np.generic) -> str:
    return number(float(value.item())) if value.dtype.kind == "f" else str(value)


def describe(tensors: list[Tensor]) -> str:
    """Of one tensor, or of a list that has one for each sample."""
    axes = zip(*(tensor.shape for tensor in tensors), strict=False)
    shape = ", ".join("..".join(dict.fromkeys((str(min(lengths)), str(max(lengths))))) for lengths in axes)
    return f"a list of {len(tensors):,}, each " * (len(tensors) > 1) + f"{tensors[0].dtype} [{shape}]"


def tensor_keys(node: Node) -> Iterator[str]:
    """In the batch's own order, which its file does not keep."""
    if node.kind in ("tensor", "array") and node.key is not None:
        yield node.key
    for child in node.children:
        yield from tensor_keys(child)
