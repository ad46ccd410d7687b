"""Follows batches from their DataLoader to the model: their dataset indices, and which one a step consumed."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset

from stepwatch.probe.capture import datasets
from stepwatch.probe.capture.batches import Batch, Feed, Fetcher, FetchPlace, Pass
from stepwatch.probe.capture.budget import Budget
from stepwatch.probe.capture.dataset_numbers import DatasetNumbers
from stepwatch.probe.capture.field_names import Naming
from stepwatch.probe.heartbeat.progress import Whereabouts
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.torch_compat import is_cpu
from stepwatch.probe.stats.transfers import same_values

MOST_WAITING = 64
_DEEPEST_PREFETCH = 8
_MOST_TURNS_REUSED = 64


class Origins:
    """Which batch a tensor was made from, while the tensor lives. It survives `.to(device)` in a prefetcher."""

    def __init__(self) -> None:
        self.marks: dict[int, tuple[weakref.ref[Tensor], weakref.ref[Batch]]] = {}

    def mark(self, tensor: Tensor, batch: Batch) -> None:
        key, marks = id(tensor), self.marks
        marks[key] = (weakref.ref(tensor, lambda _: marks.pop(key, None)), weakref.ref(batch))

    def of(self, tensors: Iterable[Tensor]) -> list[Batch]:
        found: list[Batch] = []
        for tensor in tensors:
            if (mark := self.marks.get(id(tensor))) and (batch := mark[1]()) and batch not in found:
                found.append(batch)
        return found


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.fetcher = Fetcher()


class Loaders:
    def __init__(self, budget: Budget) -> None:
        self.origins = Origins()
        self.whereabouts = Whereabouts()
        self.dataset_numbers = DatasetNumbers()
        self._budget, self._this_thread = budget, _ThisThread()
        self._naming: Naming | None = None
        self._in_shared_memory: list[weakref.ref[Batch]] = []
        self._highest_turns: dict[FetchPlace, int] = {}
        self._feeds: weakref.WeakKeyDictionary[Any, Feed] = weakref.WeakKeyDictionary()
        self._passes: dict[int, Pass] = {}
        self._loadings: dict[int, torch_compat.Loading] = {}
        self._fresh: list[Pass] = []
        self._latest: Pass | None = None

    def name_fields(self, naming: Naming | None) -> None:
        self._naming = naming

    def inputs_as_batch(self, value: object) -> Batch:
        return Batch(value, budget=self._budget, naming=self._naming)

    def thread_computes(self, computes: bool = True) -> None:
        """Said of the calling thread while it is not the watched one."""
        self._this_thread.fetcher.computes = computes

    @property
    def thread_fetches_for_itself(self) -> bool:
        return self._this_thread.fetcher.computes

    def free_shared_memory(self) -> None:
        """Before a fetch. A batch that still waits for its step is moved out of it once the script has let go."""
        references, self._in_shared_memory = self._in_shared_memory, []
        for reference in references:
            if not ((batch := reference()) and batch.is_in_shared_memory and batch.source):
                continue
            source = batch.source
            if batch.is_in_use or batch not in source.waiting:
                self._in_shared_memory.append(reference)
            elif source.iterator() is None or (source.lookahead is None and len(source.waiting) > _DEEPEST_PREFETCH):
                batch.retire()
            else:
                batch.leave_shared_memory()

    def is_fresh(self, source: Pass) -> bool:
        return source in self._fresh

    def began(self, loader: Any, iterator: Any) -> None:
        if previous := self._passes.get(id(iterator)):
            previous.exhausted = True
        feed = self._feeds.setdefault(loader, Feed())
        source = self._new_pass(iterator, feed)
        source.dataset, source.loader = datasets.Reference(loader.dataset), weakref.ref(loader)
        source.length = None if isinstance(loader.dataset, IterableDataset) else datasets.length(loader)

    def pass_of(self, iterator: Any) -> Pass:
        return self._passes.get(id(iterator)) or self._new_pass(iterator, Feed())

    def requested(self, iterator: Any, keys: object) -> None:
        """The sampler gave `keys`. Workers answer later and perhaps out of order, under the task's number."""
        source, loading, kept = *self._followed(iterator), None
        if loading.has_indices:
            kept = list(keys) if isinstance(keys, list) else keys
            source.requests[torch_compat.next_task(iterator) if loading.workers else 0] = kept
        if not loading.workers:
            self.whereabouts.loading(source.dataset, kept)

    def awaiting(self, iterator: Any) -> None:
        """The loop is about to wait for a worker's batch."""
        source, loading = self._followed(iterator)
        if self._in_shared_memory:
            self.free_shared_memory()
        if loading.workers:
            self.whereabouts.loading(source.dataset, source.requests.get(torch_compat.awaited_task(iterator)))

    def answered_keys(self, iterator: Any) -> object:
        source, loading = self._followed(iterator)
        requests = source.requests
        if not loading.workers:
            return requests.pop(0, None)
        outstanding, unsent = torch_compat.outstanding_tasks(iterator), torch_compat.next_task(iterator)
        answered = [requests.pop(task) for task in list(requests) if task not in outstanding and task < unsent]
        return answered[-1] if answered else None

    def delivered(self, iterator: Any, value: object, keys: object, place: FetchPlace) -> Batch:
        source, loading = self._followed(iterator)
        batch = Batch(value, source, loading.dataset, keys, budget=self._budget, naming=self._naming)
        batch.fetched_at, batch.custom_collate = place, loading.custom_collate
        source.fetcher = self._this_thread.fetcher
        if batch.is_in_shared_memory:
            self._in_shared_memory.append(weakref.ref(batch))
        if not source.has_delivered:
            source.has_delivered = True
            source.feed.dataset = self.dataset_numbers.of(loading.dataset, place.site, source.loader)
        if source.feed.first_fetched_at is None:
            source.feed.first_fetched_at, source.feed.turn = place, self._turn_at(place, loading.dataset)
        if source.length is not None:
            batch.batches_left = max(0, source.length - torch_compat.batches_given(iterator))
        for reference in batch.given:
            if (tensor := reference()) is not None:
                self.origins.mark(tensor, batch)
        source.waiting.append(batch)
        if len(source.waiting) > 2:
            self._drop_unwanted(source)
        self._note_fresh(source)
        return batch

    def undelivered(self, iterator: Any, place: FetchPlace) -> Batch:
        """The batch that the loader failed to make: indices, and no content."""
        source, loading = self._followed(iterator)
        batch = Batch(None, source, loading.dataset, self.answered_keys(iterator))
        batch.fetched_at, batch.custom_collate = place, loading.custom_collate
        return batch

    def ended(self, iterator: Any) -> None:
        self.whereabouts.between_passes()
        source = self.pass_of(iterator)
        source.exhausted = True
        if source.waiting:
            self._note_fresh(source)

    def recognise(self, tensors: list[Tensor]) -> list[Batch]:
        """By value, where several batches are waiting and a copy has lost its mark. Only on the host is that free."""
        source = self._fresh[-1] if self._fresh else self._latest
        if source is None or len(source.waiting) <= bool(self._fresh) or not tensors or not is_cpu(tensors[0]):
            return []
        waiting = source.waiting[:_DEEPEST_PREFETCH]
        return [b for b in waiting if any(is_cpu(t) and same_values(tensors[0], t) for t in b.tensors)][:1]

    def is_sole_candidate(self, batch: Batch) -> bool:
        return self._fresh == [batch.source]

    def guess(self, *, has_some: bool) -> list[Batch]:
        """For a call whose inputs bear no mark: a batch from each loader that has been asked since the last step."""
        # A pass that was dropped half way was a peek, and one that ended with no lookahead was never meant for a model.
        sources = [s for s in self._fresh if s.waiting and (s.in_progress or (s.exhausted and s.lookahead))]
        self._fresh = []
        # Another thread may be fetching ahead for this one, or for a model of its own.
        own = [source for source in sources if source.fetcher is self._this_thread.fetcher]
        return [self._next_of(source) for source in own or sources if own or not (source.fetcher.computes or has_some)]

    def guess_unfetched(self) -> list[Batch]:
        """The next batch, in a loop that fetches several at once."""
        return [self._latest.waiting[0]] if self._latest and self._latest.waiting and self._latest.lookahead else []

    def consume(self, batch: Batch) -> None:
        source = batch.source
        if source is None:
            return
        self._latest = source
        if source in self._fresh:
            self._fresh.remove(source)
        if batch in source.waiting:
            del source.waiting[: source.waiting.index(batch) + 1]
            source.lookahead = max(source.lookahead or 0, len(source.waiting))

    def _followed(self, iterator: Any) -> tuple[Pass, torch_compat.Loading]:
        """How it loads is asked late, because an iterator that is being built has not set that yet."""
        key = id(iterator)
        source = self._passes.get(key) or self._new_pass(iterator, Feed())
        if (loading := self._loadings.get(key)) is None:
            loading = self._loadings[key] = torch_compat.Loading.of(iterator)
        if source.dataset is None:
            source.dataset = datasets.Reference(loading.dataset)
        return source, loading

    def _new_pass(self, iterator: Any, feed: Feed) -> Pass:
        key, passes, loadings = id(iterator), self._passes, self._loadings
        passes[key] = Pass(feed, weakref.ref(iterator, lambda _: (passes.pop(key, None), loadings.pop(key, None))))
        return passes[key]

    def _turn_at(self, place: FetchPlace, dataset: object) -> int:
        """0 for a loader that takes over from another, so that its batches are compared with that one's."""
        # Among hundreds of clients, looking at all the others for each new one would take quadratic time.
        if (highest := self._highest_turns.get(place, 0)) >= _MOST_TURNS_REUSED:
            self._highest_turns[place] = highest + 1
            return highest + 1
        others = [(loader, f) for loader, f in list(self._feeds.items()) if f.trains and f.first_fetched_at == place]
        takes_turns = any(
            feed.turn or feed.training_passes == 1 or datasets.are_parts_of_one(loader.dataset, dataset)
            for loader, feed in others
        )
        taken = {feed.turn for _, feed in others} if takes_turns else ()
        turn = next(turn for turn in itertools.count() if turn not in taken)
        self._highest_turns[place] = max(highest, turn)
        return turn

    def _note_fresh(self, source: Pass) -> None:
        if not self._fresh:
            self._fresh = [source]
        elif source not in self._fresh:
            self._fresh = [*(other for other in self._fresh if other.in_progress), source]

    @staticmethod
    def _next_of(source: Pass) -> Batch:
        if source.lookahead is None:
            # Many batches passed over at the start is a resumed run that skips ahead, not a prefetcher.
            return source.waiting[0 if len(source.waiting) <= _DEEPEST_PREFETCH else -1]
        return source.waiting[max(0, len(source.waiting) - 1 - source.lookahead)]

    def _drop_unwanted(self, source: Pass) -> None:
        """Batches that no model takes must not pile up."""
        del source.waiting[:-MOST_WAITING]
        held = 0
        for batch in reversed(source.waiting[:-2]):
            held += batch.nbytes
            if held > self._budget.most_bytes or not (batch.is_in_use or batch.is_private_copy):
                batch.release()
