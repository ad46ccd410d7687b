"""Explains a NaN or Inf: the op and line where it was born, and the sample or the weights behind it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from stepwatch.probe.diagnosis.blame.bad_fields import held_by_the_blamed, note_an_outlier, note_the_nonfinite
from stepwatch.probe.diagnosis.blame.disguises import batch_behind, blame_by_rows, is_told_by_length
from stepwatch.probe.diagnosis.blame.earlier_batches import (
    note_an_earlier_outlier,
    suspect_an_earlier_batch,
    unusual_bad_fields,
)
from stepwatch.probe.diagnosis.blame.manual_indexing import picked_samples
from stepwatch.probe.diagnosis.blame.odd_batches import FOR_AN_EMPTY_BATCH, usual_rows
from stepwatch.probe.diagnosis.blame.other_samples import STAND_INS, stand_ins
from stepwatch.probe.diagnosis.blame.raw_units import note_raw_units
from stepwatch.probe.diagnosis.blame.several_batches import batch_at_fault, batches_of, first_of
from stepwatch.probe.diagnosis.blame.soundness import clear_sound_samples
from stepwatch.probe.diagnosis.blame.stored_values import clear_the_reader_of_a_nan
from stepwatch.probe.diagnosis.experiments import Trial, are_few, guilty
from stepwatch.probe.diagnosis.explain.causes import Cause, cause_of
from stepwatch.probe.diagnosis.explain.crashes import REPAIR_THE_SAMPLE
from stepwatch.probe.diagnosis.explain.nonfinite_inputs import (
    amount_text,
    blame_the_outside,
    clear_those_masked_out,
    field_behind,
    from_the_batch,
)
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.samples.ownership import ownership_of
from stepwatch.probe.diagnosis.samples.reload_samples import filled_up
from stepwatch.probe.diagnosis.scene import Scene
from stepwatch.probe.diagnosis.side_effects.stand_ins import Abort
from stepwatch.probe.diagnosis.tracing.rerun import Goal, Outcome, Rerun, Substitute, in_place_of
from stepwatch.probe.diagnosis.tracing.tracer import Origin, Tracer, nan_rows
from stepwatch.probe.guards.checks import Rejected
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.stats.transfers import has_nonfinite, readable
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules import Rule
from stepwatch.rules.faults import crash, nonfinite_forward, nonfinite_gradient, nonfinite_state
from stepwatch.text.explanation import listed, number

IGNORED_LABEL = -100
LARGEST_SOUND_WEIGHT = 1e6
_HOW_IT_IS_MADE = (
    "look at how it is made, copied or loaded: a division by a count of 0, torch.empty or a bad checkpoint"
)
_IN_AN_UNRECORDED_STEP = (
    "the learning rate is not the cause: test the data with isfinite(), and look at each log, exp and division\n"
    "or compute the loss in an nn.Module, and the op will be named"
)
_BETWEEN_STEPS = "look too at what changes the gradients or weights after backward, such as a division by their norm"


class Symptom(NamedTuple):
    """What the probe saw, which is also all that can be said if the step cannot be run again."""

    rule: Rule
    text: str
    site: Site | None


class Diagnosis(NamedTuple):
    finding: Finding
    is_harmless: bool = False


def diagnose(scene: Scene, goal: Goal, symptom: Symptom) -> Diagnosis:
    rerun, tracer = Rerun(scene, goal), Tracer(scene)
    outcome = rerun.run(tracer)
    origin = _origin(tracer, outcome)
    if origin is None and not scene.calls_own_hooks and scene.own_hooks():
        # A hook may change its module's output in place.
        return diagnose(replace(scene, calls_own_hooks=True), goal, symptom)
    if origin and (earlier := _behind_unrecorded_code(rerun, origin, symptom)):
        return earlier
    if origin is None or (origin.kind == "outside" and not origin.place.op):
        return Diagnosis(_unlocated(scene, symptom, outcome))
    return _explain(rerun, origin, symptom, _still_fails)


def _behind_unrecorded_code(rerun: Rerun, origin: Origin, symptom: Symptom) -> Diagnosis | None:
    """A model's output may reach the loss through `vmap` or another thread, and have held the NaN already."""
    scene = rerun.scene
    if origin.kind != "outside" or origin.tensor is None or not origin.tensor.requires_grad:
        return None
    models = [call for call in scene.tape.calls if call.training is not None and call.grad_enabled and call.results]
    left_out = [call for call in models if call not in rerun.calls]
    if not (left_out and any(rows := nan_rows(origin.tensor))):
        return None
    before, tracer = Rerun(scene, Goal(calls=left_out)), Tracer(scene)
    # A module that is only logged may return NaN too, for other samples.
    alike = (each for each in before.run(tracer).nonfinite() if nan_rows(each) == rows)
    found = next(map(tracer.origin_of, alike), None)
    if found is None or found.kind == "outside":
        return None
    diagnosis = _explain(before, found, symptom, _still_fails)
    diagnosis.finding.evidence.append("a module returned NaN; the code between it and the loss was not all recorded")
    return diagnosis


def diagnose_late(scene: Scene, symptom: Symptom, why: str) -> Diagnosis:
    """The bad update has been made, so the step cannot be run as it was."""
    finding = _unlocated(scene, symptom, Outcome(error=Abort(f"it was seen only after the update, as {why}")))
    finding.weights = "as-found"
    return Diagnosis(finding)


def diagnose_error(scene: Scene, goal: Goal, site: Site | None) -> Finding | None:
    """The NaN behind an error, if there is one."""
    rerun, tracer = Rerun(scene, goal), Tracer(scene)
    outcome = rerun.run(tracer)
    origin = _origin(tracer, outcome) if isinstance(outcome.error, Rejected) else tracer.latest_nan
    symptom = Symptom((nonfinite_gradient if origin and origin.backward else nonfinite_forward).RULE, "", site)
    if origin is None:
        return next((from_the_batch(scene, field, symptom.site) for field in unusual_bad_fields(scene)), None)
    return _explain(rerun, origin, symptom, (lambda again: again.error is not None) if outcome.error else None).finding


def _still_fails(outcome: Outcome) -> bool:
    return isinstance(outcome.error, Rejected) or next(outcome.nonfinite(), None) is not None


def _origin(tracer: Tracer, outcome: Outcome) -> Origin | None:
    if isinstance(outcome.error, Rejected):
        rejected = outcome.error.condition.tensor
        if has_nonfinite(rejected):
            return tracer.origin_of(rejected, outcome.error.violation.op)
        return tracer.trace_of(rejected).origin or tracer.nan_behind(outcome.error.condition)
    # A model may return a mask's -inf on purpose. A loss may not.
    bad = ((tensor, tracer.origin_of(tensor)) for tensor in outcome.nonfinite())
    return next((origin for tensor, origin in bad if tensor.numel() == 1 or not origin.deliberate), None)


def _explain(rerun: Rerun, origin: Origin, symptom: Symptom, fails: Callable[[Outcome], bool] | None) -> Diagnosis:
    scene, place = rerun.scene, origin.place
    finding = Finding(symptom.rule, "", op=place.op or None, module=place.module, site=place.site or symptom.site)
    is_harmless = False
    if origin.kind == "state":
        held = amount_text(origin.nan, origin.inf)
        if not origin.began_so and _is_an_unkept_buffer(scene, origin.name):
            reason = f"{origin.name} holds {held}, and no copy of it was kept from before this step"
            return Diagnosis(_unlocated(scene, symptom, Outcome(error=Abort(reason))))
        if not origin.began_so and (fields := unusual_bad_fields(scene)):
            finding = from_the_batch(scene, fields[0], finding.site)
            finding.evidence.append(f"{origin.name} holds {held} too, which the forward pass may have written")
            finding.weights = "as-found"
        else:
            _blame_the_state(finding, origin, held, scene.step)
    elif origin.kind == "op":
        cause = cause_of(origin)
        is_harmless = cause.is_harmless
        _blame_the_op(finding, rerun, origin, cause, fails)
    elif field := field_behind(rerun, origin):
        finding = from_the_batch(scene, field, finding.site)
        # Moving a batch to its device or dtype is not where anything went wrong.
        finding.op, finding.module = None if place.op == "cast" else place.op or None, place.module
        if fails and len(finding.blame.positions) > 1:
            clear_those_masked_out(finding, Trial(rerun, fails))
    else:
        blame_the_outside(finding, scene, origin)
        if origin.fields and scene.step.batches:
            # The batch has picked those values, as a loader of indices does.
            _blame_samples(finding, rerun, origin, fails)
        elif not finding.blame:
            suspect_an_earlier_batch(finding, scene)
    if finding.batch in scene.step.batches and not finding.defect:
        clear_the_reader_of_a_nan(finding, scene, origin)
    if origin.kind in ("op", "outside") and not origin.backward and _precedes_the_batch(scene, place.site):
        finding.can_be_replayed = False
    finding.innermost = place.innermost
    if symptom.text:
        finding.evidence.append(f"as a result, {symptom.text}")
    return Diagnosis(finding, is_harmless)


def _blame_the_state(finding: Finding, origin: Origin, held: str, step: LiveStep) -> None:
    finding.rule, finding.weights, finding.can_be_replayed = nonfinite_state.RULE, "as-found", origin.began_so
    if origin.began_so:
        when = "before training" if step.number <= 1 else "when this model was first used"
        finding.summary, finding.fix = f"{origin.name} holds {held}, and was not finite {when} either", _HOW_IT_IS_MADE
        finding.evidence.append("this batch is not to blame")
    elif step.number <= 1 and step.phase == "train" and not step.updated:
        finding.summary = f"{origin.name} has got {held} since the model was first called, with no update"
        finding.fix = "look at the code that sets it, such as an initialisation from the first batch"
    else:
        finding.summary = f"{origin.name} already held {held} when this step began"
        finding.fix = f"{nonfinite_state.RULE.advice}\n{_BETWEEN_STEPS}" if origin.nan else None
        finding.evidence.append("this batch is not to blame: the harm was done before it")


def _blame_the_op(
    finding: Finding, rerun: Rerun, origin: Origin, cause: Cause, fails: Callable[[Outcome], bool] | None
) -> None:
    scene = rerun.scene
    finding.summary, finding.fix, finding.is_free_of_weights = cause.text, cause.fix, origin.is_free_of_weights
    if why := _why_no_sample_stands_out(scene, origin, cause):
        finding.evidence.append(f"no sample stands out: {why}")
    else:
        _blame_samples(finding, rerun, origin, fails)
    if (batch := scene.step.batch) and batch.size == 0:
        finding.evidence.append("the model's input has no rows")
        finding.fix = FOR_AN_EMPTY_BATCH
    if cause.depends_on_a_size and not (origin.fields or scene.step.batches):
        # A replay swaps values in, but the script's own variables give that tensor its size.
        finding.can_be_replayed = False
    has_an_outlier = cause.is_overflow and not finding.blame and note_an_earlier_outlier(finding, scene)
    if not has_an_outlier and (cause.is_overflow or (cause.is_underflow and not origin.is_free_of_weights)):
        note_raw_units(finding, scene)
    # `nan_to_num` turns Inf into the largest number.
    if cause.is_overflow and finding.blame.is_bad and (field := held_by_the_blamed(finding, scene)):
        note_the_nonfinite(finding, field)
        finding.fix = REPAIR_THE_SAMPLE
    elif finding.blame.is_bad and scene.step.batches and not (cause.is_harmless or origin.backward):
        finding.fix = f"{finding.fix}\nlook at the sample first: if it is damaged, repair or drop it instead"
        if cause.is_overflow:
            note_an_outlier(finding, scene)
    if origin.place.op in ("div", "cross_entropy", "nll_loss", "mean") and not origin.backward:
        finding.fix = _fix_for_masked_labels(finding, origin) or finding.fix


def _why_no_sample_stands_out(scene: Scene, origin: Origin, cause: Cause) -> str | None:
    if cause.is_overflow and origin.typical > min(torch.finfo(origin.dtype).max / 16, 1e9):
        return "the values are huge across the batch"
    if cause.is_overflow and (largest := _huge_weight(scene)):
        return f"the weights reach {number(largest)}"
    return "the denominator is tiny across the batch" if origin.divides_by_tiny_values else None


def _huge_weight(scene: Scene) -> float | None:
    """The largest, if it exceeds all of the batch's values. A mask may hold a huge negative number on purpose."""
    weights = filter(Tensor.is_floating_point, scene.models.trainable(scene.tape.all_loose_parameters()))
    largest = max((float(values.max()) for each in weights if (values := readable(each)) is not None), default=0)
    fields = (readable(tensor) for batch in scene.step.all_batches() for tensor in batch.tensors)
    sizes = (float(values.float().abs().max()) for values in fields if values is not None)
    return largest if largest > LARGEST_SOUND_WEIGHT and all(size < largest for size in sizes) else None


def _is_an_unkept_buffer(scene: Scene, name: str | None) -> bool:
    """This very step may have spoilt it, as it does the state of a recurrent layer."""
    return any(
        model.label(path) == name and path not in scene.step.saved_buffers(model) and buffer.grad_fn is not None
        for model in scene.models
        for path, buffer in model.state().items()
    )


def _precedes_the_batch(scene: Scene, site: Site | None) -> bool:
    """With no loader, a replay swaps its values in from the model's call on. What comes before runs on others."""
    calls, step = scene.tape.all_calls(), scene.step
    if step.batches or step.number <= 1 or step.inputs_call not in calls:
        return False
    at = calls.index(step.inputs_call)
    return site in {call.site for call in calls[:at]} - {call.site for call in calls[at:]}


def _fix_for_masked_labels(finding: Finding, origin: Origin) -> str | None:
    """A safe denominator would end the NaN, and leave the model with nothing to learn from."""
    for field in origin.fields:
        if readable(field.tensor) is None or not (masked := field.tensor == IGNORED_LABEL).any():
            continue
        labelled = ownership_of(field.batch).holders(field.path, ~masked).positions
        if masked.all() or (finding.blame and labelled and {*labelled}.isdisjoint(finding.blame.positions)):
            return (
                f"every label of {'the batch' if masked.all() else 'that sample'} is {IGNORED_LABEL}: "
                "look for truncation that cuts off the answer, or masking that covers it\n"
                "if some samples are meant to have no labels, filter them out of the dataset"
            )
    return None


def _blame_samples(finding: Finding, rerun: Rerun, origin: Origin, fails: Callable[[Outcome], bool] | None) -> None:
    scene = rerun.scene
    sources, among_batches = batches_of(origin.fields), Trial(rerun, fails) if fails else None
    batch = batch_at_fault(among_batches, sources, first_of(sources, scene.step))
    if batch is None or not batch.size:
        return
    if not origin.fields and rerun.follows_the_whole_batch:
        finding.evidence.append("no recorded call computes this value from the batch's tensors")
        return

    def recurrence(substitute: Substitute) -> tuple[Origin | None, Outcome]:
        tracer = Tracer(scene)
        again = _origin(tracer, outcome := rerun.run(tracer, substitute)) or tracer.latest_nan
        return again if again and again.place == origin.place else None, outcome

    def locate(substitute: Substitute) -> Sequence[Tensor]:
        return again.along_axes if (again := recurrence(substitute)[0]) else []

    if not origin.fields and len(scene.step.batches) > 1:
        batch = batch_behind(scene.step.batches, origin.along_axes, None, among_batches)
        if batch is None:
            return
    ownership = ownership_of(batch)
    if ownership.count == 1 and origin.fields and batch.is_left_over and (fields := filled_up(batch)):
        again, outcome = recurrence(in_place_of(batch, fields))
        # Copies of one sample have no spread either.
        works_with_several = again is None and outcome.error is None
        if works_with_several or sum(recurrence(other)[0] is not None for other in stand_ins(batch)) == STAND_INS:
            why = "works with several" if works_with_several else "fails for others too when they are alone"
            finding.evidence.append(f"no sample is to blame: this last batch has only one, and the op {why}")
            finding.fix = f"{finding.fix}\nor {crash.DROP_THE_LAST}"
            return
    if batch.size == 1 and not (scene.step.batches or origin.fields):
        return
    # An error that a check in Python has raised does not come again, but the NaN can still be seen to move.
    trial = Trial(rerun, fails or (lambda _: False), locate)
    finding.trial = trial if fails else None
    suggestions = ownership.suggested(origin.along_axes)
    likeliest = suggestions[0] if suggestions else []
    if (owner := ownership.sole_owner([field.path for field in origin.fields if field.batch is batch])) is not None:
        blame = ownership.blame([owner], is_proved=ownership.is_certain)
    elif origin.fields or (rerun.fields and not scene.step.batches):
        blame = guilty(trial, batch, suggestions) or ownership.blame(likeliest, is_proved=False)
        if not blame.is_proved and origin.lengths is not None:
            # The loop may encode the batch's texts in Python, where no experiment moves them.
            blame = ownership.blame(likeliest, is_proved=is_told_by_length(batch, origin.lengths, origin.along_axes))
    else:
        blame = blame_by_rows(batch, likeliest, origin.along_axes, None, trial)
    if not are_few(blame.positions, batch):
        count = len(blame.positions)
        finding.evidence.append(f"no single sample is to blame: it happens in {count} of the {batch.size} rows")
        return
    if batch.size == 1 and not scene.step.batches and usual_rows(scene, batch) > 1:
        blame = blame._replace(is_proved=False)
        finding.evidence.append("unlike the earlier batches this one has a single row, which may itself be the cause")
    finding.batch, finding.blame = batch, blame
    if fails and scene.step.batches:
        clear_sound_samples(finding, trial)
    if len(own := [field.name for field in origin.fields if field.batch is batch]) == 1 and finding.blame:
        finding.field_name = own[0]
    if blame and not scene.step.batches:
        finding.samples = picked_samples(scene, blame.rows)


def _unlocated(scene: Scene, symptom: Symptom, outcome: Outcome) -> Finding:
    if fields := unusual_bad_fields(scene):
        finding = from_the_batch(scene, fields[0], symptom.site)
        finding.evidence.append(f"as a result, {symptom.text}")
        return finding
    finding = Finding(symptom.rule, symptom.text, site=symptom.site)
    if isinstance(outcome.error, Abort):
        reason = str(outcome.error)
    elif outcome.error:
        reason = f"running the step again raised {type(outcome.error).__name__}"
    elif scene.step.number <= 1 and not scene.tape.all_calls():
        reason = "the first step of a loop with no module and no loader is not recorded"
        finding.fix = _IN_AN_UNRECORDED_STEP
    else:
        reason = "it did not arise in the calls that could be run again"
    finding.evidence.append(f"the op was not located: {reason}")
    state = scene.models.named_state()
    if symptom.rule is nonfinite_gradient.RULE and (names := [n for n, t in state.items() if _bad_gradient(t)]):
        finding.evidence.append(f"affected: {listed('parameter', names)}")
    suspect_an_earlier_batch(finding, scene)
    return finding


def _bad_gradient(tensor: Tensor) -> bool:
    return tensor.is_leaf and tensor.grad is not None and has_nonfinite(tensor.grad)
