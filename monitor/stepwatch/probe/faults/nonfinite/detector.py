"""NaN and Inf in the loss, the gradients, the buffers and an evaluation's output.

Scripts skip bad batches and zero bad gradients on purpose, and GradScaler overflows by design. So a bad value is
only a suspect until it does harm: it is applied, it ruins a buffer, it persists, or the training ends with it.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from stepwatch.probe.capture.models import parameters_of
from stepwatch.probe.diagnosis.error_text import SPEAKS_OF_NAN
from stepwatch.probe.faults.check import Check
from stepwatch.probe.faults.context import FaultContext
from stepwatch.probe.faults.nonfinite.dry_runs import DryRuns
from stepwatch.probe.faults.nonfinite.reports import NonfiniteReports, Occasion
from stepwatch.probe.faults.nonfinite.suspect import Suspect
from stepwatch.probe.runtime.containment import device
from stepwatch.probe.stats.transfers import has_nonfinite, is_spoilt
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.schema.records import Incident

LONGEST_BAD_STREAK = 20
LONGEST_SCALER_STREAK = 40
"""By then the scaler has divided its scale by 10**12, so the scale is not the problem."""
_HARM = Occasion()


class NonfiniteDetector:
    def __init__(self, context: FaultContext) -> None:
        self._context, self._known, self._policy = context, context.known, context.policy
        self.suspect: Suspect | None = None
        self.is_alert = False
        """A check has failed, so it wants to see the next that passes."""
        self._undecided: Check | None = None
        """Among ranks, the latest backward pass until its update."""
        self._streak = self._scaler_streak = self._dismissed = 0
        self._reports, self._dry_runs = NonfiniteReports(context), DryRuns(context)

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
                self._confirm(suspect, Occasion(may_drop=False))
        elif wanted or harmful:
            is_news = harmful or not self._known.cause or policy.agreement.is_unanimous
            if is_news and not policy.is_acting and suspect:
                self._confirm(suspect)
            elif is_news and not policy.is_acting and latest:
                # With no suspect here, running the step again could only find a scaler's routine overflow.
                self._confirm(Suspect(latest, self._known, closely=False), Occasion(may_rerun=False))
            policy.release()

    def confirm_if_harmful(self) -> None:
        """A hand-written update gives no signal; it shows only in the weights."""
        if self.suspect and self.suspect.has_spoilt_weights():
            self._confirm(self.suspect, Occasion(may_drop=False))
            self._policy.explain_a_missed_skip()

    def confirm_suspect(self) -> None:
        if self.suspect:
            self._confirm(self.suspect)

    def confirm_as_final(self, symptom: str | None = None, show: bool = True) -> Incident | None:
        """The training is ending. If a bad value was the last thing it saw, that is why."""
        suspect, tracker = self.suspect, self._context.tracker
        if suspect is None or (self._dismissed and not symptom):
            return None
        # Under accumulation, clipping may raise some batches after the bad one.
        is_still_held = suspect.bad_gradients and suspect.check.clearings == tracker.clearings
        if suspect.check.fetches < tracker.fetches and not (is_still_held and SPEAKS_OF_NAN.search(symptom or "")):
            return None
        return self._confirm(suspect, Occasion(symptom, show, ending=True))

    def _examine_training(self, check: Check) -> None:
        known = self._known
        found = Suspect(check, known, closely=not check.is_scaled or self._scaler_streak >= LONGEST_SCALER_STREAK - 1)
        routine_overflow = check.is_scaled and not found.bad_loss and found.bad_gradients
        self._scaler_streak = self._scaler_streak + 1 if routine_overflow else 0
        has_lasted = self._scaler_streak >= LONGEST_SCALER_STREAK
        self.confirm_if_harmful()
        if found.bad_loss and self._streak == 1 and self._has_spoilt_weights_with_no_update():
            self.confirm_suspect()
        if not (found.bad_loss or found.ruined or (found.bad_gradients and (not check.is_scaled or has_lasted))):
            if check.gradients or (self.suspect and not self.suspect.check.gradients):
                self._dismissed += self.suspect is not None
                self._reports.note_dismissed(self._dismissed)
                self.suspect, self._streak = None, 0
            if check.gradients and not found.bad_gradients:
                known.end_cause()
            return
        if self._policy.is_dropping:
            check.step.mend_state(is_over=False)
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
            self.suspect = suspect = found
        if found.was_applied_in_backward(self._context.models):
            self._confirm(found, Occasion(may_drop=False))
        # Read late, a scaler's gradients have gone by the time of the next update.
        elif found.ruined or (check.is_scaled and found.bad_loss and self._context.readings.may_lag):
            self._confirm(found)
        elif self._streak >= LONGEST_BAD_STREAK or has_lasted:
            self._confirm(suspect, Occasion(lasted=max(self._streak, self._scaler_streak)))
        elif suspect is found and check.gradients:
            self._prepare_for_the_update(found)

    def _has_spoilt_weights_with_no_update(self) -> bool:
        """The script has left the suspect's backward pass out, but a layer may set itself up from its first batch."""
        was_left_out = self.suspect is not None and self.suspect.check.gradients is None
        return was_left_out and any(map(is_spoilt, self._context.models.trainable([])))

    def _prepare_for_the_update(self, found: Suspect) -> None:
        """One that passes no hook of ours may come at any moment, and SAM moves the weights before its second pass."""
        may_come_unseen = not (self._has_optimizer and self._policy.sees_updates)
        # Bad gradients under a finite loss may be the overflow of a scaler that the script has written itself.
        is_dropped = self._policy.skips and found.bad_loss
        if not self._has_optimizer and (self._policy.stops or is_dropped or not found.bad_gradients):
            self._confirm(found)
        elif found.bad_gradients and (may_come_unseen or self._context.tracker.backwards_before > 1):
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

    def _confirm(self, suspect: Suspect, occasion: Occasion = _HARM) -> Incident | None:
        self.suspect, self.is_alert = None, True
        if incident := self._reports.report(suspect, occasion):
            self._streak = 0
        return incident

    @property
    def _has_optimizer(self) -> bool:
        return self._context.models.newest_optimizer() is not None
