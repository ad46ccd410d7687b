"""Where one step ends and the next begins, which batch it belongs to, and whether it trains or evaluates.

With a loader, a step is one batch, however many forward and backward passes it takes. With none, it is one backward.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from msgspec import Struct

from stepwatch.probe.loop.batch_queue import BatchQueue
from stepwatch.probe.loop.passes import B, Pass
from stepwatch.schema.records import Phase

# More than a GAN's critic takes. Beyond it the script is fitting a single batch, and each update is a step.
MOST_UPDATES_PER_BATCH = 8
MOST_TRIED_BATCHES = 3


class Progress(Struct, Generic[B], eq=False, kw_only=True):
    """How far a step has come. Only the tracker writes these fields."""

    batches: Sequence[B] = ()
    number: int = 0
    update: int | None = None
    epoch: int | None = None
    epochs_from: int | None = None
    epochs_before: int = 0
    phase: Phase | None = None
    """Settled by the first backward pass, by a fault or by the step's end."""
    is_counted: bool = False
    guessed: bool = False
    """None of its batches was known by its mark."""
    touched: B | None = None
    """The batch that loose code used last, which is all there is to go by until a model is called."""
    fetched_since: bool = False
    is_an_aside: bool = False
    """It is an evaluation that runs while a training batch waits, whatever a framework has said."""
    has_begun_a_call: bool = False
    began_in_eval_mode: bool = False
    called: dict[int, None] = {}
    """The ids of its models, in order."""
    first_called: int | None = None
    called_before_a_graph: int = 0
    """How many of its models had returned before any built one, as a target network does."""
    built_graph: bool = False
    in_training_mode: bool = False
    backwards: int = 0
    updated: bool = False
    backwards_updated: int = 0
    """How many of its backward passes came before its latest update that was seen."""
    rounds: frozenset[int] = frozenset()
    """For each call of its first model after an update, how many of its backward passes had led to updates."""
    is_continued: bool = False
    """It has ended only because its batch has had many updates, and the script goes on with that batch."""
    failed: bool = False
    failed_without_gradients: bool = False
    """Its phase may be settled only after the error has left the script's `no_grad`."""


S = TypeVar("S", bound=Progress[Any])


class Listener(Protocol[S]):
    def new_step(self) -> S: ...
    def batches_joined(self, step: S, batches: Sequence[Any]) -> None: ...
    def step_ended(self, step: S) -> None: ...
    def may_have_to_skip(self) -> bool: ...


class Tracker(Generic[B, S]):
    """It follows one thread, and is told of each event of that thread's loop."""

    def __init__(
        self, listener: Listener[S], queue: BatchQueue[B], grad_enabled: Callable[[], bool], steps: int = 0
    ) -> None:
        self._listener, self._queue, self._grad_enabled = listener, queue, grad_enabled
        self.current: S | None = None
        self.trained_last: S | None = None
        self.steps = steps
        self.updates = steps
        """How many are done. Those of one step count as one."""
        self.sees_updates = True
        self.epoch: int | None = None
        self.fetches = self.clearings = 0
        """By these counts a check can tell whether the loop has gone on, or has cleared its gradients, since."""
        self.told_phase: Phase | None = None
        self.told_epoch: int | None = None
        self._own_epoch: int | None = None
        self._is_own_epoch = False
        self._epochs_before = 0
        self._epoch_pass: Pass[B] | None = None
        self._updated_batch: B | None = None
        self._updates = self._uncounted = 0
        self._opening: tuple[int, int] = (-1, 0)
        """The serial of a pass that has had no backward pass yet, and how many of its batches have built a graph."""
        self.backwards_before = 0
        """Of the latest training step that has ended."""

    def open(self) -> S:
        if (step := self.current) is None:
            step = self.current = self._listener.new_step()
        return step

    def close(self) -> None:
        step, self.current = self.current, None
        if step is None or not (step.called or step.backwards or step.built_graph):
            return
        if not step.backwards:
            # An evaluation, a batch that the script has skipped, or a dry run, which is not the training's first step.
            source = step.batches[0].source if step.batches else None
            counts = bool(source and source.feed.training_passes) or self.told_phase == "train"
            is_a_look = self._measures(step, source) if source else self._predicts(step)
            trains = self.looks_like_training(step) and not is_a_look
            self._settle(step, "train" if trains else "eval", counts)
        self.backwards_before = step.backwards or self.backwards_before
        self._listener.step_ended(step)

    def resume(self, steps: int, updates: int | None = None) -> None:
        self.steps, self.updates = steps, steps if updates is None else updates

    def model_is_fresh(self, step: S) -> None:
        """The next fold or trial begins with this step."""
        source = step.batches[0].source if step.batches else None
        self._epochs_before = max(0, (self._own_epoch or 0) - bool(source and source.is_counted))

    def told_updates(self, updates: int) -> None:
        self.updates, self.sees_updates = updates, True

    def update_may_pass_unseen(self) -> None:
        """Steps have no count of updates from now on, until one is seen."""
        self.sees_updates = False

    def update_is_due(self, step: S) -> None:
        """It counts even if a scaler leaves it out, as it does in the script's log."""
        self.updates = step.update = step.update or self.updates + 1
        step.backwards_updated, self.sees_updates = step.backwards, True

    def told(self, phase: Phase | None, epoch: int | None) -> None:
        """A framework says what comes next. The step in progress still belongs to what came before."""
        step = self.current
        # A batch that the script passed over would otherwise wait for its backward pass into the next epoch.
        may_go_on = step and step.built_graph and epoch == self.told_epoch and self.told_phase != "eval"
        if step and step.failed:
            self.cut_short(step)
        elif step and (step.backwards or (step.called and not may_go_on)):
            self.close()
        self.told_phase, self.told_epoch = phase, epoch
        # When a trainer has ended, its count stays until the script's own loop begins an epoch.
        if epoch is not None:
            self.epoch, self._is_own_epoch = epoch, False

    def fetch_begins(self) -> None:
        """A step that waits for its backward pass goes on: a prefetcher or a second loader may be fetching."""
        step = self.current
        if step and (step.backwards or (step.called and not step.built_graph)):
            self.close()
        elif step and not step.batches:
            step.touched = None
        self.fetches += 1

    def fetched(self, source: Pass[B], new: S | None = None) -> None:
        """If no step is under way, `new` begins."""
        self._queue.note_fetch(source)
        if (step := self.current) is None:
            self.current = new or self._listener.new_step()
        elif step.batches:
            step.fetched_since = True

    def fetched_elsewhere(self, source: Pass[B]) -> None:
        """By another thread, or inside a call. It neither ends a step nor begins one."""
        self._queue.note_fetch(source)
        if step := self.current:
            step.fetched_since = True

    def touched(self, batch: B) -> None:
        if step := self.current:
            step.touched = batch

    def call_begins(
        self, callee: int, marked: list[B], continues_a_graph: bool = False, in_eval_mode: bool = False
    ) -> S:
        """A top-level call. `marked` are the batches that its inputs were made from."""
        step = self.current
        if marked and step and step.built_graph and step.batches and not (step.backwards or step.guessed):
            # A model's memory may hold tensors of the batches before this one.
            own = step.batches[0]
            marked = [batch for batch in marked if batch.source is not own.source or batch.serial >= own.serial]
        has_begun = step and (step.batches or step.called or step.backwards)
        trains_again = step and step.is_an_aside and not in_eval_mode and self._grad_enabled()
        if step and step.updated and callee == step.first_called and step.batches:
            self._begin_round(step, marked)
            step = self.current
        if step is None or trains_again or (has_begun and self._ends_at_call(step, callee, marked, continues_a_graph)):
            self.close()
            step = self.open()
        if not step.has_begun_a_call:
            step.has_begun_a_call, step.began_in_eval_mode = True, in_eval_mode
        self._bind(step, marked, in_eval_mode)
        return step

    def call_returned(self, step: S, model: int | None, has_graph: bool, training: bool) -> None:
        if model is not None:
            step.first_called = step.first_called if step.called else model
            step.called[model] = None
        if not (has_graph or step.built_graph):
            step.called_before_a_graph = len(step.called)
        if has_graph:
            step.built_graph = True
            step.in_training_mode |= training

    def backward_begins(self) -> S:
        step = self.current
        if step is None or not step.batches:
            if step and step.backwards:
                self.close()
            step = self.open()
            self._bind(step, [step.touched] if step.touched else [])
        self._settle(step, "train", True)
        return step

    def backward_ended(self, step: S) -> None:
        step.backwards += 1
        step.built_graph, self.trained_last = True, step

    def gradients_cleared(self) -> None:
        self.clearings += 1

    def updated(self, step: S, is_seen: bool = True) -> None:
        step.updated, batch = True, step.batches[0] if step.batches else None
        self._updates = self._updates + 1 if batch is self._updated_batch else 1
        self._updated_batch, self.sees_updates = batch, is_seen
        if is_seen:
            self.updates = step.update = step.update or self.updates + 1
            step.backwards_updated = step.backwards

    def failed(self, step: S) -> None:
        step.failed, step.failed_without_gradients = True, not self._grad_enabled()

    def cut_short(self, step: S) -> None:
        """Settle the phase and the number of a step that a fault has met."""
        if step is self.current and not step.batches and not step.backwards:
            self._bind(step, [step.touched] if step.touched else [])
        began = bool(step.batches or step.has_begun_a_call or step.called or step.built_graph)
        self._settle(step, "train" if self.looks_like_training(step) else "eval", began)

    def place(self, record: S) -> None:
        """For one that is no step of its own, such as an alert's."""
        record.number, record.epoch = self.steps, self.epoch
        record.update = self.updates if self.sees_updates else None

    def place_after_training(self, record: S) -> None:
        """A trainer may have told of its next epoch already."""
        self.place(record)
        record.epoch = self.trained_last.epoch if self.trained_last else record.epoch

    def place_next(self, record: S, phase: Phase, batch: B | None = None) -> None:
        """For one that stands for the step that is about to begin."""
        self.place(record)
        record.phase, record.number = phase, self.steps + (phase == "train")
        record.update = self.updates + (phase == "train") if self.sees_updates else None
        if phase == "train" and batch and batch.source and not batch.source.is_counted and self.told_epoch is None:
            record.epoch = (self._own_epoch or 0) + 1

    def looks_like_training(self, step: S, is_learning: bool = False) -> bool:
        """With `is_learning`, a module is being called in training mode and with gradients."""
        if step.is_an_aside and not step.phase:
            return False
        if step.phase or self.told_phase:
            return (step.phase or self.told_phase) == "train"
        source = step.batches[0].source if step.batches else None
        if source and source.feed.training_passes:
            # A teacher's or a reference model's call may fail before the step has built a graph.
            is_cut_short = step.failed and source.is_counted
            return step.built_graph or is_learning or is_cut_short or (not step.called and self._grad_enabled())
        if source and source.feed.evaluates:
            return False
        if step.failed and not source and self._began_like_the_last(step):
            return True
        has_switched = source and step.began_in_eval_mode and not (self.trained_last or step).began_in_eval_mode
        is_evaluation = (step.failed_without_gradients and self.steps) or has_switched
        return step.in_training_mode or is_learning or (not (step.called or is_evaluation) and self._grad_enabled())

    def _measures(self, step: S, source: Pass[B]) -> bool:
        """Of a step with no backward pass. A script may take its accuracy on the training data without `no_grad`."""
        has_switched = step.began_in_eval_mode and self.trained_last and self.trained_last.in_training_mode
        if not has_switched or step.in_training_mode or step.failed or source.is_counted or self.told_phase:
            return False
        # It may yet turn out to be one of several whose losses are summed, and only a training step can be skipped.
        return not self._listener.may_have_to_skip()

    def _predicts(self, step: S) -> bool:
        """Of a step with no loader and no backward pass, where the training has had a loader."""
        return bool(self.trained_last and self.trained_last.batches) and not (step.failed or self.told_phase)

    def _began_like_the_last(self, step: S) -> bool:
        """It has called the first of the last training step's models, such as a target network, but not yet all."""
        if (trained := self.trained_last) is None:
            return False
        own, last = [*step.called], [*trained.called]
        if step.failed_without_gradients and len(own) > trained.called_before_a_graph:
            return False
        return 0 < len(own) < len(last) and own == last[: len(own)]

    def _begin_round(self, step: S, marked: list[B]) -> None:
        """A script that fits a single batch counts each round, also those that were taken for parts of one step."""
        step.rounds |= {step.backwards_updated if self.sees_updates else step.backwards}
        if self._updates >= MOST_UPDATES_PER_BATCH:
            step.is_continued = all(batch in step.batches for batch in marked)
            self.close()
            self._uncounted += len(step.rounds) - 1 if step.is_continued and not self.told_phase else 0

    def _ends_at_call(self, step: S, callee: int, marked: list[B], continues_a_graph: bool) -> bool:
        again = callee == step.first_called
        if not step.batches:
            evaluates_again = callee in step.called and not step.built_graph and not self._grad_enabled()
            return bool(step.backwards) or evaluates_again
        if step.is_an_aside and (source := step.batches[0].source) and not source.in_progress:
            return True
        if continues_a_graph or any(batch in step.batches for batch in marked):
            return False
        if marked:
            if step.guessed and not step.fetched_since and not step.backwards:
                return False
            # It joins the step only as a second loader's batch for the same backward pass.
            feeds = [batch.source.feed for batch in step.batches if batch.source and batch.source.in_progress]
            is_second = bool(feeds) and all(new.source and new.source.feed not in feeds for new in marked)
            is_over = bool(step.backwards or (step.called and not step.built_graph))
            return is_over or not (is_second and (step.in_training_mode or not step.called))
        if step.fetched_since:
            source = step.batches[0].source
            return not step.built_graph or source is None or not source.in_progress or source in self._queue.fresh
        # The script has kept the loader's batches, as `list` and `cycle` do, and none of them is fetched again.
        is_kept = (source := step.batches[0].source) and source.is_exhausted and self.backwards_before <= 1
        if is_kept and again and step.backwards and self._grad_enabled():
            return True
        finished = (step.backwards and not step.updated) or not step.built_graph
        return bool(again and finished and self._queue.guess_unfetched())

    def _bind(self, step: S, marked: list[B], in_eval_mode: bool = False) -> None:
        queue, batches = self._queue, step.batches
        if batches and not step.fetched_since and all(map(batches.__contains__, marked)):
            step.guessed &= not marked
            return
        if step.guessed and marked:
            batches = [batch for batch in batches if all(batch.source is not other.source for other in marked)]
        new = [batch for batch in marked if batch not in batches] if batches else marked
        for batch in new:
            queue.consume(batch)
        known = [*batches, *new]
        guesses = []
        if queue.fresh:
            later = self._fetched_for_later(known) if in_eval_mode or not self._grad_enabled() else []
            guesses, step.is_an_aside = queue.guess(has_some=bool(known), waiting=later), bool(later)
        if guesses and known:
            guesses = [batch for batch in guesses if all(batch.source is not other.source for other in known)]
        elif not guesses and not known:
            guesses = queue.guess_unfetched()
        for batch in guesses:
            queue.consume(batch)
        step.batches, step.fetched_since = known + guesses, False
        step.guessed = not known or (step.guessed and not marked)
        if new or guesses:
            self._listener.batches_joined(step, new + guesses)

    def _fetched_for_later(self, known: Sequence[B]) -> list[Pass[B]]:
        """A loop may fetch a training batch, and then begin a pass of validation before it trains on that batch."""
        fresh = self._queue.fresh
        latest = known[-1].source if known else fresh[-1]
        if latest is None or latest.feed.training_passes or latest.feed.accompanies_training:
            return []
        earlier = (s for s in fresh if s.in_progress and s.waiting and s.waiting[-1].serial < latest.serial)
        return [source for source in earlier if source.feed.training_passes or not self.steps]

    def _settle(self, step: S, phase: Phase, counts: bool) -> None:
        if step.phase:
            return
        step.phase = phase
        source = step.batches[0].source if step.batches else None
        if phase == "train" and counts:
            if self._uncounted and step is self.current:
                rounds = self._uncounted if all(batch is self._updated_batch for batch in step.batches) else 0
                self.steps, self.updates, self._uncounted = self.steps + rounds, self.updates + rounds, 0
            if source and source.serial == self._opening[0]:
                self.steps, self._opening = self.steps + self._summed_steps(), (-1, 0)
            self.steps, step.is_counted = self.steps + 1, True
            outer = source
            for other in step.batches[1:]:
                if other.source:
                    other.source.feed.note_company()
                    # Epochs are those of the script's `for` loop, within which it may cycle another loader by hand.
                    # An error frees that loop's iterator on its way out.
                    is_the_loops = (other.source.in_progress or step.failed) and other.serial < step.batches[0].serial
                    if is_the_loops and step.batches[0].is_from_next and not other.is_from_next:
                        outer = other.source
            if source and (not source.is_counted or (source.restarts and source.restarts[0] <= step.batches[0].serial)):
                source.count(step.batches[0])
                # The iterator of `next(iter(loader))` has gone at once.
                is_a_peek = step.batches[0].is_from_next and not (source.in_progress or source.is_exhausted)
                if outer and outer is source and not is_a_peek:
                    self._begin_epoch(outer)
            if outer and outer is not source and outer is not self._epoch_pass:
                self._begin_epoch(outer)
        elif source and step.called and not source.feed.training_passes:
            source.feed.note_evaluation(not step.in_training_mode or self.steps > 0)
        step.number, step.epoch = self.steps, self.epoch
        if source and phase == "train" and not counts:
            self._opening = source.serial, self._opening[1] + 1 if source.serial == self._opening[0] else 1
            step.number += self._summed_steps()
        if self._is_own_epoch:
            step.epochs_from, step.epochs_before = 1, self._epochs_before
        step.update = self.updates + step.is_counted if self.sees_updates else None

    def _summed_steps(self) -> int:
        """One batch before the first backward pass is a dry run. Several are those of a loss that is added up."""
        return self._opening[1] if self._opening[1] > 1 else 0

    def _begin_epoch(self, source: Pass[B]) -> None:
        last = self._epoch_pass
        # Loaders that take turns, as in multi-task training, are in the same epoch.
        if last and last.in_progress and last.feed is not source.feed:
            return
        # A script may try a batch or two from a loader of their own, as to see whether they fit into memory.
        was_left = last and last.feed is not source.feed and not last.is_exhausted
        was_a_trial = was_left and not self.updates and self.steps <= MOST_TRIED_BATCHES + 1
        self._own_epoch, self._epoch_pass = (self._own_epoch or 0) + (not was_a_trial), source
        if self.told_epoch is None:
            self.epoch, self._is_own_epoch = self._own_epoch, True
