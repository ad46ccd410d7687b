"""A number for each dataset that is evaluated, so that its batches are compared only with its own earlier ones."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stepwatch.probe.capture import datasets
from stepwatch.probe.runtime.sites import Site

_MOST_KNOWN = 256


@dataclass
class _Known:
    number: int
    identity: int
    owner: Callable[[], object]
    """The dataset, or its loader where it takes no weak reference."""
    is_taken: bool = False
    """It has been iterated since the last training step."""


class DatasetNumbers:
    """A dataset that is built anew for each evaluation gets the number of the one that it replaces."""

    def __init__(self) -> None:
        self._alike: dict[object, list[_Known]] = {}
        self._taken: list[_Known] = []
        self._numbers = itertools.count(1)

    def trained(self) -> None:
        while self._taken:
            self._taken.pop().is_taken = False

    def of(self, dataset: Any, site: Site | None, loader: Callable[[], object] | None) -> int:
        reference = datasets.Reference(dataset)
        owner = weakref.ref(dataset) if reference.is_weak else loader or (lambda: None)
        alike = self._alike.setdefault((site, type(dataset).__name__, reference.length), [])
        same = (k for k in alike if k.identity == id(dataset) and k.owner() is not None)
        replaced = (k for k in alike if k.owner() is None and not k.is_taken)
        known = next(itertools.chain(same, replaced), None)
        if known is None:
            alike[:] = [*alike[-_MOST_KNOWN:], known := _Known(next(self._numbers), 0, owner)]
        if not known.is_taken:
            self._taken.append(known)
        known.identity, known.owner, known.is_taken = id(dataset), owner, True
        return known.number
