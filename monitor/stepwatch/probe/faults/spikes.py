"""A finite leap in the loss or the gradient norm.

The gate compares each backward pass with two bars. One that is above them is judged from what is at hand, and only a
leap that looks like an incident is run again. Anything less is a bump, unless the steps after it show lasting harm.
"""

from __future__ import annotations

import math
import time
from collections import deque
from typing import NamedTuple

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.outliers import Outlier, Outliers
from stepwatch.probe.diagnosis.ownership import ownership_of
from stepwatch.probe.diagnosis.spike import Experiments, Height, Leap, name_holders, name_samples
from stepwatch.probe.faults.check import Check
from stepwatch.probe.faults.context import FaultContext
from stepwatch.probe.faults.episode import Episode, raised
from stepwatch.probe.faults.on_fault import Trouble
from stepwatch.probe.output.reporter import Report
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.stats.levels import WINDOW, Level
from stepwatch.probe.stats.transfers import Norms, Reading
from stepwatch.rules.loop.loss_spike import RULE
from stepwatch.schema.records import Incident
from stepwatch.text.explanation import rounded

FIRST_BLOCK, BLOCK = 8, 32
LOSS_MARGIN, NORM_MARGIN = 1.5, 3
STEPS_BETWEEN_REFERENCES = 256
DOUBTFUL_STEPS = 500
FREE_DIAGNOSES = 3
DIAGNOSIS_BUDGET = 0.01
_MEND_THE_DATA = (
    "mend or remove the data that stands out, or leave its samples out with --exclude\n"
    "--on-fault recover drops such updates as they come"
)
_MEND_THE_SCHEDULE = "check the schedule, and go back to a checkpoint from before the leap"
_MEND_THE_STATE = "go back to a checkpoint from before the leap, then lower the learning rate or clip the gradients"


class _Reference(NamedTuple):
    """An ordinary step, to compare a harmed model with."""

    step: int
    batch: Batch | None
    loss: float
    code: list[object]
    parameters: list[int]
    weights: Norms


class SpikeDetector:
    def __init__(self, context: FaultContext) -> None:
        self._context, self._policy = context, context.policy
        self._ordinary: deque[tuple[float, float]] = deque(maxlen=WINDOW)
        self.note_ordinary = self._ordinary.append
        """Takes a loss and a gradient norm that are under the bars. It runs no Python."""
        self._diagnoses, self._diagnosis_seconds, self._started = 0, 0.0, time.monotonic()
        self._begin_job()

    def _begin_job(self) -> None:
        tuning = self._policy.settings.rules.get(RULE.name, 1.0)
        patience, self._is_off = 1.0 if tuning == "off" else tuning, tuning == "off"
        self._loss, self._norm = Level(LOSS_MARGIN, patience), Level(NORM_MARGIN, patience)
        self.loss_bar = self.norm_bar = math.inf
        self.due_at = math.inf if self._is_off else 0
        """From this step on it wants to see every check, ordinary or not."""
        self._job, self._block = self._context.models.job, FIRST_BLOCK
        self._ordinary.clear()
        self._outliers, self._guilty = Outliers(), set[int]()
        self._rates: deque[float] = deque(maxlen=2)
        self._reference: _Reference | None = None
        self.episode: Episode | None = None
        self._calm_from = 0
        """After some high steps in a row the model may be harmed. Then an innocent sample can have a huge loss."""

    def observe(self, check: Check) -> None:
        """A check whose values are finite."""
        if self._is_off or check.gradients is None or self._policy.is_acting or self._context.known.cause:
            return
        if self._job != self._context.models.job:
            self._begin_job()
        step = check.step
        height = Height(float(check.loss.held[0]) if check.loss else math.nan, check.gradients.total() / _scale(check))
        is_unusual = height.loss > self.loss_bar or height.norm > self.norm_bar
        if is_unusual or self.episode:
            with contained("judging a spike"):
                self._follow(check, height, is_unusual)
        else:
            self._ordinary.append(height)
            if len(self._ordinary) >= self._block:
                self._learn(check)
                self._take_reference(check, height)
        self.due_at = 0 if self.episode else step.number + self._block - len(self._ordinary)

    def _learn(self, check: Check) -> None:
        losses, norms = zip(*self._ordinary, strict=True)
        self._ordinary.clear()
        self._loss.learn([float(loss) for loss in losses if not math.isnan(loss)])
        self._norm.learn(norms)
        self.loss_bar, self.norm_bar, self._block = self._loss.bar, self._norm.bar, min(2 * self._block, BLOCK)
        if (rate := _rate(check)) is not None:
            self._rates.append(rate)

    def _take_reference(self, check: Check, height: Height) -> None:
        step, known = check.step, self._reference
        if known is None or step.number >= min(2 * known.step, known.step + STEPS_BETWEEN_REFERENCES):
            weights, batch = self._context.readings.norms(check.parameters), next(iter(step.batches), None)
            self._reference = _Reference(
                step.number, batch, height.loss, _code(check), [*map(id, check.parameters)], weights
            )

    def _follow(self, check: Check, height: Height, is_unusual: bool) -> None:
        step = check.step
        episode = self.episode = self.episode or Episode(step.number, min(self._rates, default=None))
        was_calm = step.number >= self._calm_from and episode.is_calm
        bar = raised(self._loss) if episode.rate_has_jumped or episode.is_explained else self.loss_bar
        episode.add(height, _rate(check), is_high=height.loss > bar or self._norm.exceeds(height.norm, 20))
        if is_unusual and self._judge(check, height, episode, was_calm and not episode.rate_has_jumped):
            # It says nothing of what is usual.
            episode.heights.pop()
        classes = step.labels.classes if step.labels else None
        untrained = max(self._loss.start, math.log(classes or 1))
        if not episode.was_harmful and episode.has_done_harm(self._loss, self._norm, untrained):
            episode.note_harm(self._judge_harm(check, height, episode))
            if episode.incident:
                self._policy.note_trouble(Trouble(episode.incident, step, None, episode.began))
        elif episode.is_over:
            self.episode, self._calm_from = (
                None,
                step.number + DOUBTFUL_STEPS if episode.has_lasted else self._calm_from,
            )
            self._ordinary.extend(episode.heights)
            if len(self._ordinary) >= self._block:
                self._learn(check)

    def forget_episode(self) -> None:
        """What it did to the weights has been kept from them, or undone."""
        self.episode = None

    def _judge(self, check: Check, height: Height, episode: Episode, is_calm: bool) -> bool:
        """Whether the batch has caused a spike."""
        step, loss, norm = check.step, self._loss, self._norm
        leaps = [Leap("loss", height.loss, loss, loss.top), Leap("gradient norm", height.norm, norm, norm.top)]
        outlier = self._outliers.in_step(step, self._context.reports.buffer.usual(step.thread, "train"))
        # A converged model makes rare mistakes that are huge beside its usual loss, and small beside its first.
        # A squared error's tail is far longer than a cross-entropy's.
        has_a_long_tail = not (step.labels and step.labels.classes)
        extreme = [
            height.loss
            > max(loss.limit(has_a_long_tail=has_a_long_tail), loss.start * (1.5 if has_a_long_tail else 0.25)),
            height.norm > max(norm.limit(), 10 * norm.start) and norm.exceeds(height.norm, 20),
        ]
        clear = [
            loss.exceeds(height.loss, 3) and height.loss > loss.start / 4,
            norm.exceeds(height.norm, 5) and height.norm > norm.start,
        ]
        enormous = [each.level.exceeds(each.value, 1000) and each.value > 100 * each.level.start for each in leaps]
        is_steady = norm.is_established and not _makes_its_own_data(check)
        reasons = [
            (is_clear or is_extreme) if outlier else is_calm and is_extreme and (is_steady or is_enormous)
            for is_clear, is_extreme, is_enormous in zip(clear, extreme, enormous, strict=True)
        ]
        leap = next((leap for leap, reason in zip(leaps, reasons, strict=True) if reason), None)
        if leap is None:
            return False
        finding = Finding(RULE, str(leap), _MEND_THE_DATA, site=check.site, spike=leap.record)
        if not self._blame(finding, check, leap, outlier, is_enormous=is_calm and any(enormous)):
            return False
        if outlier:
            finding.summary, finding.field_name = f"{leap}: {outlier}", outlier.field.name
            if finding.blame:
                self._outliers.remember(outlier)
        if finding.batch and finding.blame.is_proved:
            self._guilty.update(finding.batch.samples(finding.blame.positions))
        if self._policy.recovers and self._policy.skips:
            among_ranks = " if it stands out in the ranks' average" if self._policy.agreement.has_ranks else ""
            finding.fix = _MEND_THE_DATA.partition("\n")[0] if finding.fix == _MEND_THE_DATA else finding.fix
            finding.evidence.append(f"recover drops this update{among_ranks}")
        episode.explain(incident := self._report(finding, check, "data"))
        self._policy.note_trouble(Trouble(incident, step, finding, is_a_spike=True))
        self._context.reports.claims.board.put("spike", str(step.number).encode())
        return True

    def _blame(self, finding: Finding, check: Check, leap: Leap, outlier: Outlier | None, *, is_enormous: bool) -> bool:
        """Whether the data is the cause."""
        scene, batch = self._context.scene(check.step, check.tape), check.step.batch
        known = [at for at, index in enumerate(batch.indices() or ()) if index in self._guilty] if batch else []
        if batch and known and not outlier:
            name_samples(finding, scene, batch, ownership_of(batch).blame(known, is_proved=True))
            return True
        if self._can_afford_diagnosis():
            started = time.monotonic()
            try:
                with self._context.reports.claims.board.busy():
                    experiments = Experiments(scene, check.goal, leap, _scale(check))
                    if experiments.blame_samples(finding, outlier, self._ordinary_batch):
                        return True
                    if outlier and experiments.stays_without(outlier):
                        return False
                    if not outlier and (experiments.lies_elsewhere or not is_enormous):
                        return False
                    if not outlier and experiments.height_on(self._ordinary_batch).of(leap.quantity) > leap.level.bar:
                        return False
            finally:
                self._diagnoses += 1
                self._diagnosis_seconds += time.monotonic() - started
        elif not outlier:
            return False
        if outlier:
            name_holders(finding, scene, outlier)
            if finding.blame:
                finding.evidence.append("the sample holds that value; no experiment confirmed that it caused the leap")
        else:
            finding.evidence.append("no experiment could tell which samples caused it")
            finding.fix = "look at this step's batch, and at its targets"
        return True

    def _judge_harm(self, check: Check, height: Height, episode: Episode) -> Incident | None:
        """Reports it, unless a sample is known to have done it, or it may be no harm at all."""
        told = self._context.reports.claims.board.get("spike")
        if episode.is_explained or (told and int(told) >= episode.began - BLOCK):
            return None
        reference, latest = self._reference, episode.latest_loss
        leap = Leap("loss", height.loss, self._loss, self._loss.median)
        summary = (
            f"the loss leapt at step {episode.began}, from about {rounded(self._loss.median)} to as much as "
            f"{rounded(max(episode.losses))}, and is still about {rounded(latest)}"
        )
        finding = Finding(RULE, summary, _MEND_THE_STATE, site=check.site, spike=leap.record)
        # Another loss function, or other data, makes a higher loss with no harm done.
        if reference is None or (reference.code != _code(check) and not episode.rate_has_jumped):
            return None
        again = math.nan
        if reference.batch and self._can_afford_diagnosis():
            scene, self._diagnoses = self._context.scene(check.step, check.tape), self._diagnoses + 1
            again = Experiments(scene, check.goal, leap, _scale(check)).height_on(reference.batch).loss
        if again > max(raised(self._loss), self._loss.times(reference.loss, 2)):
            finding.evidence.append(
                f"no sample of this batch is to blame: the batch of step {reference.step} had a loss of "
                f"{rounded(reference.loss)}, and with the present weights it has {rounded(again)}"
            )
        elif again <= raised(self._loss) or not (episode.rate_has_jumped or episode.has_climbed):
            return None
        self._say_what_changed(finding, check, episode, reference)
        return self._report(finding, check, "state")

    def _say_what_changed(self, finding: Finding, check: Check, episode: Episode, reference: _Reference) -> None:
        if episode.rate_has_jumped:
            finding.summary += f"; the learning rate rose from {episode.rate_before:.3g} to {episode.rate:.3g}"
            finding.fix = _MEND_THE_SCHEDULE
        largest = max(height.norm for height in episode.heights)
        finding.evidence.append(
            f"the gradient norm reached {rounded(largest)}; it was about {rounded(self._norm.median)}"
        )
        if reference.parameters == [*map(id, check.parameters)] and reference.weights.ready:
            now = self._context.readings.norms(check.parameters)
            self._context.readings.resolve(wait=True)
            names = {id(tensor): name for name, tensor in self._context.models.named_state().items()}
            growth = zip(now.each().tolist(), reference.weights.each().tolist(), reference.parameters, strict=True)
            after, before, key = max(growth, key=lambda each: each[0] - each[1])
            if key in names and after > 1.5 * before:
                finding.module = names[key].rpartition(".")[0] or None
                finding.evidence.append(
                    f"the weights that grew most since step {reference.step} are {names[key]}: "
                    f"their norm went from {rounded(before)} to {rounded(after)}"
                )

    @property
    def _ordinary_batch(self) -> Batch | None:
        return self._reference.batch if self._reference else None

    def _report(self, finding: Finding, check: Check, cause: str) -> Incident:
        context = self._context
        if context.readings.may_lag and check.step.updated:
            finding.weights = "as-found"
        return context.reports.fault(Report(finding, check.step, context.state(check.step, check.tape), cause=cause))

    def _can_afford_diagnosis(self) -> bool:
        allowed = DIAGNOSIS_BUDGET * (time.monotonic() - self._started)
        return self._policy.recovers or self._diagnoses < FREE_DIAGNOSES or self._diagnosis_seconds < allowed


def _scale(check: Check) -> float:
    return (check.is_scaled and check.step.loss_scale and check.step.loss_scale.first) or 1.0


def _rate(check: Check) -> float | None:
    rate = check.step.learning_rate
    return rate.first if isinstance(rate, Reading) else rate


def _makes_its_own_data(check: Check) -> bool:
    """As in reinforcement learning, where a rare reward is a huge surprise and the very thing to learn from."""
    calls = () if check.step.batches else check.tape.all_calls()
    return any(call.training is not None and not call.grad_enabled for call in calls)


def _code(check: Check) -> list[object]:
    """The lines that made the loss."""
    return [call.site for call in check.tape.calls if call.grad_enabled]
