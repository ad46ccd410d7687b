"""Where one step ends and the next begins, which batch it belongs to, and whether it trains or evaluates.

With a loader, a step is one batch, however many forward and backward passes it takes. With none, it is one backward.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from stepwatch.probe.capture.batches import Batch, Pass
from stepwatch.probe.capture.loaders import Loaders
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.schema.records import Phase

# More than a GAN's critic takes. Beyond it the script is fitting a single batch, and each update is a step.
MOST_UPDATES_PER_BATCH = 8


@dataclass(slots=True)
class Arrival:
    """A top-level call."""

    callee: int
    marked: list[Batch]
    """The batches that its inputs were made from."""
    continues_a_graph: bool


class Boundaries:
    def __init__(self, loaders: Loaders) -> None:
        self._loaders = loaders
        self.steps = 0
        self._epoch: int | None = None
        self._epoch_pass: Pass | None = None
        self.framework_epoch: int | None = None
        self.framework_phase: Phase | None = None

    @property
    def epoch(self) -> int | None:
        return self._epoch if self.framework_epoch is None else self.framework_epoch

    def ends_at_fetch(self, step: LiveStep) -> bool:
        """A step that waits for its backward pass goes on: a prefetcher or a second loader may be fetching."""
        return bool(step.backwards or (step.called and not step.built_graph))

    def ends_at(self, step: LiveStep, arrival: Arrival) -> bool:
        again = arrival.callee == step.first_called
        if not step.batches:
            evaluates_again = arrival.callee in step.called and not step.built_graph and not torch.is_grad_enabled()
            return bool(step.backwards) or evaluates_again
        if step.updated and again and step.batches[0].updates >= MOST_UPDATES_PER_BATCH:
            return True
        if arrival.continues_a_graph or any(batch in step.batches for batch in arrival.marked):
            return False
        if arrival.marked:
            if step.guessed and not step.fetched_since and not step.backwards:
                return False
            # It joins the step only as a second loader's batch for the same backward pass.
            feeds = [batch.source.feed for batch in step.batches if batch.source and batch.source.in_progress]
            is_second = bool(feeds) and all(new.source and new.source.feed not in feeds for new in arrival.marked)
            return not (is_second and (step.in_training_mode or not step.called)) or self.ends_at_fetch(step)
        if step.fetched_since:
            source = step.batches[0].source
            return not step.built_graph or source is None or not source.in_progress or self._loaders.is_fresh(source)
        finished = (step.backwards and not step.updated) or not step.built_graph
        return bool(again and finished and self._loaders.guess_unfetched())

    def bind(self, step: LiveStep, marked: list[Batch]) -> list[Batch]:
        """Give the step its batches. Returns those that are new to it."""
        if step.batches and not step.fetched_since and all(batch in step.batches for batch in marked):
            step.guessed &= not marked
            return []
        if len(marked) == 1 and not step.batches and self._loaders.is_sole_candidate(marked[0]):
            step.batches, step.guessed, step.fetched_since = marked, False, False
            self._loaders.consume(marked[0])
            return marked
        before = step.batches
        if step.guessed and marked:
            step.batches = [batch for batch in before if all(batch.source is not new.source for new in marked)]
        new = [batch for batch in marked if batch not in step.batches]
        known = [*step.batches, *new]
        guesses = self._loaders.guess(has_some=bool(known))
        guesses = [batch for batch in guesses if all(batch.source is not other.source for other in known)]
        if not known and not guesses:
            guesses = self._loaders.guess_unfetched()
        step.batches, step.guessed, step.fetched_since = (
            [*known, *guesses],
            not known or (step.guessed and not marked),
            False,
        )
        for batch in (*new, *guesses):
            self._loaders.consume(batch)
        return [*new, *guesses]

    def looks_like_training(self, step: LiveStep) -> bool:
        if step.phase or self.framework_phase:
            return (step.phase or self.framework_phase) == "train"
        source = step.batches[0].source if step.batches else None
        if source and source.feed.trains:
            return step.built_graph or (not step.called and torch.is_grad_enabled())
        if source and source.feed.evaluates:
            return False
        return step.in_training_mode or (not step.called and torch.is_grad_enabled())

    def settle(self, step: LiveStep, phase: Phase, *, counts: bool = True) -> None:
        if step.phase:
            return
        step.phase = phase
        source = step.batches[0].source if step.batches else None
        if phase == "train" and counts:
            self.steps, step.is_counted = self.steps + 1, True
            self._loaders.dataset_numbers.trained()
            if source and not source.counted:
                self._count_pass(source)
        elif source and step.called and not source.feed.trains:
            source.feed.evaluates = not step.in_training_mode or self.steps > 0
        step.number, step.epoch = self.steps, self.epoch

    def _count_pass(self, source: Pass) -> None:
        source.counted = True
        source.feed.training_passes += 1
        # Loaders that take turns, as in multi-task training, are in the same epoch.
        if not (self._epoch_pass and self._epoch_pass.in_progress and self._epoch_pass.feed is not source.feed):
            self._epoch, self._epoch_pass = (self._epoch or 0) + 1, source
