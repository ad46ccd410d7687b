"""NaN and Inf in the loss, the gradients, the buffers and an evaluation's output.

Scripts skip bad batches and zero bad gradients on purpose, and GradScaler overflows by design. So a bad value is
only a suspect until it does harm: it is applied, it ruins a buffer, it persists, or the training ends with it.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterable, Sequence

from msgspec import Struct
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.probe.capture.models import Model, parameters_of
from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.diagnosis import causes, nonfinite
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.nonfinite import Diagnosis, Symptom
from stepwatch.probe.diagnosis.rerun import Goal
from stepwatch.probe.faults import Court, take_arrived
from stepwatch.probe.faults.ruined import Ruined
from stepwatch.probe.faults.weight_copy import WeightCopy
from stepwatch.probe.output.reporter import Report
from stepwatch.probe.runtime.containment import contained, device
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.stats.tensors import Measure
from stepwatch.probe.stats.transfers import Norms, Reading, has_nonfinite, readable
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.faults import nonfinite_forward, nonfinite_gradient, nonfinite_state
from stepwatch.schema.records import Incident
from stepwatch.text.explanation import listed, number, say

LONGEST_BAD_STREAK = 20
LONGEST_SCALER_STREAK = 40
"""By then the scaler has divided its scale by 10**12, so the scale is not the problem."""
FREE_DIAGNOSES = 3
DIAGNOSIS_BUDGET = 0.05


class Check(Struct, eq=False):
    """What one backward pass or one evaluation gave."""

    step: LiveStep
    tape: Tape
    goal: Goal
    site: Site | None
    loss: Reading | None = None
    scaled: bool = False
    output: Measure | None = None
    parameters: Sequence[Tensor] = ()
    gradients: Norms | None = None
    buffers: Sequence[tuple[Model, str]] = ()
    buffer_norms: Norms | None = None
    ruined: Sequence[tuple[Model, str]] = ()
    pinned: Sequence[object] = ()
    diagnosis: Diagnosis | None = None
    weights: WeightCopy | None = None
    clearings: int = 0
    ticket: int = 0
    bad_gradients: bool = False
    loop_went_on: bool = False

    @property
    def is_clean(self) -> bool:
        finite_buffers = self.buffer_norms is None or math.isfinite(self.buffer_norms.total())
        return bool(self.gradients and math.isfinite(self.gradients.total()) and finite_buffers and not self.bad_loss)

    @property
    def ruined_buffers(self) -> list[str]:
        return [model.label(path) for model, path in self.ruined]

    @property
    def has_no_targets(self) -> bool:
        """Its loss is 0 / 0, and nothing else is wrong."""
        is_only_the_loss = self.bad_loss and not (
            self.bad_gradients or self.ruined or (self.output and self.output.has_nan)
        )
        return is_only_the_loss and not device.lost and any(not total.item() for total in self.step.target_weights)

    @property
    def bad_loss(self) -> bool:
        return self.loss is not None and not self.loss.finite

    def judge_gradients(self, *, closely: bool) -> None:
        """A norm of finite values can overflow to Inf, though never to NaN. Looking closely waits for the device."""
        if self.gradients and (suspicious := self.gradients.suspicious()):
            certain = not closely or any(map(math.isnan, self.gradients.each().tolist()))
            gradients = (self.parameters[position].grad for position in suspicious)
            self.bad_gradients = certain or any(
                gradient is not None and has_nonfinite(gradient) for gradient in gradients
            )

    def undiagnosed(self) -> Diagnosis:
        symptom = self.symptom()
        return Diagnosis(Finding(symptom.rule, symptom.text, site=symptom.site))

    def symptom(self) -> Symptom:
        if self.loss and self.bad_loss:
            return Symptom(nonfinite_forward.RULE, f"the loss is {number(float(self.loss.values[0]))}", self.site)
        if self.ruined_buffers and not self.output:
            return Symptom(
                nonfinite_state.RULE, f"{listed('buffer', self.ruined_buffers)} became NaN or Inf", self.site
            )
        if self.gradients:
            return Symptom(
                nonfinite_gradient.RULE, "the gradients are NaN or Inf, though the loss is finite", self.site
            )
        return Symptom(nonfinite_forward.RULE, "the model's output holds NaN", self.site)


class ValueJudge:
    def __init__(self, court: Court) -> None:
        self._court = court
        self.pending: list[Check] = []
        self._suspect: Check | None = None
        self._undecided: Check | None = None
        """Among ranks, the latest backward pass until its update."""
        self.cause: Incident | None = None
        """The fault that explains bad values, from its report until a step is clean again."""
        self.latest: Incident | None = None
        self.ruined = Ruined()
        self._was_clean = True
        self._clearings = self._streak = self._scaler_streak = self._dismissed = self._diagnoses = 0
        self._diagnosis_seconds, self._started = 0.0, time.monotonic()
        self._has_noted_harmless = False

    def add(self, check: Check) -> None:
        check.clearings, check.pinned, check.step.pinned = self._clearings, check.step.pinned, []
        if check.step.buffers_before and check.step.phase == "train":
            buffers = {
                (model, path): b for model in check.step.models_with_buffers() for path, b in model.buffers().items()
            }
            check.buffers, check.buffer_norms = [*buffers], self._court.readings.norms_in_use([*buffers.values()])
        check.ticket = self._court.readings.ticket
        self.pending.append(check)
        if check.gradients and self._court.policy.agreement.is_open:
            self._undecided = check

    def suspects(self, step: LiveStep) -> bool:
        return self._suspect is not None and self._suspect.step is step

    def are_all_cleared(self, cleared: Iterable[Tensor]) -> bool:
        return self._undecided is not None and {*map(id, cleared)} >= {*map(id, self._undecided.parameters)}

    def gradients_cleared(self) -> None:
        self._clearings += 1

    def loop_went_on(self) -> None:
        for check in self.pending:
            check.loop_went_on = True
        if self._suspect:
            self._suspect.loop_went_on = True

    def settle(self) -> None:
        for check in take_arrived(self.pending, self._court.readings):
            if not self._suspect and check.is_clean:
                self._streak = self._scaler_streak = 0
                self.cause = None
                if not self._was_clean:
                    self._was_clean = True
                    self.ruined.forget_mended()
            elif check.step.phase == "train":
                self._was_clean = False
                self._judge(check)
            else:
                self._judge_evaluation(check)

    def forget(self, step: LiveStep) -> None:
        """Another fault explains this step."""
        self.pending = [check for check in self.pending if check.step is not step]
        if self._suspect and self._suspect.step is step:
            self._suspect = None

    def before_update(self, optimizer: Optimizer | None) -> None:
        suspect, harmful = self._suspect, False
        if not (suspect or self._undecided):
            return
        if optimizer and suspect and suspect.gradients:
            applied = any(p.grad is not None and has_nonfinite(p.grad) for p in parameters_of(optimizer))
            # Gradients that were bad and are not any more have been dealt with by the script.
            untouched = suspect.bad_loss and not suspect.bad_gradients and suspect.clearings == self._clearings
            harmful = applied or untouched
        self.decide(harmful=harmful)

    def decide(self, *, harmful: bool) -> None:
        """Act on the gradients if they would do harm here, or if another rank says that they would there."""
        policy, suspect, latest, self._undecided = self._court.policy, self._suspect, self._undecided, None
        wanted: bool | None = harmful
        if latest:
            wanted = policy.agreement.ask(
                wanted=harmful or policy.is_acting,
                explained=self.cause is not None,
                routine=latest.scaled or not self._has_optimizer,
            )
        if wanted is None and policy.agreement.is_unanimous:
            # The other ranks go ahead, so dropping the update here would only part this one's weights from theirs.
            policy.update_is_over()
            if suspect and harmful:
                self._confirm(suspect, may_drop=False)
        elif wanted or harmful:
            is_news = harmful or not self.cause or policy.agreement.is_unanimous
            if (check := suspect or latest) and not policy.is_acting and is_news:
                # With no suspect here, running the step again could only find a scaler's routine overflow.
                check.diagnosis = check.diagnosis if suspect else check.undiagnosed()
                self._confirm(check)
            policy.release()

    def confirm_if_harmful(self) -> None:
        """A hand-written update gives no signal; it shows only in the weights."""
        suspect = self._suspect
        if (
            suspect
            and suspect.gradients
            and any(has_nonfinite(suspect.parameters[i]) for i in suspect.gradients.suspicious())
        ):
            self._confirm(suspect)

    def confirm_suspect(self) -> None:
        if self._suspect:
            self._confirm(self._suspect)

    def confirm_as_final(self, symptom: str | None = None, show: bool = True) -> Incident | None:
        """The training is ending. If a bad value was the last thing it saw, that is why."""
        suspect = self._suspect
        if suspect is None or suspect.loop_went_on or (self._dismissed and symptom is None):
            return None
        return self._confirm(suspect, symptom, show, ending=True)

    def _judge(self, check: Check) -> None:
        check.ruined = self._newly_ruined(check)
        check.judge_gradients(closely=not check.scaled or self._scaler_streak >= LONGEST_SCALER_STREAK - 1)
        routine_overflow = check.scaled and not check.bad_loss and check.bad_gradients
        self._scaler_streak = self._scaler_streak + 1 if routine_overflow else 0
        is_bad = check.bad_loss or (
            check.bad_gradients and (not check.scaled or self._scaler_streak >= LONGEST_SCALER_STREAK)
        )
        self.confirm_if_harmful()
        if not is_bad and not check.ruined_buffers:
            self._dismissed += self._suspect is not None
            if check.gradients or (self._suspect and not self._suspect.gradients):
                self._suspect, self._streak = None, 0
            if check.gradients and not check.bad_gradients:
                self.cause = None
            return
        if self.cause or self._court.policy.is_acting:
            self._note_ruined(check)
            return
        check.step.hold_datasets()
        self._streak += 1
        suspect = self._suspect
        # Under accumulation the first bad batch spoils the gradients of all that follow it.
        if (
            suspect is None
            or suspect.gradients is None
            or suspect.clearings != check.clearings
            or (not self._has_optimizer and (check.bad_loss or not suspect.bad_gradients))
        ):
            self._suspect = suspect = check
        # Read late, a scaler's gradients have gone by the time of the next update.
        if check.ruined_buffers or (check.scaled and check.bad_loss and self._court.readings.may_lag()):
            self._confirm(check)
        elif self._streak >= LONGEST_BAD_STREAK or self._scaler_streak >= LONGEST_SCALER_STREAK:
            self._confirm(suspect, persistent=True)
        elif suspect is check and check.gradients and not self._has_optimizer:
            self._judge_without_optimizer(check)

    def _judge_without_optimizer(self, check: Check) -> None:
        if self._court.policy.stops or not check.bad_gradients:
            self._confirm(check)
        else:
            # The update may come at any moment, and it would destroy the evidence. The script may also leave it out.
            check.weights = WeightCopy(check.parameters, self._court.policy.settings.batch_memory_mb * 1e6)

    def _judge_evaluation(self, check: Check) -> None:
        has_nan = check.output and check.output.has_nan
        if check.bad_loss or (has_nan and not self._court.workshop.ledger.usual("train").output_had_nan):
            self.confirm_if_harmful()
            if not self._explains_bad_values(check):
                # A model that was left in training mode updates its buffers here too.
                models = check.step.models_with_buffers()
                check.ruined = self._ruined_among([(m, path) for m in models for path in m.buffers()], check)
                self._confirm(check)
                self.cause = None

    def _explains_bad_values(self, check: Check) -> bool:
        """Whether an earlier fault still does. The script may have gone back to a checkpoint."""
        if any(call.callee() is None for call in check.goal.calls[:1]):
            return bool(self.cause or self.ruined)
        self.ruined.forget_mended()
        if self.ruined or not self.cause:
            return bool(self.ruined)
        # Another rank may hold the bad shard.
        weights = (weight for model in self._court.workshop.models for weight in model.parameters)
        if not (self._court.policy.agreement.has_ranks or device.lost or any(map(_is_spoilt, weights))):
            self.cause = None
        return self.cause is not None

    def _note_ruined(self, check: Check) -> None:
        for model, path in check.ruined:
            self.ruined.add_buffer(model, path)

    def _newly_ruined(self, check: Check) -> list[tuple[Model, str]]:
        suspicious = check.buffer_norms.suspicious() if check.buffer_norms else []
        return self._ruined_among([check.buffers[position] for position in suspicious], check)

    def _ruined_among(self, buffers: list[tuple[Model, str]], check: Check) -> list[tuple[Model, str]]:
        ruined = []
        for model, path in buffers:
            if model.label(path) not in self.ruined and not model.began_nonfinite(path):
                before, now = check.step.saved_buffers(model).get(path), model.buffers().get(path)
                if before is not None and now is not None and has_nonfinite(now) and not has_nonfinite(before):
                    ruined.append((model, path))
        return ruined

    def _confirm(
        self,
        check: Check,
        symptom: str | None = None,
        show: bool = True,
        *,
        persistent: bool = False,
        ending: bool = False,
        may_drop: bool = True,
    ) -> Incident | None:
        court, policy = self._court, self._court.policy
        self._suspect = None
        if not (persistent or symptom) and check.has_no_targets:
            self._note_harmless(causes.NO_TARGETS, check.step)
            return None
        has_update = check.gradients is not None and may_drop and not ending
        only_spoilt_buffers = bool(check.ruined_buffers) and check.gradients is None and not ending
        skipped = policy.skips and (has_update or only_spoilt_buffers)
        affordable = check.diagnosis or skipped or ending or persistent or self._can_afford_diagnosis()
        if self._has_noted_harmless and not (affordable or check.bad_gradients or check.ruined):
            return None
        if self.latest and not affordable:
            court.reports.repeat(self.latest)
        else:
            with check.weights.swapped_in() if check.weights else contextlib.nullcontext():
                finding, is_harmless = check.diagnosis or self._diagnose(check)
                # Compiled code passes no guard, so only there does it take a diagnosis to tell.
                if is_harmless and not (check.bad_gradients or persistent or symptom):
                    self._note_harmless(finding.summary, check.step)
                    return None
                skipped &= not policy.is_off(finding.rule.name)
                if check.ruined and (check.bad_loss or check.output) and not skipped:
                    buffers = listed("buffer", check.ruined_buffers)
                    finding.evidence.append(f"it also ruined {buffers}, which no skipped update undoes")
                if persistent:
                    steps = max(self._streak, self._scaler_streak)
                    finding.evidence.append(f"it has gone on for {steps} steps, so nothing is being learnt")
                self.latest = court.explained_elsewhere(finding, check.step, has_bad_loss=check.bad_loss)
                if self.latest is None:
                    state = court.state(check.step, check.tape)
                    report = Report(finding, check.step, state, symptom, skipped=skipped, show=show)
                    self.latest = court.reports.fault(report)
        self._streak = 0
        if not skipped:
            self.cause = self.latest
            self._note_ruined(check)
        if skipped and not has_update:
            check.step.restore_buffers()
        if not ending:
            policy.apply(self.latest, check.step, has_update=has_update)
        return self.latest

    def _diagnose(self, check: Check) -> Diagnosis:
        started, symptom, diagnosis = time.monotonic(), check.symptom(), check.undiagnosed()
        with contained("diagnosing a NaN"), self._court.reports.claims.board.busy():
            scene = self._court.workshop.scene(check.step, check.tape)
            is_uncopied = check.weights is not None and not check.weights.is_whole
            if (self._court.readings.may_lag() or is_uncopied) and any(map(has_nonfinite, check.parameters)):
                why = "the weights exceed batch_memory_mb" if is_uncopied else "sync is off"
                diagnosis = nonfinite.diagnose_late(scene, symptom, why)
            else:
                diagnosis = nonfinite.diagnose(scene, check.goal, symptom)
        self._diagnoses += 1
        self._diagnosis_seconds += time.monotonic() - started
        return diagnosis

    def _can_afford_diagnosis(self) -> bool:
        return self._diagnoses < FREE_DIAGNOSES or self._diagnosis_seconds < DIAGNOSIS_BUDGET * (
            time.monotonic() - self._started
        )

    def _note_harmless(self, what: str, step: LiveStep) -> None:
        if not self._has_noted_harmless:
            self._has_noted_harmless = True
            say(f"stepwatch: note: at step {step.number} {what}; the weights are unharmed")

    @property
    def _has_optimizer(self) -> bool:
        return self._court.workshop.models.newest_optimizer() is not None


def _is_spoilt(weight: Tensor) -> bool:
    """A mask may hold -inf on purpose."""
    values = readable(weight)
    return values is not None and values.is_floating_point() and not float(values.max()) < math.inf
