"""Errors in a batch that is unlike the others as a whole: it is shorter, or a sample has changed its fields."""

from __future__ import annotations

import re

import torch
from torch import Tensor

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.blame.other_samples import STAND_INS, loaded_alone, odd_ones, stand_ins
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.samples import reload_samples
from stepwatch.probe.diagnosis.samples.ownership import ownership_of
from stepwatch.probe.diagnosis.samples.reload_samples import Fields, Path
from stepwatch.probe.diagnosis.scene import Scene
from stepwatch.probe.diagnosis.tracing.rerun import Field, Observed, Rerun, Substitute, in_place_of
from stepwatch.probe.stats.transfers import dtype_name
from stepwatch.rules.faults import crash

_SPEAKS_OF_A_DTYPE = re.compile(r"dtype|scalar type|type \(|not implemented for|must be long|can't be cast", re.I)
_SPEAKS_OF_NO_TENSOR = re.compile(
    r"^(Type|Attribute)Error.*(not (tuple|list)\b|'(tuple|list)' object has no attribute)"
)
_SPEAKS_OF_A_CHECK = re.compile(r"(Assertion|Value)Error.*(shape|size|dim|channel|length)", re.I | re.S)
_MEND_EITHER = "compare that sample's shapes with the others'; resize, pad or drop it, or let the model accept it"
_SPEAKS_OF_A_SHAPE = re.compile(r"shape|size|dim|0-d ", re.I)
_ANY_SIZE = "take the batch size from the data, as in x.size(0), and give squeeze a dimension, as in squeeze(1)"
_FIT_ANY_SIZE = f"{_ANY_SIZE}\nor {crash.DROP_THE_LAST}"
FOR_AN_EMPTY_BATCH = (
    "skip empty batches; a slice past the data's end is one, so loop over range(0, len(data), batch_size)"
)


def blame_the_dtype(finding: Finding, rerun: Rerun, batch: Batch) -> None:
    """Stacking gives a whole field the widest dtype among its samples."""
    own_fields, others = loaded_alone(batch) if _SPEAKS_OF_A_DTYPE.search(finding.summary) else ([], [])
    for field in (field for field in rerun.fields if field.batch is batch and own_fields):
        own = dict(enumerate(_dtypes(own_fields, field.path)))
        positions, usual = odd_ones(own, _dtypes(others, field.path))
        # A narrower one has done no harm, unless the whole field has it.
        positions = [at for at in positions if own[at] == field.tensor.dtype or _is_wider(own[at], usual)]
        odd = own[positions[0]] if positions else None
        if odd and usual and _passes(rerun, _casting(field, usual)):
            finding.batch, finding.field_name = batch, field.name
            finding.blame = ownership_of(batch).blame(positions, is_proved=True)
            finding.evidence.append(
                f"it loads as {dtype_name(odd)}, where other samples load as {dtype_name(usual)}; "
                f"with the batch in {dtype_name(usual)} the call works"
            )
            finding.fix = f"give every sample one dtype in the dataset: torch.as_tensor(x, dtype={usual})"
            return


def blame_a_missing_field(finding: Finding, batch: Batch) -> None:
    """A batch takes its keys from its first sample, and is a tuple of texts where that one has text for a number."""
    is_missed = finding.summary.startswith("KeyError") or _SPEAKS_OF_NO_TENSOR.search(finding.summary)
    own_fields, others = loaded_alone(batch) if is_missed else ([], [])
    if not (own_fields and all(own_fields)):
        return
    positions, usual = odd_ones(dict(enumerate(map(frozenset, own_fields))), map(frozenset, others))
    for path in sorted((usual or frozenset()) - {*batch.paths}, key=str):
        lacking = [at for at in positions if path not in own_fields[at]]
        is_named = path and finding.summary == f"KeyError: {path[-1]!r}"
        if lacking and (is_named if finding.summary.startswith("KeyError") else path in reload_samples.lists_of(batch)):
            finding.batch, finding.blame = batch, ownership_of(batch).blame(lacking, is_proved=True)
            finding.evidence.append("it has no numbers for a field where other samples have, so the batch has none")
            finding.fix = "give every sample the same fields, with numbers and not text or None"
            return


def blame_the_only_sample(finding: Finding, rerun: Rerun, batch: Batch) -> None:
    """In a batch of one nothing is stacked, so a sample of the wrong shape gets as far as the model."""
    if sum(_passes(rerun, other) for other in stand_ins(batch)) > STAND_INS / 2:
        finding.batch, finding.blame = batch, ownership_of(batch).blame([0], is_proved=True)
        finding.evidence.append("the call works with other samples in its place")
        finding.fix = crash.advice_for(finding.summary) or _MEND_EITHER


def suspect_the_only_sample(finding: Finding, batch: Batch) -> None:
    """The script's own check of a shape cannot be run again with another sample."""
    words = f"{finding.summary} {finding.site.text if finding.site else ''}"
    own, others = loaded_alone(batch) if _SPEAKS_OF_A_CHECK.match(words) else ([], [])
    for name, path in zip(batch.names, batch.paths, strict=False) if own else ():
        shape, *shapes = (tuple(each[path].shape[1:]) if path in each else None for each in (*own, *others))
        is_odd, usual = odd_ones({0: shape}, shapes)
        if is_odd and shape and usual:
            finding.batch, finding.blame = batch, ownership_of(batch).blame([0], is_proved=False)
            finding.evidence.append(f"its field {name} has shape {shape}, where other samples have {usual}")
            finding.fix = _MEND_EITHER
            return


def blame_the_size(finding: Finding, rerun: Rerun, batch: Batch) -> None:
    """The last batch of a pass holds what is left over."""
    fields = reload_samples.filled_up(batch)
    if fields and _passes(rerun, in_place_of(batch, fields)):
        finding.evidence.append(
            f"no sample is to blame: {_last(batch)}, and the call works when they are repeated to fill it"
        )
        finding.fix = crash.FOR_BATCH_NORM if _is_of_batch_norm(finding) else _FIT_ANY_SIZE


def suspect_the_size(finding: Finding, scene: Scene) -> None:
    """Where no experiment could be made, as in an evaluation or with batches that the script cuts itself."""
    batch = next((each for each in scene.step.batches if each.is_left_over), scene.step.batch)
    if batch is None or (rows := batch.size) is None or finding.fix:
        return
    numbers = [*map(int, re.findall(r"\d+", finding.summary))]
    speaks_of_a_shape = bool(_SPEAKS_OF_A_SHAPE.search(finding.summary))
    if batch.is_left_over:
        names_it = rows in numbers or batch.origin.batch_size in numbers or "batch size" in finding.summary.lower()
        fact, is_about_it = _last(batch), rows == 1 or names_it
    else:
        full = 0 if scene.step.batches else usual_rows(scene, batch)
        fact = f"the model's input has {rows} {'row' if rows == 1 else 'rows'}, where earlier ones had up to {full}"
        # One row may as well be a prediction for a single input.
        names_it = rows == 0 or numbers[:1] == [full] or (rows > 1 and {rows, full} <= {*numbers})
        is_about_it = rows < full and names_it and speaks_of_a_shape
    if is_about_it:
        finding.evidence.append(fact)
        if speaks_of_a_shape and scene.usual().batches and not _is_of_batch_norm(finding):
            can_drop = batch.is_left_over and scene.step.phase == "train"
            finding.fix = FOR_AN_EMPTY_BATCH if not rows else _FIT_ANY_SIZE if can_drop else _ANY_SIZE


def usual_rows(scene: Scene, batch: Batch) -> int:
    """Of the largest earlier batch, or 0."""
    shape = scene.usual().largest_shapes.get(batch.names[0]) if batch.names else None
    return shape[0] if shape else 0


def _is_of_batch_norm(finding: Finding) -> bool:
    return crash.ONE_ROW_FOR_BATCH_NORM in finding.summary


def _last(batch: Batch) -> str:
    count, full = len(batch.loader_indices() or ()), batch.origin.batch_size
    return f"this is the loader's last batch, with {count} of the usual {full} samples"


def _dtypes(batches: list[Fields], path: Path) -> list[torch.dtype | None]:
    return [fields[path].dtype if path in fields else None for fields in batches]


def _is_wider(dtype: torch.dtype | None, usual: torch.dtype | None) -> bool:
    return bool(dtype and usual and torch.promote_types(dtype, usual) != usual)


def _casting(field: Field, dtype: torch.dtype) -> Substitute:
    def cast(other: Field, tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if other == field else tensor

    return cast


def _passes(rerun: Rerun, substitute: Substitute) -> bool:
    return rerun.run(Observed(rerun.scene), substitute).error is None
