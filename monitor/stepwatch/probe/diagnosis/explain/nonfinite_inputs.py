"""Explains a NaN or Inf that a step was given: in a field of its batch, or in a tensor from elsewhere."""

from __future__ import annotations

import re
import sys

from torch import Tensor

from stepwatch.probe.diagnosis.blame.disguises import batch_behind, blame_by_rows
from stepwatch.probe.diagnosis.blame.earlier_batches import unusual_bad_fields
from stepwatch.probe.diagnosis.blame.manual_indexing import picked_samples
from stepwatch.probe.diagnosis.experiments import Trial, are_few, guilty, holders_of_nonfinite
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.samples.ownership import Blame, ownership_of
from stepwatch.probe.diagnosis.scene import Scene
from stepwatch.probe.diagnosis.tracing.rerun import Field, Rerun
from stepwatch.probe.diagnosis.tracing.tracer import Origin
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.stats.transfers import has_nonfinite, readable, same_values
from stepwatch.rules.faults import nonfinite_input
from stepwatch.schema.records import Defect
from stepwatch.text.explanation import listed

MOST_COLUMNS = 4
FEWEST_OF_ALL = 8
"""In a smaller batch, every sample may be bad by chance."""


def field_behind(rerun: Rerun, origin: Origin) -> Field | None:
    own = rerun.scene.step.all_batches()

    def place(field: Field) -> tuple[int, int, int]:
        at = own.index(field.batch) if field.batch in own else len(own)
        return at, field.batch.serial, field.batch.names.index(field.name)

    if origin.fields:
        return next((field for field in sorted(origin.fields, key=place) if has_nonfinite(field.tensor)), None)
    fields = unusual_bad_fields(rerun.scene)
    if origin.tensor is not None and rerun.follows_the_whole_batch and rerun.scene.step.phase == "train":
        # Another thread may have made the tensor from a field that the recorded calls do not use.
        fields = [field for field in fields if field not in rerun.fields]
    if origin.tensor is not None and origin.tensor.requires_grad and origin.along_axes:
        # Code that was not recorded has made it, perhaps from other values.
        fields = [field for field in fields if _may_have_spread(field, origin.along_axes[0])]
    return next(iter(fields), None)


def _may_have_spread(field: Field, is_bad: Tensor) -> bool:
    rows = holders_of_nonfinite(field).rows
    return len(is_bad) != field.batch.size or not rows or any(is_bad[row] for row in rows if row < len(is_bad))


def from_the_batch(scene: Scene, field: Field, site: Site | None) -> Finding:
    step, amount = scene.step, _count(field.tensor)
    finding = Finding(nonfinite_input.RULE, f"batch field {field.name} holds {amount}", site=site)
    finding.batch, finding.field_name, finding.defect = field.batch, field.name, Defect(field=field.name)
    finding.blame = holders_of_nonfinite(field)
    if not step.batches:
        finding.samples = picked_samples(scene, finding.blame.rows)
    finding.fix = nonfinite_input.RULE.advice
    if "NaN" in amount and field.batch.source and field.batch.holds_labels(field.name):
        finding.fix += "\nif the labels come from a mapping, as with Series.map, look for a name that it lacks"
    elif "NaN" in amount:
        finding.fix += "\nif NaN stands for a missing value, replace it before any arithmetic: x = x.nan_to_num()"
    is_everywhere = FEWEST_OF_ALL <= len(finding.blame.positions) == field.batch.size
    if is_everywhere and step.number <= 1 and step.phase == "train":
        finding.blame, finding.samples = Blame(), None
        finding.evidence.append("no single sample is to blame: every sample of the first batch holds such a value")
        if field.tensor.dim() == 2 and (columns := (~field.tensor.isfinite()).all(0).nonzero().flatten().tolist()):
            finding.evidence.append(f"every row has one in {listed('column', columns)}, counted from 0")
        finding.fix = (
            "look at how all the data is prepared: a constant column that is divided by its deviation of 0, "
            "a mean over missing values, or an empty column"
        )
    elif is_everywhere and not step.batches:
        finding.evidence.append("every row holds such a value")
        finding.fix = (
            "look at what all rows share, such as a running mean by which they are normalised: "
            "one earlier NaN, as in an observation or a reward, spoils it for good"
        )
    elif columns := _few_bad_columns(field):
        finding.evidence.append(f"in {listed('column', columns)} of that field, counted from 0")
    return finding


def _few_bad_columns(field: Field) -> list[int]:
    """In a table, they tell which features to repair."""
    values = readable(field.tensor)
    if values is None or values.dim() != 2 or len(values) != field.batch.size:
        return []
    columns: list[int] = (~values.isfinite()).any(0).nonzero().flatten().tolist()
    return columns if len(columns) <= min(MOST_COLUMNS, values.size(1) - 1) else []


def clear_those_masked_out(finding: Finding, trial: Trial) -> None:
    """NaN may stand for a missing value that the step leaves out, so holding one does not make a sample guilty."""
    batch, holders = finding.batch, [*finding.blame.positions]
    blame = guilty(trial, batch, [holders]) if batch and trial.rerun.scene.step.batches else None
    if blame and blame.is_proved and {*blame.positions} < {*holders}:
        finding.blame, finding.trial, finding.defect = blame, trial, None
        others = len(holders) - len(blame.positions)
        finding.evidence.append(f"the step copes with such values in {others} of the other samples")
        finding.fix = "repair or drop the sample, or widen the mask that leaves the others' values out: x.isfinite()"


def blame_the_outside(finding: Finding, scene: Scene, origin: Origin) -> None:
    given = f"{origin.place.op or 'the step'} was given {amount_text(origin.nan, origin.inf)}"
    finding.rule = nonfinite_input.RULE
    has_a_gap = scene.step.has_unrecorded_code or scene.step.phase == "eval"
    where = "in code that was not recorded" if has_a_gap else "before this step or outside torch"
    if not has_a_gap and origin.tensor is not None and origin.tensor.requires_grad:
        where = "before this step or in code that was not recorded, such as vmap"
    finding.summary = f"{given} in a tensor that was made {where}"
    # A second run finds a cache as the first has filled it.
    finding.summary += ", or that the model has stored" if origin.place.module else ""
    finding.fix = (
        "look at where the tensors on this line come from: NumPy code, stored data, a hidden state or a running value"
    )
    if scene.step.phase == "eval":
        finding.fix += "\nlook too at what the evaluation does to its batch before this call, such as a normalisation"
    if origin.tensor is not None and (name := _name_of(origin.tensor, origin.place.site, scene)):
        finding.evidence.append(f"that tensor has the values of {name}, of shape {tuple(origin.tensor.shape)}")
    if not scene.step.batches:
        finding.given = origin.picked if origin.tensor is None else origin.tensor
    may_be_the_batch = not origin.fields and scene.step.may_disguise_its_batch
    # A value that the loop carries from step to step is in no snapshot.
    finding.can_be_replayed = bool(
        origin.fields or may_be_the_batch or not scene.step.batches or scene.step.number <= 1
    )
    batch = batch_behind(scene.step.batches, origin.along_axes, origin.tensor, None) if may_be_the_batch else None
    if batch and origin.along_axes and len(origin.along_axes[0]) == batch.size:
        ownership = ownership_of(batch)
        positions = next(iter(ownership.suggested(origin.along_axes)), [])
        if are_few(positions, batch):
            finding.batch, finding.blame = (
                batch,
                blame_by_rows(batch, positions, origin.along_axes, origin.tensor, None),
            )
            finding.evidence.append(
                "the batch is finite; the row is taken from that tensor, which has the batch's size"
            )


def _name_of(tensor: Tensor, site: Site | None, scene: Scene) -> str | None:
    """Among the modules' attributes and the script's globals that the line names. A second run has only a copy."""
    holders = [(f"{scene.models.name_of(member)}.", vars(member)) for member in scene.modules()]
    words = re.findall(r"\w+", site.text) if site and tensor.numel() > 1 else []
    for prefix, variables in (*holders, ("the variable ", vars(sys.modules["__main__"]))):
        for name in words:
            if type(value := variables.get(name)) is Tensor and same_values(value, tensor):
                return f"{prefix}{name}"
    return None


def _count(tensor: Tensor) -> str:
    values = readable(tensor)
    return "" if values is None else amount_text(int(values.isnan().sum()), int(values.isinf().sum()))


def amount_text(nan: int, inf: int) -> str:
    parts = [f"{count:,} {kind}" for count, kind in ((nan, "NaN"), (inf, "infinite")) if count]
    return f"{' and '.join(parts)} value{'' if nan + inf == 1 else 's'}"
