"""Looks at each batch before the script gets it, and at the labels of each step that has passed."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import torch
from msgspec.structs import replace

from stepwatch.probe.capture.batches import Batch, Origin
from stepwatch.probe.check import values
from stepwatch.probe.check.findings import Wording
from stepwatch.probe.check.ledger import Coverage, Ledger
from stepwatch.probe.check.plans import Plan
from stepwatch.probe.diagnosis.blame.borrowed import Borrowers
from stepwatch.probe.diagnosis.experiments import holders_of_nonfinite
from stepwatch.probe.diagnosis.samples.ownership import Blame, ownership_of
from stepwatch.probe.diagnosis.tracing.rerun import Field
from stepwatch.rules.faults import nonfinite_input
from stepwatch.schema.checks import BadSample, Remark
from stepwatch.schema.records import Defect, Phase
from stepwatch.text.explanation import number

_NO_LABELS_FIX = "look for truncation that cuts off the answer, or masking that covers it; or leave these samples out"
_RELOADS = 3
_MOST_SENTINELS = 3


class Inspection:
    def __init__(self, ledger: Ledger, wording: Wording) -> None:
        self._ledger, self._wording, self._outliers = ledger, wording, values.LargeValues()
        self._has_random_labels: set[int] = set()
        self._unusual: list[BadSample] = []
        self.borrowers = Borrowers()

    def screen(self, batch: Batch, coverage: Coverage, phase: Phase) -> bool:
        """Whether any sample breaks a bound that an earlier fault has shown."""
        found = []
        for bound, fault in [(each.defect, each.fault) for each in coverage.bounds.values() if each.is_certain]:
            blame = self.borrowers.cleared(batch, values.breaking(batch, bound), bound)
            found += self.breaches(fault, coverage, batch, blame, bound, phase)
        for defect in found:
            self._ledger.add_defect(defect)
        return bool(found)

    def breaches(
        self, why: Remark, coverage: Coverage, batch: Batch, blame: Blame, bound: Defect, phase: Phase
    ) -> list[BadSample]:
        """Each sample with its own value, where `why` speaks of the whole batch or of another one."""
        found = []
        for position in blame.positions if blame.is_bad else ():
            own = replace(why, summary=values.breach_by(batch, position, bound))
            alone = ownership_of(batch).blame([position], is_proved=True)
            found += self._wording.of_blame(own, coverage, batch, alone, phase)
        return found

    def measure(self, batch: Batch, coverage: Coverage, phase: Phase, plan: Plan | None) -> None:
        sizes = values.magnitudes(batch)
        if plan:
            self._outliers.note(plan, batch.indices() or [], sizes)
        for field, size in sizes.items():
            if not math.isfinite(size) and field not in self._ledger.harmless_fields:
                rule, summary = nonfinite_input.RULE, f"batch field {field} holds NaN or Inf"
                why = Remark(rule=rule.name, summary=summary, fix=rule.advice, field=field)
                blame = self.borrowers.cleared(batch, holders_of_nonfinite(Field(batch, field)), Defect(field=field))
                for holder in self._wording.of_blame(why, coverage, batch, blame, phase):
                    self._ledger.note_nonfinite(holder)

    def passed(self, batch: Batch, coverage: Coverage, *, has_trained: bool) -> None:
        for field, bound in coverage.bounds.items():
            if not bound.varies and values.breaking(batch, bound.defect):
                coverage.refute_bound(field)
        # A NaN that a whole step has survived stands for a missing value, or lies in a field that is not used.
        for field, size in values.magnitudes(batch).items() if has_trained and self._ledger.nonfinite else ():
            if not math.isfinite(size):
                self._ledger.note_harmless(field)

    def look_at_labels(
        self, batch: Batch, coverage: Coverage, phase: Phase, ignore: int | None, plan: Plan | None
    ) -> bool:
        """Whether any sample has no label left."""
        if coverage.number in self._has_random_labels or not (found := values.unlabelled(batch, ignore)):
            return False
        (field, blame), samples = found, batch.indices() or []
        # Where tokens are masked at random, a short text has no label now and then.
        if plan and not all(self._repeats_labels(plan, samples, batch, field) for _ in range(_RELOADS)):
            self._has_random_labels.add(coverage.number)
            return False
        summary = f"the loss ignores every one of its labels, in batch field {field}"
        why = Remark(rule="no-labels", summary=summary, fix=_NO_LABELS_FIX, field=field)
        for defect in (defects := self._wording.of_blame(why, coverage, batch, blame, phase)):
            self._ledger.add_defect(defect)
        return bool(defects)

    def note_unusual(self, samples: list[BadSample]) -> None:
        """By their loss. They are listed last, as a value that stands out says more."""
        self._unusual += samples

    def list_outliers(self) -> None:
        outliers, self._outliers = self._outliers, values.LargeValues()
        for large in outliers.by_field():
            found = [each for plan, samples in large.batches for each in self._outliers_in(plan, samples, large)]
            # Many different values, or nearly all samples, show another scale and no outlier.
            is_a_sentinel = len({each.summary for each in found}) <= _MOST_SENTINELS
            is_everywhere = len(found) > 0.9 * sum(len(samples) for _, samples in large.batches)
            if not large.is_by_the_trainings_scale or (is_a_sentinel and not is_everywhere):
                for outlier in found:
                    self._ledger.add_outlier(outlier)
        for sample in self._unusual:
            self._ledger.add_outlier(sample)

    def _outliers_in(self, plan: Plan, samples: list[int], large: values.Large) -> Iterator[BadSample]:
        if (batch := _loaded(plan, samples)) is None:
            return
        field, usual = large.field, large.usual
        for blame, value in values.outlying(batch, field, usual):
            summary = f"batch field {field} holds {number(value)}; most batches stay within ±{number(usual)}"
            why = Remark(rule="outlier", summary=summary, field=field)
            yield from self._wording.of_blame(why, plan.coverage, batch, blame, plan.phase)

    @staticmethod
    def _repeats_labels(plan: Plan, samples: list[int], batch: Batch, field: str) -> bool:
        again = _loaded(plan, samples)
        return again is not None and field in again.names and torch.equal(again.fields[field], batch.fields[field])


def as_batch(value: object, plan: Plan, samples: list[int]) -> Batch:
    origin = Origin(plan.reference, plan.loading)
    return Batch(value, origin, plan.keys_of(samples), dataset=plan.loading.dataset)


def _loaded(plan: Plan, samples: list[int]) -> Batch | None:
    with contextlib.suppress(Exception):
        return as_batch(plan.load(samples), plan, samples)
    return None
