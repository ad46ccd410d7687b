"""A finite leap in the loss, the gradient norm or the buffers.

The gate compares them with a bar each. A backward pass above one is judged from what is at hand, and only a
leap that looks like an incident is run again. Anything less is a bump, unless the steps after it show lasting harm.
"""

from __future__ import annotations

import math
from collections import deque

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.explain.spike import Height, Leap
from stepwatch.probe.faults.check import Check
from stepwatch.probe.faults.context import FaultContext
from stepwatch.probe.faults.on_fault import Trouble
from stepwatch.probe.faults.spikes import lasting_harm
from stepwatch.probe.faults.spikes.data_spikes import DataSpikes
from stepwatch.probe.faults.spikes.episode import Episode, raised
from stepwatch.probe.faults.spikes.evidence import SpikeEvidence, scale_of
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.stats.levels import WINDOW, Level
from stepwatch.probe.stats.transfers import Reading
from stepwatch.rules.loop.loss_spike import RULE
from stepwatch.schema.records import Incident

FIRST_BLOCK, BLOCK = 8, 32
LOSS_MARGIN, NORM_MARGIN, BUFFER_MARGIN = 1.5, 3, 10
STEPS_BETWEEN_REFERENCES = 256
DOUBTFUL_STEPS = 500


class SpikeDetector:
    def __init__(self, context: FaultContext) -> None:
        self._context, self._policy = context, context.policy
        self._ordinary: deque[tuple[float, float]] = deque(maxlen=WINDOW)
        self.note_ordinary = self._ordinary.append
        """Takes a loss and a gradient norm that are under the bars. It runs no Python."""
        self._evidence = SpikeEvidence(context)
        self._begin_job()

    def _begin_job(self) -> None:
        tuning = self._policy.settings.rules.get(RULE.name, 1.0)
        patience, self._is_off = 1.0 if tuning == "off" else tuning, tuning == "off"
        self._loss, self._norm = Level(LOSS_MARGIN, patience), Level(NORM_MARGIN, patience)
        self.loss_bar = self.norm_bar = self.buffer_bar = math.inf
        self.due_at = math.inf if self._is_off else 0
        """From this step on it wants to see every check, ordinary or not."""
        self._job, self._block = self._context.models.job, FIRST_BLOCK
        self._ordinary.clear()
        self._data = DataSpikes(self._context, self._evidence, self._loss, self._norm)
        self._rates: deque[float] = deque(maxlen=2)
        self._reference: lasting_harm.Reference | None = None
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
        height = Height(
            float(check.loss.held[0]) if check.loss else math.nan, check.gradients.total() / scale_of(check)
        )
        if self._data.seeks_a_code:
            with contained("judging a spike"):
                if rest := self._data.height_without_a_code(check, height):
                    self._ordinary.append(rest)
                    self._learn(check)
        is_unusual = height.loss > self.loss_bar or height.norm > self.norm_bar
        if is_unusual or self.episode:
            with contained("judging a spike"):
                self._follow(check, height, is_unusual)
        else:
            self._ordinary.append(height)
            if len(self._ordinary) >= self._block:
                self._learn(check)
                self._take_reference(check, height)
        if check.buffer_norms:
            self._observe_buffers(check, check.buffer_norms.total())
        self.due_at = 0 if self.episode or self._data.seeks_a_code else step.number + self._block - len(self._ordinary)

    def _observe_buffers(self, check: Check, total: float) -> None:
        with contained("judging a spike"):
            # `recover` puts the buffers back, so the bar stays after an incident.
            if not (total > self.buffer_bar and self._data.judge_buffers(check)):
                self.buffer_bar = BUFFER_MARGIN * total or math.inf

    def _learn(self, check: Check) -> None:
        losses, norms = zip(*self._ordinary, strict=True)
        self._ordinary.clear()
        self._loss.learn([float(loss) for loss in losses if not math.isnan(loss)])
        self._norm.learn(norms)
        self.loss_bar, self.norm_bar, self._block = self._loss.bar, self._norm.bar, min(2 * self._block, BLOCK)
        if (rate := self._rate(check)) is not None:
            self._rates.append(rate)

    def _take_reference(self, check: Check, height: Height) -> None:
        step, known = check.step, self._reference
        if known is None or step.number >= min(2 * known.step, known.step + STEPS_BETWEEN_REFERENCES):
            self._reference = lasting_harm.Reference.of(self._context, check, height, known)

    def _follow(self, check: Check, height: Height, is_unusual: bool) -> None:
        step = check.step
        episode = self.episode = self.episode or Episode(step.number, min(self._rates, default=None))
        was_calm = step.number >= self._calm_from and episode.is_calm
        bar = raised(self._loss) if episode.rate_has_jumped or episode.is_explained else self.loss_bar
        episode.add(height, self._rate(check), is_high=height.loss > bar or self._norm.exceeds(height.norm, 20))
        is_calm, is_first = was_calm and not episode.rate_has_jumped, len(episode.heights) == 1
        if is_unusual and (incident := self._data.judge(check, height, self._reference, is_calm, is_first)):
            episode.explain(incident)
            # It says nothing of what is usual.
            episode.heights.pop()
        classes = step.labels.classes if step.labels else None
        untrained = max(self._loss.start, math.log(classes or 1))
        is_harmful = not episode.was_harmful and episode.has_done_harm(self._loss, self._norm, untrained)
        # Only an incident of this rule makes `recover` roll back.
        if is_harmful and (self._policy.recovers or not episode.is_still_climbing):
            episode.note_harm(self._judge_harm(check, height, episode))
            if episode.incident:
                self._policy.note_trouble(Trouble(episode.incident, step, None, episode.began))
        elif episode.is_over:
            self.episode = None
            if episode.has_lasted:
                self._calm_from = step.number + DOUBTFUL_STEPS
            self._ordinary.extend(episode.heights)
            if len(self._ordinary) >= self._block:
                self._learn(check)

    def forget_episode(self) -> None:
        """What it did to the weights has been kept from them, or undone."""
        self.episode = None

    def _judge_harm(self, check: Check, height: Height, episode: Episode) -> Incident | None:
        """Reports it, unless a sample is known to have done it, or it may be no harm at all."""
        elsewhere = self._context.reports.claims.board.get("spike")
        if episode.is_explained or (elsewhere and int(elsewhere) >= episode.began - BLOCK) or not self._reference:
            return None
        leap = Leap("loss", height.loss, self._loss, self._loss.median)

        def loss_on(batch: Batch) -> float:
            with self._evidence.experiments(check, leap) as experiments:
                return experiments.height_on(batch).loss if experiments else math.nan

        finding = lasting_harm.explain(self._context, check, leap, episode, self._reference, loss_on)
        return self._evidence.report(finding, check, "state") if finding else None

    def _rate(self, check: Check) -> float | None:
        """Where optimizers take turns, the step's rate is another one's after its first update."""
        rate = None if check.step.updated and not self._context.readings.may_lag else check.step.learning_rate
        return rate.first if isinstance(rate, Reading) else rate
