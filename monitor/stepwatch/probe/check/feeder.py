"""Stands between the script and its loaders: it chooses the samples, and keeps back those that would raise."""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from stepwatch.probe.capture import datasets
from stepwatch.probe.capture.batches import Batch, Origin
from stepwatch.probe.capture.loaders import Iteration, Loaders
from stepwatch.probe.check.findings import Wording
from stepwatch.probe.check.identities import MOST_ALIKE, Identities
from stepwatch.probe.check.inspection import Inspection, as_batch
from stepwatch.probe.check.ledger import EVALUATED, LOADED, TRAINED, UNRESOLVED, Coverage, Ledger
from stepwatch.probe.check.plans import Plan, draw_all
from stepwatch.probe.diagnosis.explain.unloadable import load_despite_chance, unloadable
from stepwatch.probe.loop.passes import Pass
from stepwatch.probe.runtime import sites, torch_compat
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.runtime.patches import Function
from stepwatch.schema.records import Phase

_PASSES_KEPT = 4
"""After their end, since a script that fetches ahead has yet to train on their last batches."""
_MOST_ERRORS_IN_A_ROW = 20


@dataclass(eq=False)
class Feeding:
    """One pass over a loader."""

    coverage: Coverage
    loader: Any
    plan: Plan | None = None
    """None for a stream, and for a sampler whose keys are not indices."""
    has_drawn: bool = False
    is_idle: bool = False
    given: int = 0
    to_skip: int = 0

    @property
    def is_short(self) -> bool:
        """It has given fewer batches than the loader's length, by which the script may count."""
        return self.given < (datasets.length(self.loader) or 0)


class Feeder:
    def __init__(
        self, ledger: Ledger, wording: Wording, inspection: Inspection, loaders: Loaders, most_batches: int | None
    ) -> None:
        self._ledger, self._wording, self._inspection, self._loaders = ledger, wording, inspection, loaders
        self._most_batches = most_batches or float("inf")
        self._feedings: dict[Pass[Batch], Feeding] = {}
        """By the probe's own record of the pass."""
        self._identities = Identities()
        self._streamed_before = [coverage.batches for coverage in ledger.datasets]
        self._latest: dict[tuple[int, int, int], Feeding] = {}
        """The latest for each part of each dataset."""
        self._given_again: set[Coverage] = set()
        self._unopened: weakref.WeakSet[Any] = weakref.WeakSet()
        self._loader_of: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.served_keys: object = None
        self.has_repeated = False
        self._asked_last: Pass[Batch] | None = None
        self._only_loads = False

    def loader_built(self, _: object, loader: Any, /, *args: object, **kwargs: object) -> None:
        self._unopened.add(loader)

    def pass_begins(self, iterator: Any, loader: Any) -> None:
        """The script may let go of the loader at once, and it is needed for the samples that are left in the end."""
        self._loader_of[iterator] = loader

    def feeding_of(self, batch: Batch | None) -> Feeding | None:
        return self._feedings.get(batch.source) if batch and batch.source else None

    def in_hand(self) -> list[Batch]:
        """The batch that the script has taken last, if it has not reached a model."""
        return self._asked_last.waiting[-1:] if self._asked_last and not self._asked_last.is_exhausted else []

    def keep_going_next_time(self) -> bool:
        """The script has died of StopIteration. Returns whether a sampler that we have ended can explain that."""
        feeding = self._feedings.get(self._asked_last) if self._asked_last else None
        if not (feeding and feeding.plan) or feeding.coverage.must_not_end:
            return False
        if not (feeding.plan.may_be_endless or (feeding.is_short and (self.missing() or self.unopened()))):
            return False
        feeding.coverage.note_must_not_end()
        return True

    def lengthen_epochs_next_time(self) -> bool:
        """A trainer may validate only after an epoch's last batch. Returns whether there are short ones left."""
        ended = (each for source, each in self._feedings.items() if source.is_exhausted and each.plan and each.is_short)
        short = {
            each.coverage for each in ended if not (each.coverage.must_not_end or self.is_at_its_limit(each.coverage))
        }
        for coverage in short:
            coverage.note_must_not_end()
        return bool(short)

    def is_at_its_limit(self, coverage: Coverage) -> bool:
        return coverage.batches >= self._most_batches

    def unopened(self) -> list[Any]:
        """The loaders whose data the script has not asked for."""
        return [*self._unopened]

    def missing(self) -> int:
        """How many samples the loaders that feed a model have yet to give it."""
        plans = [feeding.plan for feeding in self._latest.values() if not self.is_at_its_limit(feeding.coverage)]
        return sum(plan.missing() for plan in plans if plan and plan.has_steps)

    def has_seen_all(self) -> bool:
        streams = (each.is_exhausted for each in self._ledger.datasets if each.streamed)
        plans = (not feeding.plan.missing(EVALUATED) for feeding in self._latest.values() if feeding.plan)
        has_met_data = self._ledger.has_passed and bool(self._ledger.datasets)
        return has_met_data and all([*streams, *plans]) and not self._ledger.has_only_loaded_some()

    def next_keys(self, next_index: Function, iterator: Any, /) -> object:
        """In the place of the iterator's own method."""
        feeding, draw = self._feeding(iterator), functools.partial(next_index, iterator)
        if not feeding.has_drawn:
            feeding.has_drawn, iteration = True, self._loaders.follow(iterator)
            if not feeding.coverage.length:
                return draw()
            first = draw()
            drawn, met = draw_all(iterator, first, draw), self._latest if self._ledger.starts == 1 else None
            with contained("planning a pass"):
                if drawn:
                    coverage, goal = feeding.coverage, self._goal(iteration)
                    feeding.plan = Plan(iterator, first, drawn, coverage, goal, met, coverage not in self._given_again)
                    self._given_again |= {coverage} if feeding.plan.is_given_again else set()
            torch_compat.keep_in_order(iterator) if feeding.plan else torch_compat.restart_sampler(iterator)
        return feeding.plan.ask() if feeding.plan else draw()

    def take(self, next_batch: Function, iterator: Any) -> Any:
        """The next batch for the script."""
        feeding, self.served_keys = self._feeding(iterator), None
        self._asked_last = self._loaders.follow(iterator).source
        if feeding.given and self.is_at_its_limit(feeding.coverage):
            raise StopIteration
        errors = 0
        while errors < _MOST_ERRORS_IN_A_ROW:
            made, failure = None, None
            try:
                made = (next_batch(iterator),)
            except StopIteration:
                pass
            except Exception as error:
                if sites.is_of_the_workers(error, torch_compat.Loading.of(iterator).workers):
                    raise
                failure = error
            if plan := feeding.plan:
                served = self._of_plan(plan, made, failure, feeding.is_short)
                known = self._latest.get(plan.identity)
                if plan.has_steps or not (known and known.plan and known.plan.has_steps):
                    self._latest[plan.identity] = feeding
            else:
                served = self._of_stream(feeding, iterator, made, failure, next_batch)
                errors += bool(failure)
            if served:
                feeding.given += 1
                return served[0]
        raise StopIteration

    def load_the_rest(self) -> None:
        """For the samples that the script has not come to. No model sees them."""
        self._only_loads = True
        begun = [f for f in self._latest.values() if not self.is_at_its_limit(f.coverage) and f.loader is not None]
        loaders = [feeding.loader for feeding in begun if feeding.plan and feeding.plan.missing(LOADED)]
        for loader in loaders + [each for each in self.unopened() if datasets.Reference(each.dataset).length]:
            try:
                for count, _ in enumerate(loader, 1):
                    if count >= self._most_batches:
                        break
            except Exception as error:
                self._ledger.add_fault(self._wording.of_a_failed_load(error))

    def _of_plan(
        self, plan: Plan, made: tuple[Any] | None, failure: Exception | None, is_short: bool
    ) -> tuple[Any] | None:
        samples = plan.answered() if made or failure else plan.extra(is_short=is_short)
        if not samples:
            raise failure or StopIteration
        size, coverage = len(samples), plan.coverage
        while samples:
            if made is None and failure is None:
                try:
                    made = (plan.load(samples),)
                except Exception as error:
                    failure = error
            if failure:
                made, failure = self._blame_loading(plan, samples, failure), None
            if made and self._passes_inspection(as_batch(made[0], plan, samples), coverage, plan.phase, plan):
                coverage.raise_to(LOADED, samples)
                self.served_keys, self.has_repeated = plan.keys_of(samples), self.has_repeated or plan.repeats
                return made
            if all(coverage.states[sample] >= UNRESOLVED for sample in samples):
                break
            made, samples = None, plan.without_bad(samples, size)
        # Every sample was bad, but the next batch may be fine.
        return None

    def _blame_loading(self, plan: Plan, samples: list[int], error: Exception) -> tuple[Any] | None:
        """Gives the batch after all, if the error has gone."""
        keys, coverage = plan.keys_of(samples), plan.coverage
        guilty = unloadable(plan.loading, keys, datasets.whole_numbers(keys) or [], plan.spare_keys())
        for key, finding in guilty.items():
            why, sample = self._wording.remark(finding, is_an_error=True), plan.reference.index_of(key)
            self._ledger.add_defect(self._wording.of_sample(why, coverage, plan.loading.dataset, sample, plan.phase))
        if guilty:
            return None
        self._ledger.add_fault(self._wording.of_a_failed_load(error))
        if (made := load_despite_chance(plan.load, samples)) is None:
            coverage.raise_to(UNRESOLVED, [s for s in samples if not plan.has_passed(s)] or samples)
        return made

    def _of_stream(
        self, feeding: Feeding, iterator: Any, made: tuple[Any] | None, failure: Exception | None, next_batch: Function
    ) -> tuple[Any] | None:
        coverage = feeding.coverage
        if failure:
            self._ledger.add_fault(self._wording.of_a_failed_load(failure))
            self._ledger.note(f"{coverage.kind} raised an error, and a stream may have lost what comes after one")
            return None
        if made is None or (feeding.is_idle and feeding.given):
            coverage.note_end_of_stream()
            raise StopIteration
        while feeding.to_skip:
            # An earlier start of the script has had them.
            feeding.to_skip -= 1
            try:
                made = (next_batch(iterator),)
            except StopIteration:
                coverage.note_end_of_stream()
                return made
            except Exception:
                continue
        self.has_repeated |= feeding.is_idle
        loading = torch_compat.Loading.of(iterator)
        batch = Batch(made[0], Origin(datasets.Reference(loading.dataset), loading))
        phase: Phase = "train" if self._goal(self._loaders.follow(iterator)) == TRAINED else "eval"
        return made if self._passes_inspection(batch, coverage, phase, None) else None

    def _passes_inspection(self, batch: Batch, coverage: Coverage, phase: Phase, plan: Plan | None) -> bool:
        with contained("looking at a batch"):
            if self._inspection.screen(batch, coverage, phase):
                return False
            if not plan or any(coverage.states[sample] < LOADED for sample in batch.indices() or ()):
                self._inspection.measure(batch, coverage, phase, plan)
                if self._only_loads:
                    self._inspection.look_at_labels(batch, coverage, phase, None, plan)
        return True

    def _goal(self, iteration: Iteration) -> int:
        if self._only_loads:
            return LOADED
        feed = iteration.source.feed
        return TRAINED if feed.training_passes or (torch.is_grad_enabled() and not feed.evaluates) else EVALUATED

    def _feeding(self, iterator: Any) -> Feeding:
        iteration = self._loaders.follow(iterator)
        if (feeding := self._feedings.get(iteration.source)) is None:
            loader = self._loader_of.pop(iterator, iteration.loader() if iteration.loader else None)
            coverage = self._coverage(iteration)
            feeding = Feeding(coverage, loader, is_idle=coverage.is_exhausted)
            if coverage.number < len(self._streamed_before) and not coverage.is_exhausted:
                feeding.to_skip = self._streamed_before[coverage.number]
            for over in [source for source in self._feedings if not source.in_progress][:-_PASSES_KEPT]:
                del self._feedings[over]
            self._feedings[iteration.source] = feeding
            assert iteration.loading
            self._unopened -= {each for each in self._unopened if each.dataset is iteration.loading.dataset}
        return feeding

    def _coverage(self, iteration: Iteration) -> Coverage:
        assert iteration.loading and iteration.dataset and iteration.dataset.label
        label = iteration.dataset.label
        trained_at = sites.here() if self._goal(iteration) == TRAINED else None
        ordinal = self._identities.ordinal(datasets.beneath(iteration.loading.dataset), label, trained_at)
        if ordinal is None:
            self._ledger.note(f"the script has many datasets like {label}, and only {MOST_ALIKE} were checked")
        return self._ledger.coverage(label.kind, label.length, MOST_ALIKE - 1 if ordinal is None else ordinal)
