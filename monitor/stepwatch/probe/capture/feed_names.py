"""Names for loaders, by which the trend rules compare a batch only with earlier ones of the same data."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import Subset

from stepwatch.probe.capture import datasets
from stepwatch.probe.capture.batches import FetchPlace
from stepwatch.probe.capture.weight_loads import WeightLoads
from stepwatch.probe.loop.passes import Feed

_MOST_COMPARED = 64
"""Among hundreds of clients, looking at all the others for each new one would take quadratic time."""
Owner = Callable[[], Any]


class _Turn(NamedTuple):
    number: int
    feed: Feed
    loader: Owner
    whole: int | None
    """The id of the dataset that it reads a Subset of."""
    loads: int


@dataclass
class _Evaluated:
    number: int
    identity: int
    owner: Owner
    """The dataset, or its loader where it takes no weak reference."""
    at_step: int


class FeedNames:
    def __init__(self, weight_loads: WeightLoads) -> None:
        self._turns: dict[FetchPlace, list[_Turn]] = {}
        self._turn_of: dict[int, _Turn] = {}
        self._evaluated: dict[object, list[_Evaluated]] = {}
        self._numbers = itertools.count(1)
        self._weight_loads = weight_loads

    def of(self, feed: Feed, dataset: Any, place: FetchPlace, loader: Owner | None, steps: int) -> tuple[str, str]:
        """Its names in training and in evaluation. Both are steady across loaders that are built for each epoch."""
        line, owner = f"line {place.site.line if place.site else 0}", loader or (lambda: None)
        turn = self._turn(feed, dataset, place, owner)
        return (
            f"{line}, loader {turn + 1}" if turn else line,
            f"{line}, dataset {self._number(dataset, place, owner, steps)}",
        )

    def _turn(self, feed: Feed, dataset: object, place: FetchPlace, loader: Owner) -> int:
        """0 for a loader that takes over from another. Those that take turns, as tasks or clients do, are numbered."""
        if known := self._turn_of.get(id(feed)):
            return known.number
        turns = self._turns.setdefault(place, [])
        whole = id(dataset.dataset) if isinstance(dataset, Subset) else None
        # A client's loader may be gone by the time of the next one. One that is built for each epoch has had one pass.
        follows_a_client = turns and whole and turns[-1].whole == whole and turns[-1].feed.training_passes > 1
        # After other weights have been loaded, a new loader is another client's, fold's or stage's.
        loads = self._weight_loads.count
        if turns and (turns[-1].number >= _MOST_COMPARED or follows_a_client or turns[-1].loads != loads):
            number = turns[-1].number + 1
        elif turns and loads and turns[-1].loader() is None:
            number = turns[-1].number
        else:
            for gone in [turn for turn in turns if turn.loader() is None]:
                turns.remove(gone)
                del self._turn_of[id(gone.feed)]
            others = [turn for turn in turns[-_MOST_COMPARED:] if turn.feed.training_passes]
            take_turns = any(
                other.number or other.feed.training_passes == 1 or (whole is not None and other.whole == whole)
                for other in others
            )
            taken = {other.number for other in others} if take_turns else ()
            number = next(number for number in itertools.count() if number not in taken)
        turns.append(turn := _Turn(number, feed, loader, whole, loads))
        self._turn_of[id(feed)] = turn
        return number

    def _number(self, dataset: Any, place: FetchPlace, loader: Owner, steps: int) -> int:
        """One line often evaluates several datasets. One that is built anew gets the number of the one it replaces."""
        reference = datasets.Reference(dataset)
        owner = weakref.ref(dataset) if reference.is_weak else loader
        alike = self._evaluated.setdefault((place.site, type(dataset).__name__, reference.length), [])
        same = (each for each in alike if each.identity == id(dataset) and each.owner() is not None)
        replaced = (each for each in alike if each.owner() is None and each.at_step != steps)
        known = next(itertools.chain(same, replaced), None)
        if known is None:
            alike[:] = [*alike[-_MOST_COMPARED:], known := _Evaluated(next(self._numbers), 0, owner, steps)]
        known.identity, known.owner, known.at_step = id(dataset), owner, steps
        return known.number
