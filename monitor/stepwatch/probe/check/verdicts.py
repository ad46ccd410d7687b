"""What a step's passing or failing says about its samples."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence

from msgspec.structs import asdict, replace

from stepwatch.probe.capture import datasets
from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.functions import nature_of
from stepwatch.probe.check.feeder import Feeder, Feeding
from stepwatch.probe.check.findings import Wording, remark_of
from stepwatch.probe.check.inspection import Inspection
from stepwatch.probe.check.ledger import FAILED_OUTSIDE_A_STEP, UNRESOLVED, Ledger, is_same_cause
from stepwatch.probe.check.plans import Plan
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.names.drawn_indices import look_up_samples
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.faults import crash, nonfinite_forward, nonfinite_gradient, nonfinite_input, nonfinite_state
from stepwatch.schema.checks import BadSample, Remark
from stepwatch.schema.records import Incident, Phase
from stepwatch.text.explanation import listed


class Verdicts:
    def __init__(self, ledger: Ledger, wording: Wording, inspection: Inspection, feeder: Feeder) -> None:
        self._ledger, self._wording, self._inspection, self._feeder = ledger, wording, inspection, feeder
        self._failed: deque[int] = deque(maxlen=64)
        """The serial numbers of the batches that have had their fault."""
        self._failed_step: LiveStep | None = None
        self.news = 0
        """How many samples this start of the script has told something about."""
        self.unexplained_in_a_row = 0
        self.was_cut_short = False
        """Whether the latest event was a fault on new samples, after which the script may have more to show."""
        self._follows_bad_data = False

    def step_ended(self, step: LiveStep) -> bool:
        """Returns whether it was of any use."""
        if step is self._failed_step or any(batch.serial in self._failed for batch in step.batches):
            return self.was_cut_short
        news, is_needed, phase, self._follows_bad_data = 0, False, step.phase or "train", False
        for batch, feeding in self._feedings_of(step.batches):
            coverage, plan = feeding.coverage, feeding.plan
            if plan:
                plan.note_calls(_trained_calls(step) if step.backwards else set())
                is_needed |= plan.is_given_again
                risen = plan.passed(batch.indices() or [], in_training=phase == "train")
            else:
                risen = 0 if feeding.is_idle else batch.size or 1
            if self._feeder.is_at_its_limit(coverage) or not risen:
                continue
            news += risen
            coverage.note_batch(phase, 0 if plan else risen)
            self._inspection.look_at_labels(batch, coverage, phase, step.labels.ignore if step.labels else None, plan)
            self._inspection.passed(batch, coverage, has_trained=step.backwards > 0)
        if news or not self._ledger.datasets:
            self._ledger.note_batch()
        self.news, self.unexplained_in_a_row, self.was_cut_short = self.news + news, 0, False
        return news > 0 or is_needed

    def fault(self, step: LiveStep, incident: Incident, finding: Finding) -> None:
        if incident.summary == "StopIteration":
            # A loop that counts its own steps runs out of batches once a pass has nothing new to give.
            self._failed_step, self.was_cut_short = step, False
            return
        # An error may come before any model has shown which batch the step has.
        met = self._feedings_of(step.batches or self._feeder.in_hand())
        feedings = [pair for pair in met if pair[0].serial not in self._failed]
        if step is self._failed_step or (met and not feedings):
            return
        self._failed_step, why, phase = step, remark_of(incident), incident.phase
        if not step.built_graph and (calls := step.tape.calls) and not calls[-1].grad_enabled:
            # The error has left the script's `no_grad` block by now.
            phase = "eval"
        self._failed.extend(batch.serial for batch, _ in feedings)
        is_carried = _is_of_a_carried_value(finding, step)
        if is_carried and incident.suspects and not self._follows_bad_data:
            self._note_a_suspect(incident, finding, why)
        if is_carried and self._follows_bad_data:
            self._note_spoilt_variables(has_a_plan=any(each.plan for _, each in feedings))
            return
        self._follows_bad_data = bool(finding.blame) and finding.rule in (nonfinite_forward.RULE, nonfinite_input.RULE)
        if not feedings:
            self._without_a_batch(incident, why)
            return
        # In a sum over several batches, a step ends before its gradients are taken.
        is_late = finding.rule is nonfinite_gradient.RULE and not step.backwards
        is_explained = any(self._convict(batch, each, why, phase, finding, is_late) for batch, each in feedings)
        if not is_explained and finding.rule is nonfinite_forward.RULE:
            ignore, look = step.labels.ignore if step.labels else None, self._inspection.look_at_labels
            is_explained = any(look(batch, each.coverage, phase, ignore, each.plan) for batch, each in feedings)
        self.was_cut_short = is_explained
        for batch, feeding in feedings:
            if feeding.plan:
                feeding.coverage.note_batch(phase)
                samples = batch.indices() or []
                may_search = len(feedings) == 1 and not (finding.blame.is_sound or _lies_in_the_model(finding))
                # Any batch that comes next would fail too.
                may_search &= finding.can_be_replayed or not is_carried
                if not (is_explained or feeding.plan.is_a_test(samples)):
                    is_rearranged = feeding.plan.is_rearranged(samples) and not _lies_in_the_model(finding)
                    is_added = finding.rule is crash.RULE and _was_added(step, samples, feeding)
                    self._note_unexplained(why, is_rearranged or is_added)
                    # A loss may count on a sampler's pattern, which a search would break too.
                    may_search &= not (is_rearranged and finding.rule is crash.RULE)
                self._suspect(feeding.plan, samples, why, phase, is_explained=is_explained, may_search=may_search)
                feeding.plan.failed(samples, in_training=phase == "train")
            elif not feeding.is_idle:
                self.was_cut_short = True
                feeding.coverage.note_batch(phase, batch.size or 1)
                if not is_explained:
                    self._in_a_stream(step, finding, why, phase)
        self.news += self.was_cut_short
        self.unexplained_in_a_row = 0 if is_explained else self.unexplained_in_a_row + 1

    def spike(self, incident: Incident, finding: Finding) -> None:
        for batch, feeding in self._feedings_of([finding.batch] if finding.batch else []):
            why = Remark(rule=incident.rule, summary=incident.summary, field=incident.field)
            self._inspection.note_unusual(self._wording.of_blame(why, feeding.coverage, batch, finding.blame, "train"))

    def _in_a_stream(self, step: LiveStep, finding: Finding, why: Remark, phase: Phase) -> None:
        """Its batch has no keys, so a bad sample cannot be put on the list for --exclude."""
        with contained("looking up a sample"):
            look_up_samples(finding, step.number)
        samples = (finding.samples or []) if finding.blame.is_bad else []
        for sample in samples:
            self._ledger.add_defect(BadSample(**asdict(why), sample=sample, phase=phase))
        if not samples:
            self._ledger.add_fault(why)
        if finding.blame.is_bad and not samples:
            self._ledger.note("a bad sample of a stream cannot be named: give the samples a field such as `id`")

    def _note_a_suspect(self, incident: Incident, finding: Finding, why: Remark) -> None:
        """The script has to start again, and is not given a sample that has passed."""
        self._ledger.add_fault(why)
        holders = listed("sample", incident.suspects[: len(finding.blame.positions)])
        self._ledger.note(f"a guess at that fault's cause: {holders}, with NaN or Inf in a batch just before it")
        self._follows_bad_data = self.was_cut_short = True

    def _note_spoilt_variables(self, *, has_a_plan: bool) -> None:
        """It is no fault of its own. With a plan, the next start of the script is given these samples again."""
        self.unexplained_in_a_row += 1
        if not has_a_plan:
            self._ledger.note("the bad data left NaN in a value that the script carries on, so later steps failed too")

    def _feedings_of(self, batches: Sequence[Batch]) -> list[tuple[Batch, Feeding]]:
        return [(batch, feeding) for batch in batches if (feeding := self._feeder.feeding_of(batch))]

    def _without_a_batch(self, incident: Incident, why: Remark) -> None:
        self.was_cut_short = False
        for sample in incident.samples:
            self._ledger.add_defect(BadSample(**asdict(why), sample=sample, phase=incident.phase))
        is_known = self._ledger.datasets and any(is_same_cause(why, each) for each in self._ledger.result.defects)
        if incident.samples or is_known:
            return
        if self._feeder.has_repeated or self._ledger.result.defects:
            self._ledger.note(f"{FAILED_OUTSIDE_A_STEP}: {why.summary}")
        else:
            self._ledger.add_fault(why)

    def _convict(
        self, batch: Batch, feeding: Feeding, why: Remark, phase: Phase, finding: Finding, is_late: bool
    ) -> bool:
        if (finding.batch or batch) is not batch:
            return False
        coverage, plan, bound = feeding.coverage, feeding.plan, finding.defect
        blame = self._inspection.borrowers.cleared(batch, finding.blame, bound) if bound else finding.blame
        if bound and len(finding.blame.positions) > 1:
            found = self._inspection.breaches(why, coverage, batch, blame, bound, phase)
        else:
            found = self._wording.of_blame(_shared(why, finding), coverage, batch, blame, phase)
        if plan and not (bound or is_late):
            # No experiment was made with a sample that is alone, and one that has passed before failed by chance.
            is_alone = len({*(batch.indices() or ())}) == 1
            found = [
                each for each in found if each.sample is not None and not (is_alone or plan.has_passed(each.sample))
            ]
        for defect in found:
            self._ledger.add_defect(defect)
        if found and bound and (bound.longest is not None or math.isfinite(bound.low) or math.isfinite(bound.high)):
            coverage.add_bound(bound, why)
        return bool(found)

    def _note_unexplained(self, why: Remark, may_be_our_doing: bool) -> None:
        # The script may keep a bad batch and use it again, as `itertools.cycle` does.
        listed_alike = (each.summary for each in self._ledger.result.defects if is_same_cause(why, each))
        if may_be_our_doing:
            self._ledger.note(f"the script failed on a batch that the check had added or changed: {why.summary}")
        elif why.rule == crash.RULE.name or why.summary not in listed_alike:
            self._ledger.add_fault(why)

    def _suspect(
        self, plan: Plan, samples: list[int], why: Remark, phase: Phase, *, is_explained: bool, may_search: bool
    ) -> None:
        """Where the diagnosis names no sample, the script's own loop is the experiment."""
        coverage, (group, is_control) = plan.coverage, plan.end_test(samples)
        suspects = group.samples if group else [s for s in dict.fromkeys(samples) if coverage.states[s] < plan.goal]
        self.was_cut_short |= bool(suspects)
        if is_explained:
            coverage.drop(group)
            if group:
                self._ledger.explain_fault(group.fault)
            return
        if is_control or not may_search:
            coverage.drop(group)
            coverage.raise_to(UNRESOLVED, suspects)
        elif suspects:
            for sample in coverage.suspect(suspects, group.fault if group else why, group):
                self._ledger.add_defect(self._wording.of_sample(why, coverage, plan.loading.dataset, sample, phase))
                self._ledger.explain_fault(group.fault if group else why)


def _trained_calls(step: LiveStep) -> set[str]:
    """Its modules and losses, with their lines."""
    callees = ((call, call.callee()) for call in step.tape.calls if call.grad_enabled)
    trained = ((call, each) for call, each in callees if call.training is not None or nature_of(each).is_loss)
    return {f"{call.site and call.site.line} {call.name or type(each).__name__}" for call, each in trained}


def _is_of_a_carried_value(finding: Finding, step: LiveStep) -> bool:
    is_of_its_own_batch = finding.defect or (
        finding.blame and (finding.batch in step.batches or finding.blame.is_proved)
    )
    is_guessed = bool(finding.blame) and finding.rule is nonfinite_forward.RULE
    return (finding.rule is nonfinite_input.RULE or is_guessed) and not is_of_its_own_batch


def _lies_in_the_model(finding: Finding) -> bool:
    return finding.rule is nonfinite_state.RULE and finding.weights == "as-found" and not finding.blame


def _shared(why: Remark, finding: Finding) -> Remark:
    """An op's summary quotes one value, which may be another sample's."""
    if (count := len(finding.blame.positions)) < 2 or not finding.op or finding.defect or finding.rule is crash.RULE:
        return why
    return replace(why, summary=f"one of {count} samples of a batch that fail alike, as in: {why.summary}")


def _was_added(step: LiveStep, samples: list[int], feeding: Feeding) -> bool:
    """A schedule may end with the loader's last batch, and an evaluation may need the whole of a pass before it."""
    is_one_too_many = step.backwards > 0 and feeding.given > (datasets.length(feeding.loader) or math.inf)
    plan = feeding.plan if feeding.coverage.phases == ["eval"] else None
    return is_one_too_many or bool(plan and all(map(plan.has_passed, samples)))
