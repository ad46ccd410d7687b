"""Decides whether a leap of the loss or the gradient norm comes from the batch, and from which of its samples."""

from __future__ import annotations

import math

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.blame.outliers import Outlier, Outliers, code_for_missing, tiny_values
from stepwatch.probe.diagnosis.experiments import are_few
from stepwatch.probe.diagnosis.explain.spike import (
    Height,
    Leap,
    is_of_a_rare_class,
    name_holders,
    name_samples,
)
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.samples.ownership import ownership_of
from stepwatch.probe.faults.check import Check
from stepwatch.probe.faults.context import FaultContext
from stepwatch.probe.faults.on_fault import Trouble
from stepwatch.probe.faults.spikes.evidence import SpikeEvidence
from stepwatch.probe.faults.spikes.lasting_harm import Reference
from stepwatch.probe.faults.spikes.leaps import is_enormous, leap_in, leap_of_a_buffer
from stepwatch.probe.stats.baseline import Usual
from stepwatch.probe.stats.levels import Level
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.loop.loss_spike import RULE
from stepwatch.schema.records import Incident

LEAST_LOSS_OF_A_CODE, TIMES_THE_REST = 30, 30
_MEND_THE_DATA = "mend or remove the data that stands out"


class DataSpikes:
    """For one job."""

    def __init__(self, context: FaultContext, evidence: SpikeEvidence, loss: Level, norm: Level) -> None:
        self._context, self._policy, self._evidence = context, context.policy, evidence
        self._loss, self._norm, self._outliers = loss, norm, Outliers()
        self._guilty: dict[tuple[object, int], Incident] = {}
        self._latest: tuple[int, Incident] | None = None
        """The step of the latest spike, and its incident."""
        self._has_tried_a_code = False

    @property
    def seeks_a_code(self) -> bool:
        """Where many batches hold -9999, the first ones would teach that a huge loss is usual."""
        return self._norm.start == math.inf and not self._has_tried_a_code

    def height_without_a_code(self, check: Check, height: Height) -> Height | None:
        """None unless nearly all of the loss comes from a code for a missing value, in a few samples."""
        if not height.loss > LEAST_LOSS_OF_A_CODE or (outlier := code_for_missing(check.step)) is None:
            return None
        holders = outlier.holders().positions
        if not (holders and are_few(holders, outlier.field.batch)):
            return None
        self._has_tried_a_code, leap = True, Leap("loss", height.loss, self._loss, height.loss / TIMES_THE_REST)
        with self._evidence.experiments(check, leap) as experiments:
            rest = experiments.height_with_a_usual_value(outlier) if experiments and experiments.reproduces else None
        if not (rest and 0 < rest.loss < leap.base):
            return None
        self._outliers.remember(outlier)
        return rest

    def judge(
        self, check: Check, height: Height, reference: Reference | None, is_calm: bool, is_first: bool
    ) -> Incident | None:
        """None unless the batch has caused a spike. `is_first` says that it begins an episode."""
        step = check.step
        usual = self._context.reports.buffer.usual(step.thread, "train")
        outlier = self._outliers.in_step(step, usual) or self._outlier_in_a_sum(check, height, usual)
        leap = leap_in(check, height, self._loss, self._norm, outlier)
        if (
            leap is None
            or leap.level.is_exploding
            or not (outlier or is_calm or (is_first and self._known_in(step.batch)))
        ):
            return None
        if not outlier and self._is_only_a_longer_sum(check, leap, reference):
            return None
        finding = Finding(RULE, str(leap), _fix_for(step), site=check.site, spike=leap.record)
        if not self._blame(finding, check, leap, outlier, reference):
            return None
        if outlier:
            finding.summary, finding.field_name = f"{leap}: {outlier}", outlier.field.name
            if finding.blame:
                self._outliers.remember(outlier)
            else:
                finding.fix = "look at what has changed in this field, such as its units or its normalisation"
        elif tiny := next((each for each in tiny_values(step, usual) if each.is_of_the_blamed(finding)), None):
            finding.summary, finding.field_name = f"{leap}: {tiny}", tiny.field.name
        return self._act_on(finding, check)

    def _outlier_in_a_sum(self, check: Check, height: Height, usual: Usual) -> Outlier | None:
        """Only in the first of the earlier steps that has computed a number about as large as the loss."""
        leapt = (each for each in check.gathered if each.loss and (each.loss.first or 0) > height.loss / 2)
        if (earlier := next(leapt, None)) and height.loss > self._loss.bar and self._context.gathered_into(check):
            return self._outliers.in_step(earlier.step, usual)
        return None

    def judge_buffers(self, check: Check) -> Incident | None:
        """None unless an outlying value has thrown a buffer off, in a step that has had no incident yet."""
        step = check.step
        if self._context.readings.may_lag or (self._latest and self._latest[0] == step.number):
            return None
        outlier = self._outliers.in_step(step, self._context.reports.buffer.usual(step.thread, "train"))
        if outlier is None or (leap := leap_of_a_buffer(step, outlier)) is None:
            return None
        finding = Finding(RULE, f"{leap}: {outlier}", _fix_for(step), site=check.site, field_name=outlier.field.name)
        name_holders(finding, self._context.scene(step, check.tape), outlier)
        if not finding.blame:
            return None
        finding.evidence.append("the training's loss does not show it, but an evaluation depends on that buffer")
        self._outliers.remember(outlier)
        return self._act_on(finding, check)

    def _act_on(self, finding: Finding, check: Check) -> Incident:
        step, policy = check.step, self._policy
        if policy.recovers and policy.skips:
            among_ranks = " if it stands out in the ranks' average" if policy.agreement.has_ranks else ""
            finding.evidence.append(f"recover drops this update{among_ranks}")
        elif policy.recovers:
            finding.evidence.append("recover cannot drop it: it sees no optimizer's step, as when that is compiled")
        elif policy.could_skip:
            finding.fix = f"{finding.fix}\n--on-fault recover drops such updates as they come"
        incident = self._report_data(finding, check)
        policy.note_trouble(Trouble(incident, step, finding, is_a_spike=True))
        self._context.reports.claims.board.put("spike", str(step.number).encode())
        return incident

    def _report_data(self, finding: Finding, check: Check) -> Incident:
        """One sample is one incident, at whichever of a step's backward passes it shows, as in a GAN."""
        batch, number = finding.batch, check.step.number
        indices = batch.samples(finding.blame.positions) if batch and finding.blame.is_proved else []
        samples = [(batch.origin.dataset.label, index) for index in indices] if batch else []
        of_this_step = self._latest[1] if self._latest and self._latest[0] == number else None
        if samples and all(sample in self._guilty for sample in samples):
            incident = self._guilty[samples[0]]
            if incident is not of_this_step:
                self._context.reports.repeat(incident)
        else:
            incident = of_this_step if of_this_step and not samples else self._evidence.report(finding, check, "data")
        for sample in samples:
            self._guilty.setdefault(sample, incident)
        self._latest = number, incident
        return incident

    def _is_only_a_longer_sum(self, check: Check, leap: Leap, reference: Reference | None) -> bool:
        """A cross-entropy that is summed over its targets grows with the batch. A mean begins near log(classes)."""
        labels, batch, usual = check.step.labels, check.step.batch, reference and reference.batch
        if not (labels and labels.classes and batch and usual and batch.nbytes > usual.nbytes):
            return False
        is_summed = self._loss.start > 3 * math.log(labels.classes) and not check.step.target_weights
        return is_summed and leap.value * usual.nbytes / batch.nbytes <= leap.level.bar

    def _blame(
        self, finding: Finding, check: Check, leap: Leap, outlier: Outlier | None, reference: Reference | None
    ) -> bool:
        """Whether the data is the cause."""
        scene, batch = self._context.scene(check.step, check.tape), check.step.batch
        if batch and not outlier and (known := self._known_in(batch)):
            name_samples(finding, scene, batch, ownership_of(batch).blame(known, is_proved=True))
            return True
        if outlier and outlier.field.batch not in check.step.all_batches():
            name_holders(finding, scene, outlier)
            finding.evidence.append("it is in an earlier batch, as this loss is computed from several")
            return bool(finding.blame)
        ordinary = reference.batch if reference else None
        with self._evidence.experiments(check, leap) as experiments:
            # Harmed weights can give a few samples a huge loss and the rest none. They do so in any batch.
            if experiments and not outlier and experiments.height_on(ordinary).of(leap.quantity) > leap.level.bar:
                return False
            if experiments and experiments.blame_samples(finding, outlier, ordinary):
                return bool(outlier) or not is_of_a_rare_class(finding)
            if batch and ordinary and batch.origin.dataset.label != ordinary.origin.dataset.label:
                # Another task's data has a scale of its own.
                return False
            if outlier and batch and ordinary and _is_of_another_loader(outlier, batch, ordinary):
                return False
            if outlier and experiments and experiments.stays_without(outlier):
                return False
            if outlier:
                name_holders(finding, scene, outlier)
                return True
            if not (experiments and is_enormous(leap)) or experiments.lies_elsewhere:
                return False
            if reference and reference.has_other_code_than(check):
                return False
            finding.evidence.append("no experiment could tell which samples caused it")
            finding.fix = (
                f"look at {'the batches of this update' if check.gathered else 'this batch'}, targets included"
            )
            return True

    def _known_in(self, batch: Batch | None) -> list[int]:
        """The positions of samples that have caused a spike before."""
        samples = [(batch.origin.dataset.label, each) for each in batch.indices() or ()] if batch else []
        return [at for at, sample in enumerate(samples) if sample in self._guilty]


def _fix_for(step: LiveStep) -> str:
    return f"{_MEND_THE_DATA}, or leave its samples out with --exclude" if step.batches else _MEND_THE_DATA


def _is_of_another_loader(outlier: Outlier, batch: Batch, ordinary: Batch) -> bool:
    """Whether a new loader has another scale throughout. Its dataset may have the class and the length of the last."""
    if not (batch.source and ordinary.source) or batch.source.feed is ordinary.source.feed:
        return False
    holders = outlier.holders(widths=0).positions
    return len(holders) > 1 and not are_few(holders, batch)
