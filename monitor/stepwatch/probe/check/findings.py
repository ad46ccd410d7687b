"""Enters findings in the ledger, in the words and with the privacy of an incident."""

from __future__ import annotations

import msgspec

from stepwatch.probe.capture import datasets, sample_names
from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.check.ledger import Coverage
from stepwatch.probe.diagnosis.explain.unloadable import finding_of
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.names.opened_files import names_of
from stepwatch.probe.diagnosis.samples.ownership import Blame
from stepwatch.probe.output.incidents import Report, as_incident
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.snapshot.writing import State
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.schema.checks import BadSample, Remark
from stepwatch.schema.records import Incident, Phase, new_id
from stepwatch.settings import Settings
from stepwatch.text import redaction

_MOST_LOOKUPS = 100
"""Seeing which files a sample opens loads it and its neighbours again."""


class Wording:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lookups = 0

    def adjust(self, settings: Settings) -> None:
        self._settings = settings

    def incident(self, report: Report) -> Incident:
        return as_incident(report, new_id(), "check", 0, self._settings)

    def remark(self, finding: Finding, *, is_an_error: bool = False) -> Remark:
        symptom = finding.summary if is_an_error else None
        return remark_of(self.incident(Report(finding, LiveStep(tape=Tape()), State.for_a_warning(), symptom)))

    def of_a_failed_load(self, error: Exception) -> Remark:
        """No index explains it, as where the dataset picks a file at random."""
        remark = self.remark(finding := finding_of(error), is_an_error=True)
        if finding.record and finding.record not in remark.summary and self._settings.capture == "full":
            remark.summary += f", while reading {redaction.scrub(finding.record)}"
        return remark

    def of_sample(
        self, why: Remark, coverage: Coverage, dataset: object, sample: int, phase: Phase, *, of_labels: bool = False
    ) -> BadSample:
        name = None
        if self._settings.capture == "full":
            with contained("looking up a sample"):
                name = sample_names.name_of(datasets.beneath(dataset), sample, of_labels=of_labels)
        return _bad_sample(why, sample, name, coverage, phase)

    def of_blame(self, why: Remark, coverage: Coverage, batch: Batch, blame: Blame, phase: Phase) -> list[BadSample]:
        """Only what is proved. A stream's samples need a name."""
        if not blame.is_bad:
            return []
        samples = batch.samples(blame.positions) if coverage.states else []
        of_labels = batch.holds_labels(why.field)
        found = [self.of_sample(why, coverage, batch.dataset, each, phase, of_labels=of_labels) for each in samples]
        if self._settings.capture != "full":
            return found
        self._lookups += 1
        if self._lookups <= _MOST_LOOKUPS:
            names = names_of(batch, blame, why.field)
        elif found and all(each.name for each in found):
            return found
        else:
            names = batch.sample_names(blame.rows, blame.positions, why.field)
        if not coverage.states:
            return [_bad_sample(why, None, name, coverage, phase) for name in names]
        if len(names) == len(found):
            return [_bad_sample(why, *pair, coverage, phase) for pair in zip(samples, names, strict=True)]
        return found


def remark_of(incident: Incident) -> Remark:
    return Remark(**{name: getattr(incident, name) for name in Remark.__struct_fields__ if name != "count"})


def _bad_sample(why: Remark, sample: int | None, name: str | None, coverage: Coverage, phase: Phase) -> BadSample:
    name = name and redaction.scrub(name)
    return BadSample(**msgspec.structs.asdict(why), sample=sample, name=name, dataset=coverage.number, phase=phase)
