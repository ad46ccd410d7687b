"""A batch of one has a part in every fault of its step, also in one that comes from a schedule or from chance."""

from __future__ import annotations

from collections.abc import Iterator

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.tape import Call, Outside
from stepwatch.probe.diagnosis.experiments import Trial
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.samples.ownership import Blame, ownership_of
from stepwatch.probe.diagnosis.samples.reload_samples import fields_of
from stepwatch.probe.diagnosis.tracing.rerun import Observed, Rerun, in_place_of

SAMPLES_TRIED = 2


def clear_the_only_sample(finding: Finding, trial: Trial) -> None:
    batch, rerun = finding.batch, trial.rerun
    if not (batch and batch.source and finding.blame and ownership_of(batch).count == 1):
        return
    alike = [each for each in rerun.scene.passed_alone if each.source and each.source.feed is batch.source.feed]
    earlier = [each for each in alike if each.serial < batch.serial and each.paths == batch.paths and each.kept]
    earlier = [each for each in earlier if not each.missing_fields][-SAMPLES_TRIED:]
    if len(earlier) < SAMPLES_TRIED or _may_have_given_numbers(batch, rerun):
        return
    # The script may have divided by a length less one.
    pairs = zip(batch.shapes, earlier[0].shapes, strict=True)
    if any(size == 1 != other for own, theirs in pairs for size, other in zip(own or (), theirs or (), strict=False)):
        return
    if all(trial.fails(rerun.run(Observed(rerun.scene), in_place_of(batch, fields_of(each)))) for each in earlier):
        finding.blame = Blame()
        finding.evidence.append("the batch's only sample is not named: those before it fail in its place too")


def _may_have_given_numbers(batch: Batch, rerun: Rerun) -> bool:
    """What the script has taken from the sample with `item` or `len` stays as it is when another takes its place."""
    used = {field.name for field in rerun.fields if field.batch is batch}
    sizes = {name: tensor.numel() for name, tensor in batch.fields.items()}
    has_a_number = any(size == 1 and name not in used for name, size in sizes.items())
    if not used or batch.may_be_disguised or has_a_number or 0 in sizes.values():
        return True
    calls = rerun.scene.tape.all_calls()
    given = {operand for call in calls for operand in call.operands}
    before = _without_those_of_other_batches(calls[: calls.index(rerun.calls[-1])], batch)
    return any(call.results and given.isdisjoint(call.results) and not call.in_place for call in before)


def _without_those_of_other_batches(calls: list[Call], batch: Batch) -> Iterator[Call]:
    """With a prefetcher, the tape also has the calls of the step before, and the copies of the next batch."""
    own: set[int] = set()
    for call in calls:
        are_own = (o.batch in (None, batch) if isinstance(o, Outside) else o in own for o in call.operands)
        if not call.operands or any(are_own):
            own.update(call.results or ())
            yield call
