"""A 64-bit hash of each sample of a batch, from the values that are on the host."""

from __future__ import annotations

import functools
import math
import re
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.runtime import trees
from stepwatch.probe.runtime.copies import NUMPY_TYPES
from stepwatch.probe.runtime.torch_compat import is_cpu
from stepwatch.probe.stats.tensors import OfCopy
from stepwatch.probe.stats.transfers import readable, sample_stride

MOST_FIELDS = 16
MOST_COLUMNS = 1024
"""Of a wider sample, this many values are read, from all over it."""
MOST_VALUES = 2**20
MOST_ROWS = 2**16
_ROWS_JUDGED = 16
_IDENTIFIER = re.compile(r"name|file|path|(^|[._])(u?id|idx|index|key)$", re.I)
Hashes = NDArray[np.uint64]
Table = NDArray[Any]


class Fingerprint(NamedTuple):
    digest: int
    samples: Hashes | None
    """None where the fields do not have one row for each sample."""
    inputs: Hashes
    """Of the widest field alone."""


def fingerprint(batch: Batch) -> Fingerprint | None:
    """Zeros at the end of a row do not count, so padding with them changes nothing."""
    if not (tables := _tables(batch)):
        return None
    fields = [_hash_rows(table) for table in tables]
    digest = zlib.crc32(b"".join([field.tobytes() for field in fields]))
    rows = len(batch.keys) if isinstance(batch.keys, list) else len(fields[0])
    inputs = max(zip(tables, fields, strict=True), key=lambda pair: pair[0].shape[1])[1]
    if any(len(field) != rows for field in fields) or isinstance(batch.keys, int):
        return Fingerprint(digest, None, inputs)
    return Fingerprint(digest, np.stack(fields, 1) @ _weights()[-len(fields) :], inputs)


def rows_of(tensor: torch.Tensor) -> Hashes | None:
    """Its first rows, as `inputs` has them."""
    if not (is_cpu(tensor) and tensor.layout is torch.strided and tensor.numel()):
        return None
    rows = min(MOST_ROWS, MOST_VALUES // min(tensor[0].numel(), MOST_COLUMNS))
    found = fingerprint(Batch(tensor[:rows]))
    return found.inputs if found else None


def is_continuous(batch: Batch) -> bool:
    """True of pictures and of measurements. Tokens and categories can be equal by chance."""
    table = max(_tables(batch) or [np.zeros((0, 0))], key=lambda table: table.shape[1])[: 4 * _ROWS_JUDGED]
    if table.dtype.kind != "f" and table.dtype != np.uint8:
        return False
    # Oversampling repeats whole rows.
    distinct = [*{row.tobytes(): row for row in table}.values()]
    table = np.stack(distinct[:_ROWS_JUDGED]) if len(distinct) >= _ROWS_JUDGED // 2 else table[:_ROWS_JUDGED]
    different = len(np.unique(table))
    return different >= 64 if table.shape[1] >= 64 else table.shape[1] >= 4 and different > 0.6 * table.size


def _tables(batch: Batch) -> list[Table] | None:
    """Each field but the samples' names, as rows. None if one cannot be read, since labels alone tell nothing."""
    tables = []
    for position, name in enumerate(batch.names[:MOST_FIELDS]):
        shape = batch.shapes[position]
        if shape is None or not batch.kept:
            return None
        if shape and shape.numel() and not (len(shape) == 1 and _IDENTIFIER.search(name)):
            if (table := _table(batch, position, shape)) is None:
                return None
            if table.shape[1] > 1 or table.dtype != np.int64 or not _holds_the_indices(table, batch):
                tables.append(table)
    for path, texts in trees.leaves(batch.skeleton):
        is_text = isinstance(texts, list | tuple) and texts and all(type(text) is str for text in texts)
        if is_text and len(tables) < MOST_FIELDS and not (tables and _IDENTIFIER.search(trees.path_name(path))):
            tables.append(np.array([[zlib.crc32(text.encode(errors="replace"))] for text in texts]))
    return tables


def _holds_the_indices(column: Table, batch: Batch) -> bool:
    """As from a dataset that returns `x, y, index`."""
    if len(batch.names) < 2 or len(column) < 2:
        return False
    values: list[int] = column[:, 0].tolist()
    return values == batch.loader_indices() or (bool(batch.origin.dataset.subsets) and values == batch.indices())


def _table(batch: Batch, position: int, shape: torch.Size) -> Table | None:
    width = math.prod(shape[1:])
    stride = sample_stride(width, MOST_COLUMNS)
    if shape[0] * min(width, MOST_COLUMNS) > MOST_VALUES:
        return None
    if isinstance(kept := batch.kept[position], OfCopy):
        return np.frombuffer(kept.data, NUMPY_TYPES[kept.dtype]).reshape(-1, width)[:, ::stride]
    tensor = readable(batch.tensor(position))
    if tensor is None or not is_cpu(tensor) or tensor.shape != shape:
        return None
    if tensor.is_contiguous() or tensor.numel() <= MOST_VALUES:
        columns = tensor.reshape(-1, width)[:, ::stride]
        return columns.to(columns.dtype if columns.dtype in NUMPY_TYPES else torch.float32, copy=True).numpy()
    return None


def _hash_rows(table: Table) -> Hashes:
    with np.errstate(all="ignore"):
        # Labels are padded with -100.
        values = np.where(table == -100, 0, table) if table.dtype == np.int64 else table
        bits = values.astype(np.float64).view(np.uint64)
    # A product loses the high bits, which are all that a round number has.
    hashes: Hashes = (bits ^ (bits >> np.uint64(32))) @ _weights()[: table.shape[1]]
    return hashes


@functools.cache
def _weights() -> Hashes:
    weights: Hashes = np.random.PCG64(0).random_raw(MOST_COLUMNS + MOST_FIELDS) | np.uint64(1)
    return weights
