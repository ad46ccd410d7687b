"""An index that fails because its bound is a size of the batch or of a part of the data. No sample is to blame."""

from __future__ import annotations

from torch import Tensor

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.explain.bad_labels import Verdict
from stepwatch.probe.guards.violations import Violation


def verdict_on_the_bound(violation: Violation, indexed: Tensor, batch: Batch, field: Tensor | None) -> Verdict | None:
    """`indexed` was computed from the batch. `field` is the batch field that is the index, if it may hold lengths."""
    size, rows, shape = int(violation.high) + 1, len(batch.loader_indices() or ()), [*indexed.shape]
    if violation.for_classes or shape.count(size) != 1:
        return None
    if size == shape[0] == rows and batch.is_left_over and max(violation.values) < (batch.origin.batch_size or 0):
        return Verdict(
            f"no sample is to blame: the index picks among the rows of a tensor of shape {tuple(shape)}, and this "
            f"last batch has only {rows} of the usual {batch.origin.batch_size}",
            "index the right dimension, as in gather(1, index), or take the batch size from the data: x.size(0)",
        )
    is_padded_so = any(each is not None and len(each) > 1 and size in each[:2] for each in batch.shapes)
    are_lengths = field is not None and field.shape == (rows,) and [*violation.values] == [size] and field.min() > 0
    if are_lengths and is_padded_so and size != rows and len(shape) > 2 and size in shape[:2]:
        return Verdict(
            f"no sample is to blame: the batch is padded to {size}, so the index seems to be each sequence's length",
            "positions count from 0, so the last one is at lengths - 1",
        )
    return None


def verdict_on_sample_indices(violation: Violation, batch: Batch, name: str, field: Tensor) -> Verdict | None:
    """For a table with a row for each sample, such as a memory bank."""
    indices, label, size = batch.indices() or [], batch.origin.dataset.label, int(violation.high) + 1
    if violation.for_classes or len(indices) < 2 or field.tolist() != indices or not (label and label.length):
        return None
    return Verdict(
        f"no sample is to blame: field {name} holds each sample's index in the whole dataset, which has "
        f"{label.length:,} samples, and only {size:,} have an entry",
        f"make the table as long as the whole dataset, and not as a Subset or a split of it: {label.length} rows",
    )
