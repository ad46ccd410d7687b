"""What lets a reader make sense of a saved batch: whose each element is, and what its ids and labels stand for."""

from __future__ import annotations

import contextlib

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.names.class_names import class_evidence
from stepwatch.probe.diagnosis.names.tokens import text_of
from stepwatch.probe.diagnosis.samples.ownership import ownership_of
from stepwatch.schema.records import Manifest, Owners
from stepwatch.text.redaction import scrub

MOST_OWNERS = 2**18
"""In all fields together. Only a field whose rows mix samples has one for each element."""


def add_owners(manifest: Manifest, finding: Finding, batch: Batch) -> None:
    ownership, saved, room = ownership_of(batch), manifest.batch, MOST_OWNERS
    if finding.blame.is_proved:
        manifest.guilty = [*finding.blame.positions]
    if not ownership.is_certain:
        return
    saved.members = batch.samples(range(ownership.count))
    for name, path in zip(batch.names, batch.paths, strict=True):
        if (owners := ownership.owners.get(path)) is not None and owners.numel() <= room:
            saved.owners[name] = Owners([*owners.shape], owners.reshape(-1).tolist())
            room -= owners.numel()


def add_meanings(manifest: Manifest, finding: Finding, batch: Batch) -> None:
    incident, evidence = manifest.incident, class_evidence(finding, batch)
    # The tokenizer is the script's own, and may refuse these ids in any way.
    with contextlib.suppress(Exception):
        if manifest.guilty and (text := text_of(finding, batch)):
            manifest.passages.append(text.passage)
            evidence += text.evidence
            if text.document and not any(text.document in name for name in incident.sample_names):
                evidence.append(f"that text is found in {text.document}")
                if len(manifest.guilty) == 1 and not incident.sample_names:
                    incident.sample_names.append(scrub(text.document))
    incident.evidence += map(scrub, evidence)
