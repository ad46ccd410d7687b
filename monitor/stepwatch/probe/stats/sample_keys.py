"""Puts each step's dataset indices or stream keys into its record, for a block of steps at once."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stepwatch.probe.runtime.copies import NUMPY_TYPES
from stepwatch.probe.runtime.torch_compat import is_cpu
from stepwatch.probe.stats.tensors import OfCopy
from stepwatch.schema.packed_indices import EVENLY_SPACED, MOST_INDICES
from stepwatch.schema.records import Step
from stepwatch.settings import Capture
from stepwatch.text import redaction

MOST_NAMES = 4096
LONGEST_NAME = 300
Indices = NDArray[np.int64]


class Keyed(Protocol):
    record: Step
    keys: Any
    subsets: Sequence[Any] | None


def fill_in(rows: Sequence[Keyed], capture: Capture) -> None:
    # A stream's keys are part of its batches' content.
    wanted = [row for row in rows if row.keys is not None and (capture == "full" or row.subsets is not None)]
    for _, group in itertools.groupby(wanted if capture != "none" else (), lambda row: id(row.subsets)):
        numbered = []
        for row in group:
            keys = _as_sequence(row.keys)
            if not 0 < len(keys) <= MOST_INDICES:
                continue
            if isinstance(keys[0], int | np.integer):
                numbered.append((row.record, keys))
            elif isinstance(keys[0], str) and capture == "full" and len(keys) <= MOST_NAMES:
                row.record.samples = _names(keys)
        # A sampler's keys may be anything that its dataset takes.
        with contextlib.suppress(TypeError, ValueError, OverflowError, LookupError):
            if numbered:
                _pack(numbered, row.subsets or ())


def _as_sequence(keys: Any) -> Sequence[Any]:
    """Keys on an accelerator are left out, since reading them would wait for it."""
    if type(keys) is OfCopy:
        keys = np.frombuffer(keys.data, NUMPY_TYPES[keys.dtype])
    if isinstance(keys, Tensor | np.ndarray):
        keys = keys.tolist() if isinstance(keys, np.ndarray) or is_cpu(keys) else ()
    if not isinstance(keys, list | tuple | range):
        return [keys]
    if keys and isinstance(keys[0], Tensor):
        return [key.tolist() for key in keys if isinstance(key, Tensor) and is_cpu(key)]
    return keys


def _names(keys: Sequence[Any]) -> tuple[str, ...]:
    names = [str(key)[:LONGEST_NAME] for key in keys]
    # A signed URL carries a credential.
    return tuple(redaction.redact([name]).words[0] if "://" in name else name for name in names)


def _pack(steps: Sequence[tuple[Step, Sequence[int]]], subsets: Sequence[Any]) -> None:
    ends = [*itertools.accumulate(len(keys) for _, keys in steps)]
    indices = np.fromiter(itertools.chain.from_iterable(keys for _, keys in steps), "<i8", ends[-1])
    for subset in subsets:
        indices = _looked_up(subset, indices)
    size = 8 if indices.min() < 0 else (int(indices.max()).bit_length() + 7) // 8 or 1
    prefix, data = bytes([size]), indices.view(np.uint8).reshape(-1, 8)[:, :size].tobytes()
    bends = np.concatenate([[0], np.cumsum(np.diff(indices, 2) != 0)])
    for (record, _), start, end in zip(steps, [0, *ends], ends, strict=False):
        if (end - start) * size > EVENLY_SPACED.size and bends[start] == bends[end - 2]:
            first, second = indices[start : start + 2].tolist()
            record.packed_samples = EVENLY_SPACED.pack(first, second - first, end - start)
        else:
            record.packed_samples = prefix + data[start * size : end * size]


def _looked_up(subset: Any, keys: Indices) -> Indices:
    if isinstance(subset, Tensor | np.ndarray):
        # NumPy refuses a tensor that is on an accelerator.
        return np.asarray(subset)[keys].astype("<i8")
    return np.fromiter(map(subset.__getitem__, keys.tolist()), "<i8", len(keys))
