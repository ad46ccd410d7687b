"""How far a step reaches into the model's tables and its dtype's range, and how far an update moves its weights."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.probe.capture.models import Models, parameters_of
from stepwatch.probe.runtime.torch_compat import is_nested
from stepwatch.probe.stats.transfers import Reading, Readings, readable, subsample
from stepwatch.probe.step.live_step import LiveStep

MOST_TABLES = 16
STEPS_BETWEEN_LOOKS = 4
_WEIGHTS_COMPARED = 8
_MOST_ELEMENTS_SCANNED = 2**20


def note_lookup(step: LiveStep, models: Models, readings: Readings, table: Tensor, indices: Tensor) -> None:
    name = next((name for model in models.in_use() if (name := model.table_names.get(id(table)))), None)
    values = readable(indices)
    if name and values is not None and name not in step.tables and len(step.tables) < MOST_TABLES:
        step.tables[name] = (readings.take(values.amax().reshape(1)), table.size(0))


def note_sliced_tables(step: LiveStep, sizes: dict[str, int], inputs: list[Tensor]) -> None:
    """A position table that is sliced, as in `pe[:, :length]`, is never looked up."""
    if inputs and not is_nested(inputs[0]) and inputs[0].dim() in (2, 3):
        step.tables.update((name, (inputs[0].size(1) - 1, size)) for name, size in sizes.items())


def weight_sample(optimizer: Optimizer) -> Tensor | None:
    weights = [values for p in parameters_of(optimizer) if p.dim() > 1 and (values := readable(p)) is not None]
    chosen = [w for w in weights[:: len(weights) // _WEIGHTS_COMPARED + 1] if w.device == weights[0].device]
    return torch.cat([subsample(weight, 512).float() for weight in chosen]) if chosen else None


def update_ratio(before: Tensor, optimizer: Optimizer, readings: Readings) -> Reading | None:
    after = weight_sample(optimizer)
    if after is None or after.shape != before.shape:
        return None
    return readings.scalar((after - before).norm() / before.norm())


def magnitude_if_small(tensor: Tensor, readings: Readings) -> Reading | None:
    values = readable(tensor) if tensor.numel() <= _MOST_ELEMENTS_SCANNED else None
    return None if values is None else readings.take(values.abs().amax().reshape(1))
