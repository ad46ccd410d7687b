"""What a batch's values show by themselves."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.check.plans import Plan
from stepwatch.probe.diagnosis.blame.overlong import overlong_rows
from stepwatch.probe.diagnosis.experiments import defective, holders_of, owners_of_rows
from stepwatch.probe.diagnosis.explain.nonfinite import IGNORED_LABEL
from stepwatch.probe.diagnosis.samples.ownership import Blame, ownership_of
from stepwatch.probe.diagnosis.tracing.rerun import Field
from stepwatch.probe.runtime.torch_compat import is_nested
from stepwatch.probe.stats.labels import LABEL_NAME
from stepwatch.probe.stats.transfers import readable
from stepwatch.schema.records import Defect
from stepwatch.text.explanation import number

TIMES_THE_USUAL = 50
_FEWEST_BATCHES = 3
_MOST_OUTLYING_BATCHES = 100


def magnitudes(batch: Batch) -> dict[str, float]:
    """The largest absolute value of each floating-point field. It is not finite if any value is not."""
    floats = {name: tensor for name, tensor in _plain_fields(batch).items() if tensor.is_floating_point()}
    return {name: max(float(t.max()), -float(t.min())) for name, t in floats.items()}


def breaking(batch: Batch, bound: Defect) -> Blame:
    """The samples that break a bound."""
    if (tensor := _plain_fields(batch).get(bound.field)) is None:
        return Blame()
    field = Field(batch, bound.field)
    if bound.longest is not None:
        rows = overlong_rows(tensor, bound.longest) if tensor.dim() == 2 and tensor.size(1) > bound.longest else []
        return owners_of_rows(field, rows) if rows else Blame()
    return holders_of(field, lambda other: defective(other, bound)) if defective(tensor, bound).any() else Blame()


def breach_by(batch: Batch, position: int, bound: Defect) -> str:
    """How one sample breaks a bound."""
    if bound.longest is not None:
        return f"batch field {bound.field} is longer than {bound.longest}"
    value = (
        _first_bad_value(Field(batch, bound.field), position, bound) if bound.field in _plain_fields(batch) else None
    )
    if math.isinf(bound.low) and math.isinf(bound.high):
        return f"batch field {bound.field} holds {value or 'NaN or Inf'}"
    return f"batch field {bound.field} holds {value or 'a value'}, outside {number(bound.low)}..{number(bound.high)}"


def _first_bad_value(field: Field, position: int, bound: Defect) -> str | None:
    tensor = field.tensor.cpu()
    if (is_own := ownership_of(field.batch).elements_of([position], field.path, tensor.shape)) is None:
        return None
    bad = tensor[defective(tensor, bound) & is_own]
    return number(float(bad[0])) if len(bad) else None


def unlabelled(batch: Batch, ignore: int | None) -> tuple[str, Blame] | None:
    """The field of per-token or per-pixel labels, and the samples in which the loss ignores them all."""
    ignore = IGNORED_LABEL if ignore is None else ignore
    fields = _plain_fields(batch)
    named = [name for name in fields if LABEL_NAME.search(name)] or (["1"] if len(fields) == 2 else [])
    for name in named:
        labels = fields.get(name)
        if labels is None or labels.is_floating_point() or labels.dim() < 2 or labels.shape[1:].numel() < 2:
            continue
        is_ignored = labels == ignore
        if not (empty := is_ignored.flatten(1).all(1)).any():
            continue
        field = Field(batch, name)
        blame, labelled = owners_of_rows(field, empty.nonzero()[:, 0].tolist()), ~is_ignored
        # A sample may have several rows.
        others = ownership_of(batch).holders(field.path, labelled).positions
        positions = [position for position in blame.positions if position not in others]
        return name, ownership_of(batch).blame(positions, is_proved=blame.is_proved)
    return None


class Large(NamedTuple):
    """The batches of one dataset that hold outlying values in one field."""

    field: str
    usual: float
    batches: list[tuple[Plan, list[int]]]
    is_by_the_trainings_scale: bool


class LargeValues:
    """Values far above the largest of a usual batch. That is known only at the end."""

    def __init__(self) -> None:
        self._seen: defaultdict[tuple[int, str], list[tuple[float, Plan, list[int]]]] = defaultdict(list)

    def note(self, plan: Plan, samples: list[int], sizes: dict[str, float]) -> None:
        for field, size in sizes.items():
            if math.isfinite(size):
                self._seen[plan.coverage.number, field].append((size, plan, samples))

    def by_field(self) -> Iterator[Large]:
        for (_, field), seen in self._seen.items():
            usual, first = _usual_in(seen), seen[0][1]
            # One value may stand in most windows of a short validation series.
            trained = self._usual_in_training(first, field) if first.phase == "eval" else math.inf
            usual = trained if usual > TIMES_THE_USUAL * trained else usual
            large = sorted((each for each in seen if each[0] > TIMES_THE_USUAL * usual), key=lambda each: -each[0])
            batches = [(plan, samples) for _, plan, samples in large[:_MOST_OUTLYING_BATCHES]]
            yield Large(field, usual, batches, usual == trained)

    def _usual_in_training(self, plan: Plan, field: str) -> float:
        alike = (seen for (_, name), seen in self._seen.items() if name == field and seen[0][1].phase == "train")
        return max(
            (_usual_in(seen) for seen in alike if seen[0][1].coverage.kind == plan.coverage.kind), default=math.inf
        )


def _usual_in(seen: list[tuple[float, Plan, list[int]]]) -> float:
    """Infinite where it is not known."""
    usual = statistics.median_low(size for size, _, _ in seen)
    return usual if usual > 0 and len(seen) >= _FEWEST_BATCHES else math.inf


def outlying(batch: Batch, field: str, usual: float) -> Iterator[tuple[Blame, float]]:
    """Each sample with such a value, and its largest."""
    if (tensor := _plain_fields(batch).get(field)) is None:
        return
    ownership, path = ownership_of(batch), Field(batch, field).path
    blame = ownership.holders(path, tensor.abs() > TIMES_THE_USUAL * usual)
    for position in blame.positions:
        own = tensor.cpu()[ownership.elements_of([position], path, tensor.shape)]
        yield ownership.blame([position], is_proved=blame.is_proved), float(own[own.abs().argmax()])


def _plain_fields(batch: Batch) -> dict[str, Tensor]:
    return {
        name: tensor
        for name, tensor in batch.fields.items()
        if not is_nested(tensor) and tensor.layout is torch.strided and tensor.numel() and readable(tensor) is not None
    }
