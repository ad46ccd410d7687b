"""Positions that are made by arange depend on no field's values, but on the batch's longest sample."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stepwatch.probe.diagnosis.experiments import Trial, guilty, owners_of_rows
from stepwatch.probe.diagnosis.samples.ownership import Blame, ownership_of
from stepwatch.probe.diagnosis.tracing.rerun import Field


class Overlong(NamedTuple):
    field: Field
    blame: Blame
    longest: int | None
    """How many tokens fit, where the field has a row of them for each sample."""


def longest_samples(fields: Sequence[Field], length: int, limit: int, trial: Trial | None) -> Overlong | None:
    """The model has asked for `length` positions, and has `limit`."""
    for field in fields:
        tokens = field.tensor
        if tokens.dim() > 1 and tokens.size(1) == length and (rows := overlong_rows(tokens, limit)):
            return Overlong(field, owners_of_rows(field, rows), limit if tokens.dim() == 2 else None)
        if tokens.shape == (length, field.batch.size) and (columns := overlong_rows(tokens.T, limit)):
            marked = torch.zeros_like(tokens, dtype=torch.bool, device="cpu")
            marked[0, columns] = True
            return Overlong(field, ownership_of(field.batch).holders(field.path, marked), None)
    texts = (field for field in fields if field.tensor.dim() == 2 and not field.tensor.is_floating_point())
    widest = max(texts, key=lambda field: field.tensor.size(1), default=None)
    return _behind_a_prompt(widest, length, limit, trial) if widest and trial else None


def _behind_a_prompt(field: Field, length: int, limit: int, trial: Trial) -> Overlong | None:
    """That the further positions are the model's own is a guess, so an experiment has to agree."""
    room = limit - (length - field.tensor.size(1))
    if not (0 < room < limit and (rows := overlong_rows(field.tensor, room))):
        return None
    suspects = [*owners_of_rows(field, rows).positions]
    blame = guilty(trial, field.batch, [suspects])
    return Overlong(field, blame, room) if blame and {*blame.positions} == {*suspects} else None


def overlong_rows(tokens: Tensor, limit: int) -> list[int]:
    """The rows of a padded batch that have something other than padding beyond `limit`."""
    tail = tokens[:, limit:].reshape(len(tokens), -1).cpu()
    if not tail.numel():
        return []
    is_padding = (tail == torch.mode(tail.reshape(-1)).values).all(1)
    return (~is_padding).nonzero().flatten().tolist() if is_padding.any() else []
