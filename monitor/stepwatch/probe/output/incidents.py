"""Words a finding as an incident, with no more of the data than `capture` allows and with no secret."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.names.opened_files import names_of
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.snapshot.writing import State
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.schema.records import Incident, SourceLine, new_id
from stepwatch.settings import Settings
from stepwatch.text import redaction
from stepwatch.text.explanation import listed

LONGEST_TEXT = 1000


@dataclass
class Report:
    finding: Finding
    step: LiveStep
    state: State
    symptom: str | None = None
    """The error's type, a colon and its message."""
    caused_by: Incident | None = None
    skipped: bool = False
    show: bool = True
    """False where the explanation will appear as a note on the exception."""
    cause: str | None = None
    """Tells apart what one rule finds at one line."""


def as_incident(report: Report, run: str, run_name: str, rank: int, settings: Settings) -> Incident:
    finding, step, site = report.finding, report.step, report.finding.site
    batch, private = finding.batch or step.batch, settings.capture != "full"
    samples: list[int] = []
    suspects: list[int] = []
    names: list[str] = []
    evidence, innermost = [*finding.evidence], finding.innermost
    if batch and (blame := finding.blame) and settings.capture != "none":
        with contained("looking up a sample"):
            found = batch.samples(blame.positions) if finding.samples is None else finding.samples
            if blame.is_proved:
                # A batch may hold one sample several times.
                samples = [*dict.fromkeys(found)]
                names = [] if private else [*map(stored_text, names_of(batch, blame, finding.field_name))]
                names = [*dict(zip(found, names, strict=True)).values()] if len(names) == len(found) else names
            else:
                suspects = [*dict.fromkeys([*found, *batch.samples(range(len(batch.indices() or ())))])]
            if batch in step.batches and len({other.source for other in step.batches}) > 1:
                evidence.append(_which_loader(batch, step.batches))
            if samples and not step.batches:
                evidence.append("samples count in the tensor that the batch was taken from, after any shuffle of it")
            if batch.is_ready_made:
                evidence.append(f"the dataset's {listed('item', batch.indices() or [])} is this whole batch")
    elif finding.samples and finding.blame.is_proved and settings.capture != "none":
        samples = finding.samples
    if finding.record and not (names or private):
        names = [stored_text(finding.record)]
    if finding.blame and not (finding.blame.is_proved or suspects):
        evidence.append("the row is a guess from the shapes, which no experiment could confirm")
    symptom, summary, cause = report.symptom, finding.summary, report.caused_by
    # An error's message may quote the data.
    if private and symptom:
        symptom = symptom.partition(":")[0]
        summary = symptom if summary == report.symptom else summary
    return Incident(
        id=new_id(),
        run=run,
        run_name=run_name,
        rank=rank,
        rule=finding.rule.name,
        severity=finding.rule.severity,
        time=time.time(),
        step=step.number,
        update=step.update,
        epoch=step.epoch,
        epochs_from=step.epochs_from,
        epochs_before=step.epochs_before,
        phase=step.phase or "train",
        summary=stored_text(summary),
        fix=finding.fix or finding.rule.advice,
        op=finding.op,
        module=finding.module,
        file=site.file if site else None,
        line=site.line if site else None,
        source=stored_line(site.text, settings.webhook) if site else None,
        context=[stored_line(line, settings.webhook) for line in site.context()] if site else [],
        context_start=site.context_start if site else None,
        origin=SourceLine(innermost.file, innermost.line, stored_line(innermost.text, settings.webhook))
        if innermost
        else None,
        samples=samples,
        sample_names=names,
        suspects=suspects,
        rows=[*(finding.blame.packed_rows or finding.blame.rows)],
        field=finding.field_name,
        evidence=[stored_text(line) for line in evidence],
        symptom=stored_text(symptom) if symptom and symptom != summary else None,
        caused_by=cause.id if cause and settings.rules.get(cause.rule) != "off" else None,
        interactive=hasattr(sys, "ps1"),
    )


def _which_loader(batch: Batch, batches: Sequence[Batch]) -> str:
    sources = [*dict.fromkeys(other.source for other in sorted(batches, key=lambda other: other.serial))]
    place = f"loader {sources.index(batch.source) + 1} of the {len(sources)} that this step reads"
    return f"the batch is from {place}: {batch.origin.dataset.label}"


def stored_line(line: str, webhook: str | None = None) -> str:
    return stored_text(redaction.mask_source(line, webhook))


def stored_text(text: str) -> str:
    text = redaction.scrub(text)
    return text if len(text) <= LONGEST_TEXT else text[:LONGEST_TEXT] + "..."
