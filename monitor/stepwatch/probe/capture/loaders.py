"""Follows each DataLoader's iterators: which indices were asked for, and which batch answered them."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import distributed
from torch.utils.data import IterableDataset

from stepwatch.probe.capture import datasets
from stepwatch.probe.capture.batches import ALWAYS_COPIED_BYTES, Batch, Edits, FetchPlace, Marks, Origin, next_serial
from stepwatch.probe.capture.budget import Budget
from stepwatch.probe.capture.feed_names import FeedNames
from stepwatch.probe.capture.field_names import Naming
from stepwatch.probe.capture.weight_loads import WeightLoads
from stepwatch.probe.loop.batch_queue import DEEPEST_PREFETCH
from stepwatch.probe.loop.passes import Feed, Fetcher, Pass
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.runtime.torch_compat import Loading, batches_given

MOST_WAITING = 64
_CHANGEABLE = (list, np.ndarray)


@dataclass(slots=True)
class Iteration:
    """One iterator, until it is reset or freed."""

    source: Pass[Batch]
    edits: Edits
    loader: Callable[[], object] | None = None
    length: int | None = None
    dataset: datasets.Reference | None = None
    loading: Loading | None = None
    """Asked late, because an iterator that is being built has not set it yet."""
    requests: dict[int, object] = field(default_factory=dict)
    """The sampler's keys, by the number of the task that will answer them."""
    origin: Origin | None = None
    samples: float = math.inf
    """How many make an epoch."""
    served: int = 0
    """How many it has given in this one."""


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.fetcher = Fetcher()


class Loaders:
    """All threads share it, since one may fetch for another."""

    def __init__(self, budget: Budget, weight_loads: WeightLoads) -> None:
        self.marks, self.this_thread = Marks(), _ThisThread()
        self.iterations: dict[int, Iteration] = {}
        self.in_shared_memory: list[weakref.ref[Batch]] = []
        self._budget, self._names = budget, FeedNames(weight_loads)
        self._naming: Naming | None = None
        self._feeds: weakref.WeakKeyDictionary[Any, tuple[Feed, Edits]] = weakref.WeakKeyDictionary()

    def name_fields(self, naming: Naming | None) -> None:
        self._naming = naming

    def inputs_as_batch(self, value: object) -> Batch:
        return Batch(value, budget=self._budget, naming=self._naming)

    def began(self, loader: Any, iterator: Any) -> Pass[Batch]:
        if previous := self.iterations.get(id(iterator)):
            previous.source.end()
        iteration = self._begin(iterator, *self._feeds.setdefault(loader, (Feed(), Edits())))
        iteration.loader = weakref.ref(loader)
        # Workers that last keep the dataset as it was when they began.
        iteration.dataset = previous.dataset if previous else None
        iteration.length = None if isinstance(loader.dataset, IterableDataset) else datasets.length(loader)
        return iteration.source

    def follow(self, iterator: Any) -> Iteration:
        iteration = self.iterations.get(id(iterator)) or self._begin(iterator, Feed(), Edits())
        if iteration.loading is None:
            iteration.loading = Loading.of(iterator)
            iteration.dataset = iteration.dataset or datasets.Reference(iteration.loading.dataset)
            iteration.samples = _samples_for_this_rank(iteration.dataset)
        return iteration

    def parts_of(self, source: Pass[Batch]) -> torch_compat.LoaderParts | None:
        """None once the script has let go of both the loader and the iterator."""
        loaders = (loader for loader, (feed, _) in [*self._feeds.items()] if feed is source.feed)
        owner = next(loaders, None) if (iterator := source.iterator()) is None else iterator
        return None if owner is None else torch_compat.LoaderParts.of(owner)

    def passes_of(self, fetcher: Fetcher) -> list[Pass[Batch]]:
        return [each.source for each in [*self.iterations.values()] if each.source.fetcher is fetcher]

    def requested(self, iterator: Any, keys: object) -> Iteration:
        """The sampler gave `keys`. Workers answer later and perhaps out of order, under the task's number."""
        iteration = self.iterations.get(id(iterator))
        if iteration is None or (loading := iteration.loading) is None:
            loading = (iteration := self.follow(iterator)).loading
            assert loading
        if loading.has_indices:
            task = torch_compat.next_task(iterator) if loading.workers else 0
            iteration.requests[task] = keys.copy() if isinstance(keys, _CHANGEABLE) else keys
        return iteration

    def delivered(
        self, iterator: Any, value: object, site: Site | None, grad_enabled: bool, steps: int, keys: object = None
    ) -> Batch:
        """`steps` have been trained so far. `keys` take the place of the sampler's."""
        iteration = self.iterations.get(id(iterator)) or self.follow(iterator)
        origin, loading, source = iteration.origin, iteration.loading, iteration.source
        if origin is None or loading is None or origin.place != (site, grad_enabled):
            origin = self._origin(iteration := self.follow(iterator), FetchPlace(site, grad_enabled), steps)
            loading = iteration.loading
            assert loading
        answered = self._answered(iterator, iteration) if loading.workers else iteration.requests.pop(0, None)
        batch = Batch(
            value,
            origin,
            answered if keys is None else keys,
            self._budget,
            self._naming,
            None if origin.dataset.is_weak else loading.dataset,
            None if iteration.length is None else max(0, iteration.length - batches_given(iterator)),
        )
        self.marks.mark_fields(batch)
        amount = len(answered) if type(answered) is list else answered is not None
        iteration.served += amount
        # An iterator that goes on past its loader's length begins an epoch with the batch that does not fit the last.
        if iteration.served > iteration.samples and batches_given(iterator) > (iteration.length or 1):
            iteration.served = amount
            source.note_restart(batch)
        if source.fetcher is not self.this_thread.fetcher:
            source.note_fetcher(self.this_thread.fetcher)
        source.waiting.append(batch)
        if batch.copied_bytes < batch.nbytes and batch.is_in_shared_memory:
            self.in_shared_memory.append(weakref.ref(batch))
        if len(source.waiting) > 2:
            self._drop_unwanted(source)
        return batch

    def undelivered(self, iterator: Any, place: FetchPlace, steps: int) -> Batch:
        """The batch that the loader failed to make: indices, and no content."""
        iteration = self.follow(iterator)
        assert iteration.loading
        keys = self._answered(iterator, iteration) if iteration.loading.workers else iteration.requests.pop(0, None)
        return Batch(None, self._origin(iteration, place, steps), keys, dataset=iteration.loading.dataset)

    def failed_keys(self, iterator: Any) -> object:
        """Those of the batch that the loader has just failed to make."""
        return self.follow(iterator).requests.get(self._failed_task(iterator))

    def answer_instead(self, iterator: Any, keys: object) -> None:
        """That batch has been made after all, from these keys."""
        self.follow(iterator).requests[self._failed_task(iterator)] = keys

    def _failed_task(self, iterator: Any) -> int:
        iteration = self.follow(iterator)
        return max(_finished(iterator, iteration), default=-1) if iteration.loading and iteration.loading.workers else 0

    def free_shared_memory(self) -> None:
        """Before a fetch. A batch that still waits for its step is moved out of it once the script has let go."""
        references, self.in_shared_memory = self.in_shared_memory, []
        for reference in references:
            if not ((batch := reference()) and batch.is_in_shared_memory and (source := batch.source)):
                continue
            if batch.is_in_use or batch not in source.waiting:
                self.in_shared_memory.append(reference)
            elif source.iterator() is None or (source.lookahead is None and len(source.waiting) > DEEPEST_PREFETCH):
                batch.retire()
            else:
                batch.leave_shared_memory()

    def _begin(self, iterator: Any, feed: Feed, edits: Edits) -> Iteration:
        key, iterations = id(iterator), self.iterations
        reference = weakref.ref(iterator, lambda _: iterations.pop(key, None))
        iterations[key] = Iteration(Pass(feed, reference, serial=next_serial()), edits)
        return iterations[key]

    def _origin(self, iteration: Iteration, place: FetchPlace, steps: int) -> Origin:
        loading, source = iteration.loading, iteration.source
        assert loading and iteration.dataset
        names = self._names.of(source.feed, loading.dataset, place, iteration.loader, steps)
        iteration.origin = Origin(
            iteration.dataset, loading._replace(dataset=None), source, place, iteration.edits, *names
        )
        return iteration.origin

    @staticmethod
    def _answered(iterator: Any, iteration: Iteration) -> object:
        answered = [*map(iteration.requests.pop, _finished(iterator, iteration))]
        return answered[-1] if answered else None

    def _drop_unwanted(self, source: Pass[Batch]) -> None:
        """Batches that no model takes must not pile up."""
        source.keep_latest(MOST_WAITING)
        held = 0
        for batch in reversed(source.waiting[:-2]):
            held += batch.nbytes
            if held > self._budget.most_bytes or not (batch.nbytes <= ALWAYS_COPIED_BYTES or batch.is_in_use):
                batch.release()


def _samples_for_this_rank(dataset: datasets.Reference) -> float:
    ranks = distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1
    return math.ceil(dataset.length / ranks) if dataset.length else math.inf


def _finished(iterator: Any, iteration: Iteration) -> list[int]:
    outstanding, unsent = torch_compat.outstanding_tasks(iterator), torch_compat.next_task(iterator)
    return [task for task in [*iteration.requests] if task not in outstanding and task < unsent]
