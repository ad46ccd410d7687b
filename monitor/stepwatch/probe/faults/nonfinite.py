"""NaN and Inf in the loss, the gradients, the buffers and an evaluation's output.

Scripts skip bad batches and zero bad gradients on purpose, and GradScaler overflows by design. So a bad value is
only a suspect until it does harm: it is applied, it ruins a buffer, it persists, or the training ends with it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from stepwatch.probe.capture.models import parameters_of
from stepwatch.probe.diagnosis import causes, nonfinite
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.nonfinite import Diagnosis
from stepwatch.probe.diagnosis.rerun import Goal
from stepwatch.probe.faults.budget import DiagnosisBudget
from stepwatch.probe.faults.check import Check
from stepwatch.probe.faults.context import FaultContext
from stepwatch.probe.faults.dry_runs import DryRuns
from stepwatch.probe.faults.suspect import Suspect
from stepwatch.probe.output.incidents import Report
from stepwatch.probe.runtime.containment import contained, device
from stepwatch.probe.stats.transfers import has_nonfinite, is_spoilt
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.schema.records import Incident
from stepwatch.text.explanation import listed, say

LONGEST_BAD_STREAK = 20
LONGEST_SCALER_STREAK = 40
"""By then the scaler has divided its scale by 10**12, so the scale is not the problem."""
MOST_STRAYS = 2
_ENDED_FIRST = "the script ended before the update could be skipped; remove its own test of the loss, or use --exclude"


class NonfiniteDetector:
    def __init__(self, context: FaultContext) -> None:
        self._context, self._known, self._policy = context, context.known, context.policy
        self.suspect: Suspect | None = None
        self.is_alert = False
        """A check has failed, so it wants to see the next that passes."""
        self._undecided: Check | None = None
        """Among ranks, the latest backward pass until its update."""
        self._streak = self._scaler_streak = self._dismissed = 0
        self._budget = DiagnosisBudget(share=0.05)
        self._has_noted_harmless = self._has_missing_targets = False
        self._dry_runs = DryRuns(context)

    def passed(self, check: Check) -> None:
        if self.suspect:
            self.examine(check)
            return
        self.is_alert, self._streak, self._scaler_streak = False, 0, 0
        self._known.end_cause()
        self._known.forget_mended()

    def examine(self, check: Check) -> None:
        """A check that the gate did not pass, or that it cannot judge by itself."""
        if check.step.phase == "train":
            self.is_alert = True
            self._examine_training(check)
        elif check.step.has_bad_evaluation:
            return
        elif not (Suspect.has_bad_loss(check) or (check.output and check.output.has_nan)):
            self._dry_runs.note_passed(check.step)
        elif Suspect.has_bad_loss(check) or not self._is_expected(check):
            self._examine_evaluation(check)

    def await_update(self, check: Check) -> None:
        self._undecided = check

    def are_all_cleared(self, cleared: Iterable[Tensor]) -> bool:
        return self._undecided is not None and {*map(id, cleared)} >= {*map(id, self._undecided.parameters)}

    def forget(self, step: LiveStep) -> None:
        """Another fault explains this step."""
        if self.suspect and self.suspect.check.step is step:
            self.suspect = None

    def before_update(self, optimizer: Optimizer | None) -> None:
        suspect, harmful = self.suspect, False
        if optimizer and suspect and suspect.check.gradients:
            applied = any(p.grad is not None and has_nonfinite(p.grad) for p in parameters_of(optimizer))
            # Gradients that were bad and are not any more have been dealt with by the script.
            is_uncleared = suspect.check.clearings == self._context.tracker.clearings
            harmful = applied or (suspect.bad_loss and not suspect.bad_gradients and is_uncleared)
        if suspect or self._undecided:
            self.decide(harmful=harmful)

    def decide(self, *, harmful: bool) -> None:
        """Act on the gradients if they would do harm here, or if another rank says that they would there."""
        policy, suspect, latest, self._undecided = self._policy, self.suspect, self._undecided, None
        wanted: bool | None = harmful
        if latest:
            wanted = policy.agreement.ask(
                wanted=harmful or policy.is_acting,
                explained=self._known.cause is not None,
                routine=latest.is_scaled or not self._has_optimizer,
            )
        if wanted is None and policy.agreement.is_unanimous:
            # The other ranks go ahead, so dropping the update here would only part this one's weights from theirs.
            policy.update_is_over()
            if suspect and harmful:
                self._confirm(suspect, may_drop=False)
        elif wanted or harmful:
            is_news = harmful or not self._known.cause or policy.agreement.is_unanimous
            if is_news and not policy.is_acting and suspect:
                self._confirm(suspect)
            elif is_news and not policy.is_acting and latest:
                # With no suspect here, running the step again could only find a scaler's routine overflow.
                self._confirm(Suspect(latest, self._known, closely=False), may_rerun=False)
            policy.release()

    def confirm_if_harmful(self) -> None:
        """A hand-written update gives no signal; it shows only in the weights."""
        if self.suspect and self.suspect.has_spoilt_weights():
            self._confirm(self.suspect)

    def confirm_suspect(self) -> None:
        if self.suspect:
            self._confirm(self.suspect)

    def confirm_as_final(self, symptom: str | None = None, show: bool = True) -> Incident | None:
        """The training is ending. If a bad value was the last thing it saw, that is why."""
        suspect = self.suspect
        if (
            suspect is None
            or suspect.check.fetches < self._context.tracker.fetches
            or (self._dismissed and not symptom)
        ):
            return None
        return self._confirm(suspect, symptom, show, ending=True)

    def _examine_training(self, check: Check) -> None:
        known = self._known
        found = Suspect(check, known, closely=not check.is_scaled or self._scaler_streak >= LONGEST_SCALER_STREAK - 1)
        routine_overflow = check.is_scaled and not found.bad_loss and found.bad_gradients
        self._scaler_streak = self._scaler_streak + 1 if routine_overflow else 0
        has_lasted = self._scaler_streak >= LONGEST_SCALER_STREAK
        self.confirm_if_harmful()
        if not (found.bad_loss or found.ruined or (found.bad_gradients and (not check.is_scaled or has_lasted))):
            self._dismissed += self.suspect is not None
            if check.gradients or (self.suspect and not self.suspect.check.gradients):
                self.suspect, self._streak = None, 0
            if check.gradients and not found.bad_gradients:
                known.end_cause()
            return
        if known.cause or self._policy.is_acting:
            found.note_ruined(known)
            return
        check.step.hold_datasets()
        self._streak += 1
        suspect = self.suspect
        # Under accumulation the first bad batch spoils the gradients of all that follow it.
        if (
            suspect is None
            or suspect.check.gradients is None
            or suspect.check.clearings != check.clearings
            or (not self._has_optimizer and (found.bad_loss or not suspect.bad_gradients))
        ):
            if suspect and suspect.check.gradients is None and suspect.bad_loss:
                found.note_earlier(suspect)
            self.suspect = suspect = found
        # Read late, a scaler's gradients have gone by the time of the next update.
        if found.ruined or (check.is_scaled and found.bad_loss and self._context.readings.may_lag):
            self._confirm(found)
        elif self._streak >= LONGEST_BAD_STREAK or has_lasted:
            self._confirm(suspect, persistent=True)
        elif suspect is found and check.gradients and not (self._has_optimizer and self._policy.sees_updates):
            if not self._has_optimizer and (self._policy.stops or not found.bad_gradients):
                self._confirm(found)
            elif found.bad_gradients:
                # The update may come at any moment, and would destroy the evidence. The script may also leave it out.
                found.copy_weights(self._policy.settings.batch_memory_mb * 1e6)
        elif suspect is found and found.bad_gradients and self._context.tracker.backwards_before > 1:
            # SAM moves the weights by these gradients before its second pass.
            found.copy_weights(self._policy.settings.batch_memory_mb * 1e6)

    def _examine_evaluation(self, check: Check) -> None:
        check.step.note_bad_evaluation()
        self.confirm_if_harmful()
        if not self._is_explained(check):
            self._confirm(Suspect(check, self._known, closely=False))
            self._known.end_cause()

    def _is_expected(self, check: Check) -> bool:
        """Of a NaN in the model's output."""
        is_usual = self._context.reports.buffer.usual(check.step.thread, "train").output_had_nan
        return is_usual or self._dry_runs.made_the_output(check.step, check.goal.calls[0])

    def _is_explained(self, check: Check) -> bool:
        """Whether an earlier fault still explains a bad value. The script may have gone back to a checkpoint."""
        known = self._known
        if all(call.callee() is not None for call in check.goal.calls[:1]):
            known.forget_mended()
            weights = (weight for model in self._context.models for weight in model.parameters)
            # Another rank may hold the bad shard.
            is_unknowable = self._policy.agreement.has_ranks or device.lost
            if known.cause and not (known.ruined or is_unknowable or any(map(is_spoilt, weights))):
                known.end_cause()
        return bool(known.cause or known.ruined)

    def _confirm(
        self,
        suspect: Suspect,
        symptom: str | None = None,
        show: bool = True,
        *,
        persistent: bool = False,
        ending: bool = False,
        may_drop: bool = True,
        may_rerun: bool = True,
    ) -> Incident | None:
        context, policy, step, tape = self._context, self._policy, suspect.check.step, suspect.check.tape
        self.suspect, self.is_alert, is_late = None, True, _is_of_a_late_loss(suspect.check)
        may_be_harmless = not (suspect.bad_gradients or persistent or symptom)
        if may_be_harmless and suspect.has_no_targets():
            self._note_harmless(causes.NO_TARGETS, step)
            return None
        has_update = suspect.check.gradients is not None and may_drop and not ending
        only_spoilt_buffers = bool(suspect.ruined) and suspect.check.gradients is None and not ending
        skipped = policy.skips and (has_update or only_spoilt_buffers)
        affordable = not may_rerun or skipped or ending or persistent or self._budget.has_room
        if self._has_noted_harmless and not (affordable or suspect.bad_gradients or suspect.ruined):
            return None
        finding = None
        if (incident := self._known.latest) and not affordable:
            context.reports.repeat(incident)
        else:
            with suspect.weights.swapped_in() if suspect.weights else contextlib.nullcontext():
                finding, is_harmless = self._diagnose(suspect) if may_rerun else suspect.undiagnosed()
                if may_rerun and suspect.earlier and not (finding.op or finding.blame):
                    # The script adds up the losses of several batches, and an earlier one has spoilt the sum.
                    earlier = self._diagnose(suspect.earlier, Goal(calls=suspect.earlier.check.tape.calls)).finding
                    if earlier.op:
                        finding, step, tape = earlier, suspect.earlier.check.step, suspect.earlier.check.tape
                is_harmless |= is_late and self._may_be_meant(finding)
                # Compiled code passes no guard, so only there does it take a diagnosis to tell.
                if is_harmless and may_be_harmless:
                    self._note_harmless(finding.summary, step)
                    return None
                skipped &= not policy.is_off(finding.rule.name)
                if suspect.ruined and (suspect.bad_loss or suspect.check.output) and not skipped:
                    buffers = listed("buffer", suspect.ruined_names)
                    finding.evidence.append(f"it also ruined {buffers}, which no skipped update undoes")
                if ending and policy.skips and suspect.check.gradients is None and finding.blame.is_bad:
                    finding.evidence.append(_ENDED_FIRST)
                if persistent:
                    steps = max(self._streak, self._scaler_streak)
                    finding.evidence.append(f"it has gone on for {steps} steps, so nothing is being learnt")
                incident = context.explained_elsewhere(finding, step, has_bad_loss=suspect.bad_loss)
                if incident is None:
                    state = context.state(step, tape)
                    incident = context.reports.fault(Report(finding, step, state, symptom, skipped=skipped, show=show))
        self._streak = 0
        self._known.note(incident, lasts=not skipped)
        if not skipped:
            suspect.note_ruined(self._known)
            suspect.note_applied(self._known)
        elif not has_update:
            step.restore_buffers()
        # The script may make no use of a late loss.
        if not (ending or is_late):
            policy.apply(incident, step, finding, has_update=has_update)
        return incident

    def _diagnose(self, suspect: Suspect, goal: Goal | None = None) -> Diagnosis:
        check, diagnosis = suspect.check, suspect.undiagnosed()
        with self._budget.spending(), contained("diagnosing a NaN"), self._context.reports.claims.board.busy():
            scene = self._context.scene(check.step, check.tape)
            is_uncopied = suspect.weights is not None and not suspect.weights.is_whole
            if (self._context.readings.may_lag or is_uncopied) and any(map(has_nonfinite, check.parameters)):
                why = "the weights exceed batch_memory_mb" if is_uncopied else "sync is off"
                diagnosis = nonfinite.diagnose_late(scene, suspect.symptom(), why)
            else:
                diagnosis = nonfinite.diagnose(scene, goal or check.goal, suspect.symptom())
        return diagnosis

    def _may_be_meant(self, finding: Finding) -> bool:
        """Of a late loss. A masked mean may have nothing to measure, and many NaN targets stand for missing ones."""
        self._has_missing_targets |= bool(finding.defect) and not 0 < len(finding.blame.positions) <= MOST_STRAYS
        return self._has_missing_targets if finding.defect else finding.op in (None, "div", "mean")

    def _note_harmless(self, what: str, step: LiveStep) -> None:
        if not self._has_noted_harmless:
            self._has_noted_harmless = True
            say(f"stepwatch: note: at step {step.number} {what}; the weights are unharmed")

    @property
    def _has_optimizer(self) -> bool:
        return self._context.models.newest_optimizer() is not None


def _is_of_a_late_loss(check: Check) -> bool:
    """The step's output has had a check of its own."""
    return check.step.phase != "train" and check.step.late_loss is not None and check.loss is not None
