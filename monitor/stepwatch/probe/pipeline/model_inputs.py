"""What a model is called with: the scale of its input, and the token ids that its targets should follow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.runtime.torch_compat import is_cpu, is_nested
from stepwatch.probe.stats.tensors import Measure, measure
from stepwatch.probe.stats.transfers import Reading, Readings, readable
from stepwatch.rules.loop.pipeline_facts import Scale, TokenTargets

MOST_TOKENS = 4096
MOST_ID_TENSORS = 4
SHORTEST_SEQUENCE = 4


class Input(NamedTuple):
    place: tuple[int, int]
    """Its position among the call's tensors, and its number of dimensions."""
    rows: int
    width: int
    measure: Measure


def main_input(tensors: Sequence[Tensor], readings: Readings) -> Input | None:
    """The largest tensor, if it has a scale and no other part of a model has made it."""
    sizes = [0 if is_nested(tensor) or not tensor.dim() else tensor.numel() for tensor in tensors]
    if not any(sizes):
        return None
    tensor = tensors[position := sizes.index(max(sizes))]
    if not tensor.is_floating_point() or tensor.grad_fn or (taken := measure(tensor, readings)) is None:
        return None
    return Input((position, tensor.dim()), len(tensor), tensor.numel() // len(tensor), taken)


def scales_of(inputs: Sequence[Input]) -> list[Scale]:
    known = [stats for each in inputs if each.measure.ready and (stats := each.measure.stats())]
    return [Scale(s.min, s.max, s.mean, s.std) for s in known if not (s.nan or s.inf)]


class Tokens:
    """The first rows of one step's token ids and targets."""

    def __init__(self, tensors: Sequence[Tensor], readings: Readings) -> None:
        self._readings = readings
        self._ids: list[tuple[torch.Size, Reading]] = []
        self._targets: list[tuple[int, Reading]] = []
        self._site: Site | None = None
        self._fields: list[NDArray[np.float64]] = []
        for tensor in [ids for each in tensors if (ids := _as_ids(each)) is not None][:MOST_ID_TENSORS]:
            self._ids.append((tensor.shape, readings.take(_first_rows(tensor).reshape(-1))))

    def note_targets(self, targets: Tensor, batch: Batch | None) -> None:
        """`batch` is given where it is as the dataset made it."""
        if self._ids and len(self._targets) < 2 and (values := readable(targets)) is not None:
            self._targets.append((values.numel(), self._readings.take(values.reshape(-1)[:MOST_TOKENS])))
            self._site = sites.here()
            fields = [ids for each in batch.tensors if (ids := _as_ids(each)) is not None] if batch else []
            self._fields = [np.array(_first_rows(ids).tolist()) for ids in fields[:MOST_ID_TENSORS] if is_cpu(ids)]

    @property
    def is_ready(self) -> bool:
        return all(reading.ready for _, reading in (*self._ids, *self._targets))

    def facts(self) -> TokenTargets | None:
        if len(self._targets) != 1:
            return None
        (size, reading), found = self._targets[0], []
        for (rows, length), taken in self._ids:
            # The model may have dropped the last position, which has no next token.
            if size in (rows * length, rows * (length - 1)):
                ids, width = taken.values.reshape(-1, min(length, MOST_TOKENS)), size // rows
                targets = reading.values[: len(ids) * width].reshape(len(ids), -1)
                found.append(([_matches(ids, targets, ahead) for ahead in range(3)], ids))
            # The same, where the sequence comes first.
            if size in (rows * length, (rows - 1) * length) and min(rows, MOST_TOKENS // length) >= SHORTEST_SEQUENCE:
                ids = taken.values.reshape(-1, length).T
                targets = reading.values[: len(reading.values) // length * length].reshape(-1, length).T
                found.append(([_matches(ids, targets, ahead) for ahead in range(3)], ids))
        if not found:
            return None
        # The labels may be among the arguments too. The input is the one that is furthest behind the targets.
        best, ids = max(found, key=lambda each: each[0][2])
        is_from_the_dataset = any(
            _matches(ids, field, 2)[0] > 0.98 for each in self._fields for field in (each, each.T)
        )
        return TokenTargets(self._site, best[2][1], (best[0][0], best[1][0], best[2][0]), is_from_the_dataset)


def _as_ids(tensor: Tensor) -> Tensor | None:
    is_ids = tensor.dtype in (torch.int64, torch.int32) and not is_nested(tensor) and tensor.dim() == 2
    return readable(tensor) if is_ids and tensor.size(1) >= SHORTEST_SEQUENCE else None


def _first_rows(ids: Tensor) -> Tensor:
    return ids[: max(1, MOST_TOKENS // ids.size(1)), :MOST_TOKENS]


def _matches(ids: NDArray[np.float64], targets: NDArray[np.float64], ahead: int) -> tuple[float, int]:
    """The share of the targets that equal the input so many positions ahead, and how many were compared."""
    rows, width = min(len(ids), len(targets)), min(ids.shape[1] - ahead, targets.shape[1])
    later, targets = ids[:rows, ahead : ahead + width], targets[:rows, :width]
    # Padding matches itself at any distance, and stands in the input where a short row has its last target.
    counted = (targets >= 0) & (later != ids[:rows, -1:])
    return float((later == targets)[counted].sum()) / (int(counted.sum()) or 1), int(counted.sum())
