"""A saved batch's fields: what kind of data each one is, and which of its values are bad."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from stepwatch.report import pictures
from stepwatch.report.tensors import Array, Flags, Tensor
from stepwatch.schema.records import Defect, Node
from stepwatch.text.explanation import number

Kind = Literal["scalar", "columns", "tokens", "image", "mask", "other"]
MOST_COLUMNS = 100
"""A longer row of floats is a signal or an embedding, and no table."""
MOST_MASK_CLASSES = 32
_MASK_NAME = re.compile(r"mask|label|seg|target|(^|[._])(y|gt)$", re.I)


@dataclass(frozen=True)
class BatchField:
    name: str
    values: Array
    bad: Flags
    kind: Kind
    """What one sample of it is."""
    longest: int | None = None
    """Set where its length is at fault, and not its values."""


def field_of(name: str, values: Array, size: int, defect: Defect | None) -> BatchField:
    """With its samples along the first axis, also where they came along the second, as sequences for an RNN do."""
    own = defect if defect and defect.field == name else None
    values = values if len(values) == size else values.swapaxes(0, 1)
    kind = _kind(name, values, own)
    return BatchField(name, values, bad_values(values, own), kind, own.longest if own else None)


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


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} [{', '.join(map(str, tensor.shape))}]"


def text_fields(node: Node, size: int, name: str = "") -> Iterator[tuple[str, list[str]]]:
    """The fields that are no tensors but have one value for each sample, such as file names."""
    if len(node.children) == size and all(child.kind == "value" for child in node.children) and not node.names:
        yield name, [str(child.value) for child in node.children]
        return
    for key, child in zip(node.names or range(len(node.children)), node.children, strict=False):
        yield from text_fields(child, size, f"{name}.{key}" if name else str(key))


def tensor_keys(node: Node) -> Iterator[str]:
    """In the batch's own order, which its file does not keep."""
    if node.kind in ("tensor", "array") and node.key is not None:
        yield node.key
    for child in node.children:
        yield from tensor_keys(child)


def _kind(name: str, values: Array, defect: Defect | None) -> Kind:
    sample, whole = np.asarray(values[0]), values.dtype.kind != "f"
    if sample.size <= 1:
        return "scalar" if sample.size else "other"
    if sample.ndim == 1:
        return "tokens" if whole else "columns" if sample.size <= MOST_COLUMNS else "other"
    picture = pictures.channels_last(sample)
    if picture is None:
        return "other"
    if picture.shape[2] > 1:
        return "image"
    if defect and defect.whole_numbers:
        return "mask"
    if _MASK_NAME.search(name):
        return "mask" if whole or np.array_equal(sample, np.round(sample), equal_nan=True) else "image"
    is_photograph = values.dtype == np.uint8 and len(np.unique(sample)) > MOST_MASK_CLASSES
    return "mask" if whole and not is_photograph else "image"
