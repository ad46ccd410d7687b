"""Bad values in a batch, where no experiment ties them to the fault: a solver, say, fails without naming them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.blame.outliers import Outliers
from stepwatch.probe.diagnosis.experiments import are_few, holders_of_nonfinite
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.scene import Scene
from stepwatch.probe.diagnosis.tracing.rerun import Field
from stepwatch.probe.stats.transfers import has_nonfinite


def bad_fields(batches: Sequence[Batch]) -> Iterator[Field]:
    return (Field(batch, name) for batch in batches for name, each in batch.fields.items() if has_nonfinite(each))


def held_by_the_blamed(finding: Finding, scene: Scene) -> Field | None:
    """The first such field, if the samples that are blamed are the very ones that hold it."""
    field = next(bad_fields(scene.step.batches), None)
    if field is None or field.batch is not finding.batch:
        return None
    return field if {*holders_of_nonfinite(field).positions} == {*finding.blame.positions} else None


def note_an_outlier(finding: Finding, scene: Scene) -> None:
    if (outlier := Outliers().in_step(scene.step, scene.usual())) and outlier.is_of_the_blamed(finding):
        finding.evidence.append(str(outlier))
        if abs(outlier.value) == torch.finfo(torch.float32).max:
            finding.fix = (
                "repair that sample: nan_to_num() turns Inf into this value, unless you pass posinf and neginf"
            )


def note_the_nonfinite(finding: Finding, field: Field) -> None:
    finding.evidence.append(f"there, and in no other sample, batch field {field.name} holds NaN or Inf")
    finding.field_name = field.name


def suspect_the_nonfinite(finding: Finding, scene: Scene) -> None:
    field = next(bad_fields(scene.step.batches), None)
    if field and (holders := holders_of_nonfinite(field)) and are_few(holders.positions, field.batch):
        finding.batch, finding.field_name = field.batch, field.name
        finding.blame = holders._replace(is_proved=False)
        finding.evidence.append(f"batch field {field.name} holds NaN or Inf, which may have caused this error")
