"""Explains a value that a guarded op cannot take: the field and the sample that it came from."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.blame.disguises import batch_behind, blame_by_rows
from stepwatch.probe.diagnosis.blame.manual_indexing import picked_samples
from stepwatch.probe.diagnosis.blame.only_sample import clear_the_only_sample
from stepwatch.probe.diagnosis.blame.overlong import longest_samples
from stepwatch.probe.diagnosis.blame.several_batches import batch_at_fault, batches_of
from stepwatch.probe.diagnosis.blame.soundness import clear_sound_samples
from stepwatch.probe.diagnosis.blame.stored_values import clear_the_reader
from stepwatch.probe.diagnosis.experiments import Trial, are_few, guilty, holders_of
from stepwatch.probe.diagnosis.explain import nonfinite
from stepwatch.probe.diagnosis.explain.bad_labels import Clues, verdict_on
from stepwatch.probe.diagnosis.explain.wrong_bounds import verdict_on_sample_indices, verdict_on_the_bound
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.names.class_names import note_a_tools_folder
from stepwatch.probe.diagnosis.samples.collation import axis_of
from stepwatch.probe.diagnosis.samples.ownership import Blame, ownership_of
from stepwatch.probe.diagnosis.samples.reload_samples import comparable, lists_of
from stepwatch.probe.diagnosis.scene import Scene
from stepwatch.probe.diagnosis.tracing import innermost
from stepwatch.probe.diagnosis.tracing.rerun import Field, Goal, Observed, Rerun, Substitute
from stepwatch.probe.diagnosis.tracing.tracer import Tracer, along_axis
from stepwatch.probe.guards.checks import Rejected
from stepwatch.probe.guards.violations import Violation, fill_in
from stepwatch.probe.stats.baseline import Span
from stepwatch.probe.stats.labels import LABEL_NAME
from stepwatch.schema.records import Defect
from stepwatch.text.explanation import listed


def diagnose(scene: Scene, goal: Goal, violation: Violation, finding: Finding) -> Finding:
    """Add to `finding`, which says what the guard saw, or replace it if a NaN is behind the value."""
    rerun, tracer = Rerun(scene, goal), Tracer(scene)
    error = rerun.run(tracer).error
    # None where it is not known, as for values that went through NumPy or Python.
    sources: frozenset[Field] | None = None
    finding.innermost = innermost.at(violation.site)
    layer, is_table = None, violation.op.startswith("embedding")
    of_the_batch, is_predicted, is_miscounted, is_stored = None, False, False, False
    # Another op may fail first where the step took another path this time.
    if isinstance(error, Rejected) and error.violation.op == violation.op:
        condition = error.condition
        finding.trial = Trial(rerun, lambda again: isinstance(again.error, Rejected), partial(_locate, rerun))
        if violation.seen is None:
            fill_in(violation, condition.tensor, condition.broken())
        violation.module = tracer.module or violation.module
        trace = tracer.trace_of(condition.tensor)
        is_data = violation.role in ("target", "label") or (not rerun.fields and condition.tensor.dim() > 1)
        may_be_the_batch = not trace.is_made_from_nothing and (is_data or scene.step.may_disguise_its_batch)
        sources = None if may_be_the_batch and not trace.fields else trace.fields
        indexed = getattr(condition, "indexed", None)
        layer = None if indexed is None else tracer.trace_of(indexed).layer
        of_the_batch = indexed if indexed is not None and tracer.trace_of(indexed).fields else None
        is_predicted, is_stored = trace.layer is not None, trace.is_stored and bool(trace.fields)
        is_miscounted = tracer.nan_behind(condition) is not None
        if not is_table and indexed is not None and (weight := tracer.state_name(indexed)):
            layer, is_table = weight, True
    if (violation.has_nonfinite or is_miscounted) and (born := nonfinite.diagnose_error(scene, goal, violation.site)):
        born.evidence.append(
            f"then {violation.public_op}{f' at {violation.site}' if violation.site else ''} rejected it"
        )
        return born

    finding.summary, finding.module, finding.op = str(violation), violation.module, violation.public_op
    if violation.seen is None or violation.broken is None:
        return finding
    field, is_the_field = _blame(finding, scene, violation, sources)
    if is_stored and scene.step.batches:
        clear_the_reader(finding)
        return finding
    batch = finding.batch or scene.step.batch
    if sources and finding.trial and not is_the_field:
        clear_the_only_sample(finding, finding.trial)
    verdict = None
    if batch and of_the_batch is not None and violation.is_range:
        # Lengths would have failed in the first batch already.
        own = field.tensor if field and is_the_field and not scene.usual().batches else None
        verdict = verdict_on_the_bound(violation, of_the_batch, batch, own)
    elif field and is_the_field and violation.is_index and violation.is_range and field.tensor.dim() == 1:
        verdict = verdict_on_sample_indices(violation, field.batch, field.name, field.tensor)
    if verdict:
        finding.blame, finding.fix = Blame(), verdict.fix
        finding.evidence += filter(None, [verdict.evidence])
        return finding
    if is_table and not is_the_field and (is_predicted or sources is None) and _is_called_again(scene):
        # Generated tokens are the model's own, whichever sample it was given.
        finding.blame = finding.blame._replace(is_proved=False)
    if finding.blame and not scene.step.batches:
        finding.samples = picked_samples(scene, finding.blame.rows)
    if field and is_the_field and violation.is_range:
        finding.defect = Defect(
            field=field.name,
            low=violation.low,
            high=violation.high,
            ignore=violation.ignore,
            whole_numbers=violation.is_index,
        )
    if not violation.is_index:
        finding.fix = _probability_fix(violation)
        if is_predicted and min(violation.values, default=0) < 0 and finding.trial and scene.step.batches:
            clear_sound_samples(finding, finding.trial)
    elif violation.is_range:
        is_of_the_labels = violation.for_classes or bool(batch and batch.holds_labels(finding.field_name))
        earlier = scene.usual().labels if is_of_the_labels else Span()
        head = None if is_table else _weight_of(scene, layer)
        # The scores may have been reshaped since, as for multiple choice, and an index may count pixels.
        layer = None if head is not None and violation.high + 1 not in head.shape else layer
        layer = layer or (violation.module if is_table else _only_layer_of_width(scene, violation))
        layer = f"layer {layer}" if layer and layer[0].isdigit() else layer
        clues = Clues(
            violation,
            violation.seen,
            finding.field_name,
            finding.batch.fields[finding.field_name] if finding.batch and finding.field_name else None,
            is_the_field,
            earlier,
            layer,
            is_table,
            bool(field and is_the_field and _holds_edges(field)),
            _own_values(field, finding.blame) if field and is_the_field else None,
            is_predicted,
            len(finding.blame.positions) == 1,
            bool(batch and _has_passed_an_epoch(batch, earlier.count)),
            finding.defect.longest if finding.defect else None,
            any(hasattr(type(member), "resize_token_embeddings") for member in scene.modules()),
        )
        evidence, finding.fix = verdict_on(clues)
        finding.evidence += filter(None, [evidence])
        if batch and clues.is_label and clues.bad == [clues.size]:
            note_a_tools_folder(finding, batch)
    else:
        finding.fix = "give the mask one true element for each value, as with one placeholder token for each feature"
    return finding


def _weight_of(scene: Scene, layer: str | None) -> Tensor | None:
    modules = (member for member in scene.modules() if scene.models.name_of(member) == layer)
    return next((dict(member.named_parameters(recurse=False)).get("weight") for member in modules), None)


def _has_passed_an_epoch(batch: Batch, labels_seen: int) -> bool:
    """An earlier pass may have been cut short."""
    length = label.length if (label := batch.origin.dataset.label) else None
    by_the_end = labels_seen + ((batch.batches_left or 0) + 2) * (batch.size or 0)
    return bool(batch.source and batch.source.feed.training_passes > 1 and length and by_the_end >= 2 * length)


def _blame(
    finding: Finding, scene: Scene, violation: Violation, sources: frozenset[Field] | None
) -> tuple[Field | None, bool]:
    """Fill in the samples. Returns the field behind the values, and whether they are that field's own."""
    step, seen, broken = scene.step, violation.seen, violation.broken
    assert seen is not None and broken is not None
    batches = step.batches or ([step.inputs] if step.inputs else [])
    batches = [*dict.fromkeys([*batches, *batches_of(sources or ())])]
    everything = [Field(each, name) for each in batches for name in comparable(each.fields)]
    fields = [field for field in everything if not sources or field in sources]
    fields.sort(key=lambda field: (violation.role in ("target", "label")) != bool(LABEL_NAME.search(field.name)))
    # A coordinate may equal the index by chance.
    fields.sort(key=lambda field: violation.is_index and field.tensor.is_floating_point())
    for field in fields:
        values = field.tensor.cpu().to(seen.dtype)
        if values.numel() == seen.numel() and torch.equal(values.reshape(-1), seen.reshape(-1)):
            blame = ownership_of(field.batch).holders(field.path, broken.reshape(values.shape))
            if not (blame and blame.is_proved) and (held := _holders_by_value(field, seen[broken])).is_proved:
                blame = held
            if finding.trial and not (blame and blame.is_proved):
                blame = guilty(finding.trial, field.batch, [[*blame.positions]] if blame else []) or blame
            _name(finding, field, blame)
            return field, True
    if not batches or not batches[0].size:
        return None, False
    for each in () if sources else batches:
        if in_a_list := _holders_in_a_list(each, seen, broken):
            finding.batch, finding.blame = each, in_a_list
            return None, False
    if (sources is not None and not sources and step.batches) or _is_range(seen):
        if seen.dim() and (found := longest_samples(everything, seen.size(-1), int(violation.high) + 1, finding.trial)):
            _name(finding, found.field, found.blame)
            if found.longest:
                finding.defect = Defect(field=found.field.name, longest=found.longest)
        return None, False

    along_axes = _along_axes(broken)
    if sources or len(batches) == 1:
        batch = batch_at_fault(finding.trial, batches_of(sources or ()), fields[0].batch if fields else batches[0])
    else:
        holding = batches_of([field for field in fields if _holds(field.tensor, violation, exactly=True) is not None])
        batch = batch_behind(holding or batches, along_axes, seen, finding.trial)
    if batch is None:
        return None, False
    ownership = ownership_of(batch)
    if not sources and along_axes and len(seen) == batch.origin.dataset.length != batch.size and not batch.batches_left:
        # As where an evaluation gathers its outputs, and takes one loss of them all.
        rows = listed("row", along_axes[0].nonzero().flatten().tolist())
        finding.evidence.append(f"the tensor has as many rows as the dataset has samples, and this is in its {rows}")
        return None, False
    holders = [
        (field, [*ownership.holders(field.path, mask).positions])
        for field in fields
        if field.batch is batch and (mask := _holds(field.tensor, violation, exactly=not sources)) is not None
    ]
    suggestions = ownership.suggested(along_axes)
    by_value = [positions for _, positions in holders if positions]
    suggestions = suggestions + by_value if seen.dim() and len(seen) == batch.size else by_value + suggestions
    likeliest = suggestions[0] if suggestions else []
    if finding.trial and sources:
        blame = guilty(finding.trial, batch, suggestions) or ownership.blame(likeliest, is_proved=False)
    elif likeliest in by_value:
        holder = next(field for field, held in holders if held == likeliest)
        blame = ownership.blame(likeliest, is_proved=ownership.is_certain)
        blame = _holders_by_value(holder, seen[broken]) if holder.path in ownership.by_chance else blame
    elif by_value or are_few(likeliest, batch):
        blame = blame_by_rows(batch, likeliest, along_axes, seen, finding.trial)
    else:
        return None, False
    finding.batch, finding.blame = batch, blame
    named = next((field for field, held in holders if held == blame.positions), None)
    blamed = named or (fields[0] if sources and len(sources) == 1 and fields else None)
    finding.field_name = blamed.name if blamed else None
    return blamed, named is not None


def _holders_in_a_list(batch: Batch, seen: Tensor, broken: Tensor) -> Blame:
    """A collate function may leave the labels in a list, for the script to make a tensor of."""
    count = seen.numel()
    lists = (each for each in lists_of(batch).values() if len(each) == count and {*map(type, each)} <= {int, float})
    if not any([*each] == seen.reshape(-1).tolist() for each in lists):
        return Blame()
    ownership = ownership_of(batch)
    if count != ownership.count or (ownership.rows is not None and len(ownership.rows) != count):
        return Blame()
    rows = broken.reshape(-1).nonzero().flatten().tolist()
    if ownership.rows is not None:
        return ownership.blame(ownership.rows[rows].tolist(), is_proved=ownership.is_certain)
    # The function may have sorted the samples, whose other fields are then listed in the same order.
    owners = [ownership.sole_owner([path for path in batch.paths if path[-1:] == (row,)]) for row in rows]
    known = [owner for owner in owners if owner is not None]
    return Blame(known, rows, ownership.is_certain) if known == owners else Blame()


def _is_called_again(scene: Scene) -> bool:
    """Whether the model that failed has returned once already for this batch."""
    callees = [call.callee() for call in scene.tape.calls if call.training is not None]
    return bool(scene.step.batches and callees) and any(callee is callees[-1] for callee in callees[:-1])


def _holders_by_value(field: Field, offending: Tensor) -> Blame:
    values = offending.double().unique()
    return holders_of(field, lambda tensor: torch.isin(tensor.cpu().double(), values))


def _name(finding: Finding, field: Field, blame: Blame) -> None:
    finding.batch, finding.field_name, finding.blame = field.batch, field.name, blame


def _locate(rerun: Rerun, substitute: Substitute) -> list[Tensor]:
    error = rerun.run(Observed(rerun.scene), substitute).error
    return _along_axes(error.condition.broken().cpu()) if isinstance(error, Rejected) else []


def _along_axes(broken: Tensor) -> list[Tensor]:
    return [along_axis(broken, axis) for axis in range(broken.dim())]


def _own_values(field: Field, blame: Blame) -> Tensor | None:
    is_theirs = ownership_of(field.batch).elements_of(blame.positions, field.path, field.tensor.shape)
    return field.tensor.cpu()[is_theirs] if blame and is_theirs is not None else None


def _holds_edges(field: Field) -> bool:
    owners = ownership_of(field.batch).owners.get(field.path)
    has_a_column_each = field.tensor.shape[:-1] == (2,) and owners is not None and axis_of(owners) == 1
    return has_a_column_each or "edge" in field.name.lower()


def _is_range(seen: Tensor) -> bool:
    return seen.dim() > 0 and seen.size(-1) > 2 and bool((seen.diff() == 1).all())


def _holds(tensor: Tensor, violation: Violation, exactly: bool) -> Tensor | None:
    """Where a field holds the offending values, if it holds every one of them often enough."""
    values = tensor.cpu()
    mask = torch.isin(values.double(), torch.tensor(list(violation.values), dtype=torch.float64, device="cpu"))
    count = int(mask.sum())
    enough = count == violation.count or (count > 0 and not exactly)
    return mask if enough and len(values[mask].unique()) == len(violation.values) else None


def _only_layer_of_width(scene: Scene, violation: Violation) -> str | None:
    """For a step that could not be run again, such as an evaluation step with a loose loss."""
    names = [
        scene.models.name_of(member)
        for member in scene.modules()
        if violation.high + 1 in (vars(member).get("out_features"), vars(member).get("out_channels"))
    ]
    return names[0] if len(names) == 1 else None


def _probability_fix(violation: Violation) -> str | None:
    if violation.op == "binary_cross_entropy" and violation.role == "input":
        return "pass logits to F.binary_cross_entropy_with_logits(logits, target), or apply a sigmoid first"
    if violation.op == "binary_cross_entropy":
        if min(violation.values) < 0 and any(value % 1 for value in violation.values):
            return "targets must lie in 0..1: if they are pictures, take Normalize out of their transform, or use MSE"
        if max(violation.values) == 255 or (len(violation.values) > 2 and 2 < max(violation.values) < 255):
            return "scale the mask or image into 0..1 in the dataset: target = target / 255"
        return (
            "targets must lie in 0..1; if such a value marks what to ignore, leave it out:\n"
            "  keep = (target >= 0) & (target <= 1); loss = F.binary_cross_entropy(p[keep], target[keep])"
        )
    if violation.op == "multinomial":
        return "sample from a softmax, and leave each row at least one choice: torch.multinomial(logits.softmax(-1), 1)"
    return None
