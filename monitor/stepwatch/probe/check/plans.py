"""Which samples one pass over a loader gives: each that has not been checked, once, in the sampler's order."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Container, Iterator
from typing import Any

from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler

from stepwatch.probe.capture import datasets
from stepwatch.probe.check.ledger import EVALUATED, LOADED, TRAINED, UNRESOLVED, Coverage, Group
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.torch_compat import Loading
from stepwatch.schema.records import Phase

_MOST_SPARES = 1024
_PASSES_DRAWN, _MOST_PASSES_DRAWN = 2, 64
_MOST_STAGES = 3


class Plan:
    """It counts samples as an incident does, and turns them into the loader's own keys."""

    def __init__(
        self,
        iterator: Any,
        first: object,
        drawn: list[list[int]],
        coverage: Coverage,
        goal: int,
        met: Container[object] | None,
        may_give_again: bool,
    ) -> None:
        """`first` is what the sampler gave first, and `drawn` all of its batches.

        `met` has the identities of the earlier passes. It is None once the script has been started again.
        """
        self.loading, self.coverage, self.goal = Loading.of(iterator), coverage, goal
        self.reference = datasets.Reference(self.loading.dataset)
        self._is_single = not (self.loading.is_batched or hasattr(first, "__len__"))
        batching = torch_compat.plain_batching(iterator)
        self._may_mix, is_known = batching is not None, _is_known(torch_compat.sampler_of(iterator))
        self._size, self._drops_last = batching if batching and is_known else (0, False)
        """0 where the script's own sampler makes the batches, or orders their samples."""
        self._keys = {self.reference.index_of(key): key for batch in drawn for key in batch}
        self.identity = coverage.number, len(self._keys), sum(self._keys)
        """The same for all passes over one part of a dataset."""
        self._usual_size = self._size or max(map(len, drawn))
        self._spares = deque(itertools.islice(filter(self.has_passed, self._keys), _MOST_SPARES), _MOST_SPARES)
        # A part that is held out is evaluated whole once, so that a leak from the training's part shows.
        is_held_out = bool(self.reference.subsets) and 2 * self.size <= len(coverage.states)
        self._gives_all = is_held_out and goal > LOADED and met is not None and self.identity not in met
        # The results for the training's samples may be kept, as the neighbours that an evaluation looks up.
        self.is_given_again = goal == EVALUATED and may_give_again and not self.missing(TRAINED)
        self._gives_all |= self.is_given_again
        self._is_as_drawn = all(map(self._is_wanted, self._keys))
        self.repeats = not self._is_as_drawn
        """Whether it has given, or will give, a sample that the script has had before."""
        self._drawn = [[*map(self.reference.index_of, batch)] for batch in drawn]
        own = self._drawn[:-1] if self._may_mix else self._drawn
        self._samplers_batches = set() if self._size else {*map(tuple, own)}
        self._sound_batch: tuple[int, ...] = ()
        self._planned = deque(self._batches_of(self._drawn))
        self._of_a_new_stage: Iterator[list[int]] = iter(())
        is_a_new_fold = goal == TRAINED and met is not None and self.identity not in met and not self._is_as_drawn
        short = min(filter(None, map(len, drawn[:-1])), default=self._size)
        if is_a_new_fold and self._spares and short < self._size:
            # Each fold has a last batch of its own size.
            self._planned.append(self._filled([], short))
        self._gives_all, self.done = False, self.size - self.missing()
        self._is_idle = not (self._planned or self._groups())
        self._asked: deque[list[int]] = deque()
        self._again: list[int] = []
        self._tests: deque[tuple[list[int], Group | None]] = deque()
        self._handed: dict[tuple[int, ...], tuple[Group, bool]] = {}
        """The tests that are under way, and whether each is only the control."""
        self.has_steps = False
        has_gone_on = sum(map(len, drawn)) >= _PASSES_DRAWN * (datasets.length(self.loading.dataset) or 0)
        self.may_be_endless = has_gone_on and datasets.length(iterator) is None

    @property
    def size(self) -> int:
        return len(self._keys)

    @property
    def phase(self) -> Phase:
        """Samples that are only loaded count for what their dataset was first used for."""
        is_for_training = self.coverage.phases[:1] == ["train"] if self.goal == LOADED else self.goal == TRAINED
        return "train" if is_for_training else "eval"

    def missing(self, goal: int | None = None) -> int:
        return sum(self.coverage.states[sample] < (goal or self.goal) for sample in self._keys)

    def has_passed(self, sample: int) -> bool:
        return EVALUATED <= self.coverage.states[sample] < UNRESOLVED

    def keys_of(self, samples: list[int]) -> list[int] | int:
        return self._keys[samples[0]] if self._is_single else [*map(self._keys.__getitem__, samples)]

    def load(self, samples: list[int]) -> Any:
        keys = [*map(self._keys.__getitem__, samples)]
        # A loader that does not batch hands a list to its dataset as one key.
        return self.loading.load(keys if self._is_single or self.loading.is_batched or len(keys) > 1 else keys * 2)

    def spare_keys(self) -> list[int]:
        others = itertools.chain(self._spares, filter(lambda s: self.coverage.states[s] < UNRESOLVED, self._keys))
        return [self._keys[sample] for sample in itertools.islice(others, self._usual_size + 8)]

    def ask(self) -> list[int] | int:
        """In the sampler's place. A pass with nothing new gives one batch, since few scripts can do with none."""
        if self._planned:
            samples = self._planned.popleft()
        elif self._is_idle and self._spares:
            self._is_idle, samples = False, self._filler()
        else:
            raise StopIteration
        self._asked.append(samples)
        return self.keys_of(samples)

    def answered(self) -> list[int]:
        """The samples of the batch that the loader has just made, or failed to make."""
        return self._asked.popleft() if self._asked else []

    def extra(self, *, is_short: bool) -> list[int]:
        """After the loader's last batch: what has to be tried again. Empty if there is nothing."""
        if samples := next(self._of_a_new_stage, None):
            return samples
        self._again = [*filter(self._is_wanted, dict.fromkeys(self._again))]
        if self._again:
            samples, self._again = self._again[: self._usual_size], self._again[self._usual_size :]
            return self.without_bad(samples, self._usual_size)
        handed = [group for group, _ in self._handed.values()]
        if not self._tests and self._spares and (group := next((g for g in self._groups() if g not in handed), None)):
            samples = self._filled(group.samples, self._usual_size)
            if len(group.samples) == 1:
                self._tests.append((control := [self._next_spare(), *samples[1:]], group))
                self._handed[(*control,)] = group, True
            self._tests.append((samples, group))
            self._handed[(*samples,)] = group, False
        while self._tests:
            samples, tested = self._tests.popleft()
            if tested in self.coverage.groups:
                self.repeats = True
                return samples
        if (self.may_be_endless or is_short) and self.coverage.must_not_end and self._spares:
            self.repeats = True
            return self._filler()
        return []

    def without_bad(self, samples: list[int], size: int) -> list[int]:
        kept = [sample for sample in samples if self.coverage.states[sample] < UNRESOLVED]
        self.repeats |= len(kept) < size
        if kept and not self._may_mix:
            # The script's own sampler may have grouped them by their shape.
            return [*itertools.islice(itertools.cycle(_with_neighbours(samples, kept)), size)]
        return self._filled(kept, size)

    def is_rearranged(self, samples: list[int]) -> bool:
        """Whether the script's own sampler, which may keep a pattern, has not made this batch."""
        return not (self._size or (*samples,) in self._samplers_batches)

    def is_a_test(self, samples: list[int]) -> bool:
        return self._handed.get((*samples,), (None,))[0] in self.coverage.groups

    def end_test(self, samples: list[int]) -> tuple[Group | None, bool]:
        """Returns the group that this batch has put to the test, and whether it was only the control."""
        group, is_control = self._handed.pop((*samples,), (None, False))
        return (group, is_control) if group in self.coverage.groups else (None, False)

    def passed(self, samples: list[int], *, in_training: bool) -> int:
        """Returns how many of them are news."""
        self.has_steps, self.goal = True, TRAINED if in_training else EVALUATED
        group, is_control = self.end_test(samples)
        if not is_control:
            self.coverage.drop(group)
        if news := self.coverage.raise_to(self.goal, samples):
            self._spares.extend(filter(self.has_passed, samples))
            self.done += news
        return news

    def note_calls(self, calls: set[str]) -> None:
        """Of a training step. New ones after the last sample, as of fine-tuning, make all samples due again."""
        coverage = self.coverage
        if not (calls <= coverage.calls or self.missing(TRAINED)) and coverage.stages < _MOST_STAGES:
            coverage.begin_stage()
            self._of_a_new_stage, self.done = self._batches_of(self._drawn), 0
        coverage.note_calls(calls)

    def failed(self, samples: list[int], *, in_training: bool) -> None:
        """Those of them that are neither convicted nor suspected come again, since one fault can hide another."""
        self.has_steps, self.goal = True, TRAINED if in_training else EVALUATED
        suspects = {sample for group in self.coverage.groups for sample in group.samples}
        self._again += [sample for sample in samples if sample not in suspects]

    def _is_wanted(self, sample: int) -> bool:
        return self.coverage.states[sample] < (UNRESOLVED if self._gives_all else self.goal)

    def _groups(self) -> list[Group]:
        return [g for g in self.coverage.groups if self.goal > LOADED and all(s in self._keys for s in g.samples)]

    def _batches_of(self, drawn: list[list[int]]) -> Iterator[list[int]]:
        suspects = {sample for group in self._groups() for sample in group.samples}
        wanted = [sample for sample in self._keys if self._is_wanted(sample) and sample not in suspects]
        if size := self._size:
            for start in range(0, len(wanted), size):
                samples = wanted[start : start + size]
                # A short last batch is left as the training would meet it.
                yield samples if self._is_as_drawn and not self._drops_last else self._filled(samples, size)
            return
        left = {*wanted}
        for samples in drawn:
            if not left.isdisjoint(samples):
                left -= {*samples}
                yield self.without_bad([sample for sample in samples if sample not in suspects], len(samples))

    def _filler(self) -> list[int]:
        """A batch of samples that have passed. The script's own sampler has made it, if possible."""
        if len(self._sound_batch) < self._usual_size or not all(map(self.has_passed, self._sound_batch)):
            sound = (batch for batch in self._samplers_batches if all(map(self.has_passed, batch)))
            self._sound_batch = max(sound, key=len, default=())
        return [*self._sound_batch] or self._filled([], self._usual_size)

    def _filled(self, samples: list[int], size: int) -> list[int]:
        if not self._spares:
            return [*itertools.islice(itertools.cycle(samples), size)]
        return samples + [self._next_spare() for _ in range(size - len(samples))]

    def _next_spare(self) -> int:
        self._spares.rotate(-1)
        return self._spares[-1]


def _with_neighbours(samples: list[int], kept: list[int]) -> list[int]:
    """One that is not kept is replaced by the one before it, which is the likeliest to be of its group."""
    return [*itertools.accumulate(samples, lambda before, own: own if own in kept else before, initial=kept[0])][1:]


def draw_all(iterator: Any, first: object, draw: Callable[[], object]) -> list[list[int]] | None:
    """The keys that the training may meet, in batches. None if they are not indices."""
    length = datasets.length(Loading.of(iterator).dataset)
    if not (length and (numbers := datasets.whole_numbers(first))):
        return None
    drawn, seen, count, most = [numbers], {*numbers}, len(numbers), _PASSES_DRAWN * length
    # A sampler may be endless, or give each sample many times before it comes to the next.
    while count < most and (numbers := _next_numbers(draw)):
        if (is_news := not seen.issuperset(numbers)) or count < _PASSES_DRAWN * length:
            drawn.append(numbers)
        seen.update(numbers)
        count += len(numbers)
        if is_news and len(seen) < length:
            most = min(count + _PASSES_DRAWN * length, _MOST_PASSES_DRAWN * length)
    if batching := torch_compat.plain_batching(iterator):
        drawn += _undrawn(torch_compat.sampler_of(iterator), length, *batching)
    return drawn if all(0 <= key < length for batch in drawn for key in batch) else None


def _next_numbers(draw: Callable[[], object]) -> list[int] | None:
    try:
        return datasets.whole_numbers(draw())
    except StopIteration:
        return None


def _undrawn(sampler: Any, length: int, size: int, drops_last: bool) -> list[list[int]]:
    """What another epoch or another rank would draw. The last list is no batch of the sampler's.

    A sampler of the script's own may leave samples out for good.
    """
    if _is_known(sampler) and isinstance(sampler, RandomSampler | DistributedSampler):
        whole = sampler.data_source if isinstance(sampler, RandomSampler) else sampler.dataset
        return [[*range(min(length, datasets.length(whole) or 0))]]
    if _is_known(sampler) and isinstance(sampler, WeightedRandomSampler):
        return [[*map(int, sampler.weights.nonzero().flatten().tolist())]]
    keys = (datasets.whole_numbers([*itertools.islice(sampler, length)]) or []) if drops_last else []
    if _is_known(sampler):
        return [keys]
    whole_batches = [keys[end - size : end] for end in range(size, len(keys) + 1, size)]
    return [*whole_batches, keys[-size:] if len(keys) % size else []]


def _is_known(sampler: Any) -> bool:
    """Any other may keep a pattern that the loss counts on, such as four samples of each of three classes."""
    function = getattr(type(sampler), "__iter__", None)
    return not hasattr(function, "__code__") or function.__module__.startswith(("torch.", "accelerate."))
