"""Turns a NaN or Inf that has done harm into an incident, and applies `on_fault` to it."""

from __future__ import annotations

import contextlib
import time
from typing import NamedTuple

from torch import nn

from stepwatch.probe.capture.models import LARGEST_FOLLOWED_BUFFER
from stepwatch.probe.diagnosis.explain import causes, nonfinite
from stepwatch.probe.diagnosis.explain.nonfinite import Diagnosis
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.tracing.rerun import Goal
from stepwatch.probe.faults.budget import DiagnosisBudget
from stepwatch.probe.faults.check import Check
from stepwatch.probe.faults.context import FaultContext
from stepwatch.probe.faults.nonfinite.suspect import Suspect
from stepwatch.probe.faults.on_fault import Trouble
from stepwatch.probe.output.incidents import Report
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.stats.transfers import has_nonfinite, is_spoilt
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.faults import nonfinite_input
from stepwatch.schema.records import Incident
from stepwatch.text.explanation import listed, say

MOST_STRAYS = 2
FEWEST_DISMISSED, LEAST_SHARE_DISMISSED = 20, 0.1
_A_TERM_WITH_NO_TARGETS = "a term of the loss has no target that counts, so its mean is 0 / 0"
_ENDED_FIRST = "the script ended before the update could be skipped; remove its own test of the loss, or use --exclude"


class Occasion(NamedTuple):
    """Why a suspect is reported now."""

    symptom: str | None = None
    """The error that has followed from it."""
    show: bool = True
    lasted: int = 0
    """The count of bad steps, where only that makes it a fault."""
    ending: bool = False
    may_drop: bool = True
    may_rerun: bool = True


class NonfiniteReports:
    def __init__(self, context: FaultContext) -> None:
        self._context, self._known, self._policy = context, context.known, context.policy
        self._budget = DiagnosisBudget(share=0.05)
        self._has_noted_harmless = self._has_noted_dismissed = self._has_missing_targets = False

    def report(self, suspect: Suspect, occasion: Occasion) -> Incident | None:
        """None if it turns out to be harmless."""
        check, ending = suspect.check, occasion.ending
        has_stopped_the_script = ending and check.gradients is None
        may_be_harmless = not (suspect.bad_gradients or occasion.lasted or occasion.symptom or has_stopped_the_script)
        if may_be_harmless and suspect.has_no_targets():
            is_one_of_several = len(check.step.target_weights) > 1
            self._note_harmless(_A_TERM_WITH_NO_TARGETS if is_one_of_several else causes.NO_TARGETS, check.step)
            return None
        has_update = check.gradients is not None and occasion.may_drop and not ending
        only_spoilt_buffers = bool(suspect.ruined) and check.gradients is None and not ending
        skipped = self._policy.skips and (has_update or only_spoilt_buffers)
        affordable = not occasion.may_rerun or skipped or ending or occasion.lasted or self._budget.has_room
        if self._has_noted_harmless and not (affordable or suspect.bad_gradients or suspect.ruined):
            return None
        finding, origin = None, check
        if (incident := self._known.latest) and not affordable:
            self._context.reports.repeat(incident)
        else:
            with suspect.weights.swapped_in() if suspect.weights else contextlib.nullcontext():
                (finding, is_harmless), origin = self._trace(suspect, occasion)
                is_harmless |= check.is_of_a_late_loss and self._may_be_meant(finding)
                # Compiled code passes no guard, so only there does it take a diagnosis to tell.
                if is_harmless and may_be_harmless:
                    self._note_harmless(finding.summary, origin.step)
                    return None
                skipped &= not self._policy.is_off(finding.rule.name)
                if lost := self._beyond_restoring() if skipped else []:
                    buffers = listed("buffer", lost)
                    finding.evidence.append(f"there is NaN in {buffers} too, of which no copy is kept for a skip")
                incident = self._incident(finding, suspect, origin, occasion, skipped)
                if lost:
                    self._policy.note_trouble(Trouble(incident, origin.step, None, harm_seen_at=origin.step.number))
        self._known.note(incident, lasts=not skipped)
        for batch in origin.step.batches:
            batch.note_fault()
        if not skipped:
            suspect.note_ruined(self._known)
            suspect.note_applied(self._known)
        elif not has_update:
            origin.step.restore_buffers()
        # The script may make no use of a late loss.
        if not (ending or check.is_of_a_late_loss):
            self._policy.apply(incident, origin.step, finding, has_update=has_update)
        return incident

    def note_dismissed(self, count: int) -> None:
        """A script that leaves out its own bad steps may not know how much of its data that is."""
        steps = self._context.tracker.steps
        if not self._has_noted_dismissed and max(FEWEST_DISMISSED, LEAST_SHARE_DISMISSED * steps) <= count <= steps:
            self._has_noted_dismissed = True
            say(
                f"stepwatch: note: at least {count} of the first {steps} steps had a NaN or Inf loss or gradient, "
                "which the script has kept from the weights; `stepwatch check` looks for the cause"
            )

    def _trace(self, suspect: Suspect, occasion: Occasion) -> tuple[Diagnosis, Check]:
        """With the check of the step in which the value arose."""
        if not occasion.may_rerun:
            return suspect.undiagnosed(), suspect.check
        diagnosis = self._diagnose(suspect, suspect.check, suspect.check.goal)
        if diagnosis.finding.blame.is_proved or _is_born_in_its_step(diagnosis.finding):
            return diagnosis, suspect.check
        deadline = time.monotonic() + self._policy.settings.diagnosis_seconds
        for earlier in self._context.gathered_into(suspect.check):
            output = earlier.step.output
            was_bad = Suspect.has_bad_loss(earlier) or bool(output and output.has_nan)
            if was_bad == suspect.bad_loss and time.monotonic() < deadline:
                found = self._diagnose(suspect, earlier, Goal(calls=earlier.tape.calls, backward=not was_bad))
                if _is_born_in_its_step(found.finding):
                    return diagnosis._replace(finding=found.finding), earlier
        return diagnosis, suspect.check

    def _diagnose(self, suspect: Suspect, check: Check, goal: Goal) -> Diagnosis:
        diagnosis = suspect.undiagnosed()
        with self._budget.spending(), contained("diagnosing a NaN"), self._context.reports.claims.board.busy():
            scene = self._context.scene(check.step, check.tape)
            is_uncopied = suspect.weights is not None and not suspect.weights.is_whole
            if (self._context.readings.may_lag or is_uncopied) and any(map(has_nonfinite, suspect.check.parameters)):
                why = "the weights exceed batch_memory_mb" if is_uncopied else "sync is off"
                diagnosis = nonfinite.diagnose_late(scene, suspect.symptom(), why)
            elif suspect.was_applied_in_backward(scene.models):
                diagnosis = nonfinite.diagnose_late(scene, suspect.symptom(), "that is made during the backward pass")
            else:
                diagnosis = nonfinite.diagnose(scene, goal, suspect.symptom())
        return diagnosis

    def _incident(
        self, finding: Finding, suspect: Suspect, origin: Check, occasion: Occasion, skipped: bool
    ) -> Incident:
        context, step = self._context, origin.step
        if suspect.ruined and (suspect.bad_loss or suspect.check.output) and not skipped:
            buffers = listed("buffer", suspect.ruined_names)
            finding.evidence.append(f"it also ruined {buffers}, which leaving out optimizer.step() does not undo")
        if occasion.ending and self._policy.skips and suspect.check.gradients is None and finding.blame.is_bad:
            finding.evidence.append(_ENDED_FIRST)
        if occasion.lasted:
            finding.evidence.append(f"it has gone on for {occasion.lasted} steps, so nothing is being learnt")
        if incident := context.explained_elsewhere(finding, step, has_bad_loss=suspect.bad_loss):
            return incident
        state = context.state(step, origin.tape)
        return context.reports.fault(
            Report(finding, step, state, occasion.symptom, skipped=skipped, show=occasion.show)
        )

    def _beyond_restoring(self) -> list[str]:
        """The large buffers that hold NaN, such as a memory bank."""
        return [
            model.label(path)
            for model in self._context.models.in_use()
            for path, tensor in model.state().items()
            if tensor.numel() > LARGEST_FOLLOWED_BUFFER and not isinstance(tensor, nn.Parameter)
            if is_spoilt(tensor) and not model.began_nonfinite(path)
        ]

    def _may_be_meant(self, finding: Finding) -> bool:
        """Of a late loss. A masked mean may have nothing to measure, and many NaN targets stand for missing ones."""
        self._has_missing_targets |= bool(finding.defect) and not 0 < len(finding.blame.positions) <= MOST_STRAYS
        return self._has_missing_targets if finding.defect else finding.op in (None, "div", "mean")

    def _note_harmless(self, what: str, step: LiveStep) -> None:
        if not self._has_noted_harmless:
            self._has_noted_harmless = True
            say(f"stepwatch: note: at step {step.number} {what}; the weights are unharmed")


def _is_born_in_its_step(finding: Finding) -> bool:
    """Not in a tensor that the step was only given, such as an earlier batch's loss."""
    return bool(finding.defect or (finding.op and finding.rule is not nonfinite_input.RULE))
