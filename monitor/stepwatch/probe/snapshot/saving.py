"""Decides what goes into one incident's snapshot, and says in the incident what does not."""

from __future__ import annotations

from pathlib import Path

from torch import Tensor

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.samples.ownership import indices_by_row
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.snapshot import legend, writing
from stepwatch.probe.snapshot.writing import State, bytes_in
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.schema.records import Incident, Manifest, SavedBatch, Weights
from stepwatch.text.explanation import listed, say, size_text


class Saving:
    def __init__(self, folder: Path, incident: Incident, finding: Finding, step: LiveStep, state: State) -> None:
        self._folder, self._incident, self._finding, self._step, self._state = folder, incident, finding, step, state
        self._manifest: Manifest | None = None
        # An update by hand, such as TRPO's line search, may have spoilt them unseen.
        are_spoilt = incident.severity == "fault" and finding.weights == "before-update" and state.has_spoilt_parameters
        self._weights: Weights = "as-found" if are_spoilt else finding.weights

    def save_batches(self, batch: Batch, earlier: list[Batch], sources: dict[str, str], *, with_content: bool) -> None:
        step, evidence, room = self._step, self._incident.evidence, writing.room_in(self._folder.parent, self._state)
        companions = [other for other in step.batches if other is not batch]
        if with_content and (size := sum(each.nbytes for each in (batch, *companions))) > room:
            with_content = False
            evidence.append(f"the snapshot leaves out the batch: {_too_large(size)}")
        own: dict[str, Tensor] = {}
        context: dict[str, Tensor] = {}

        def saved(other: Batch, prefix: str, is_wanted: bool) -> SavedBatch:
            return writing.saved_batch(other, prefix, context, with_content=with_content and is_wanted)

        manifest = Manifest(
            incident=self._incident,
            from_loader=batch.source is not None,
            # A replay loads a batch afresh where it has no content, which is better than one with a field missing.
            batch=writing.saved_batch(batch, "", own, with_content=with_content and not _is_better_reloaded(batch)),
            companions=[saved(b, f"companions.{n}.", not _is_better_reloaded(b)) for n, b in enumerate(companions)],
            weights="left-out",
            random=writing.set_apart(step.random, "random", context) if step.random else None,
            loss_scale=step.loss_scale.first if step.loss_scale else None,
            defect=self._finding.defect,
            spike=self._finding.spike,
            sources=sources,
        )
        for each, other in zip((manifest.batch, *manifest.companions), (batch, *companions), strict=True):
            each.turn = sum(first.serial < other.serial for first in step.batches)
        # A warning must not hold up a run that may well be healthy.
        if self._incident.severity == "fault" or self._finding.blame:
            manifest.batch.indices = indices_by_row(batch)
            if with_content and batch.kept:
                with contained("describing the batch"):
                    legend.add_owners(manifest, self._finding, batch)
                    legend.add_meanings(manifest, self._finding, batch)
            if with_content and not manifest.from_loader:
                manifest.other_inputs = writing.saved_inputs(self._state.other_inputs, context)
        elif with_content and batch.kept and batch.source and not batch.custom_collate:
            with contained("describing the batch"):
                legend.add_owners(manifest, self._finding, batch)
        recurs = self._finding.can_be_replayed and (self._incident.severity == "fault" or bool(self._finding.spike))
        self._incident.replayable = recurs and self._has_what_a_replay_needs(manifest)
        room -= bytes_in(own) + bytes_in(context)
        left_out = self._state.left_out or (_too_large(self._state.nbytes) if self._state.nbytes > room else None)
        room -= 0 if left_out else self._state.nbytes
        have_room = sum(other.nbytes for other in earlier) <= room
        manifest.earlier = [
            saved(b, f"earlier.{n}.", have_room and not b.missing_fields) for n, b in enumerate(earlier)
        ]
        if with_content and (missing := batch.missing_fields):
            evidence.append(f"the snapshot leaves out the batch's {listed('field', missing)}, which could not be kept")
        if left_out and (self._incident.severity == "fault" or self._finding.spike):
            evidence.append(f"the snapshot leaves out the weights: {left_out}")
        elif self._weights == "as-found":
            evidence.append("the snapshot holds the weights as they were found, not from before the update")
        if (reason := self._state.optimizers_left_out) and not left_out:
            evidence.append(f"the snapshot leaves out the optimizer's state: {reason}")
        if manifest.batch.modified:
            evidence.append("the script changed this batch in place, and the snapshot holds it as changed")
        self._incident.snapshot = str(self._folder)
        writing.write_batches(self._folder, manifest, own, context)
        self._manifest = None if left_out else manifest

    def _has_what_a_replay_needs(self, manifest: Manifest) -> bool:
        if self._state.optimizers_left_out and self._finding.rule.harms_weights:
            return False
        if self._step.batches and self._finding.batch not in (None, *self._step.batches):
            # The script has kept that batch from an earlier fetch.
            return False
        if not manifest.from_loader:
            return manifest.batch.content is not None and self._step.inputs_call is not None
        return all(b.content or b.loader_indices is not None for b in (manifest.batch, *manifest.companions))

    @property
    def keeps_unharmed_weights(self) -> bool:
        return bool(self._manifest and self._state.tensors) and self._weights == "before-update"

    def save_weights(self) -> None:
        try:
            if self._manifest:
                writing.write_state(self._folder, self._manifest, self._state, self._weights)
        except OSError as error:
            say(f"stepwatch: the weights could not be saved ({error})")


def _is_better_reloaded(batch: Batch) -> bool:
    return bool(batch.missing_fields) and batch.keys is not None


def _too_large(size: int) -> str:
    return f"{size_text(size)} would leave too little room on the disk"
