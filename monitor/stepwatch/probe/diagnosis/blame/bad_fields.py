"""NaN or Inf in a batch, where no experiment ties it to the fault: a solver, say, fails on it without saying so."""

from __future__ import annotations

from collections.abc import Sequence

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.experiments import are_few, holders_of_nonfinite
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.scene import Scene
from stepwatch.probe.diagnosis.tracing.rerun import Field
from stepwatch.probe.stats.transfers import has_nonfinite


def bad_fields(batches: Sequence[Batch]) -> list[Field]:
    return [Field(batch, name) for batch in batches for name, each in batch.fields.items() if has_nonfinite(each)]


def held_by_the_blamed(finding: Finding, scene: Scene) -> Field | None:
    """The first such field, if the samples that are blamed are the very ones that hold it."""
    for field in bad_fields(scene.step.batches)[:1]:
        if finding.batch is field.batch and {*holders_of_nonfinite(field).positions} == {*finding.blame.positions}:
            return field
    return None


def note_the_nonfinite(finding: Finding, field: Field) -> None:
    finding.evidence.append(f"there, and in no other sample, batch field {field.name} holds NaN or Inf")
    finding.field_name = field.name


def suspect_the_nonfinite(finding: Finding, scene: Scene) -> None:
    for field in bad_fields(scene.step.batches)[:1]:
        if (holders := holders_of_nonfinite(field)) and are_few(holders.positions, field.batch):
            finding.batch, finding.field_name = field.batch, field.name
            finding.blame = holders._replace(is_proved=False)
            finding.evidence.append(f"batch field {field.name} holds NaN or Inf, which may have caused this error")
