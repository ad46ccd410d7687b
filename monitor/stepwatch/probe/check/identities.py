"""Tells a dataset that the script has built again from another one of the same kind and length."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import torch

from stepwatch.probe.capture.batches import Batch, Origin
from stepwatch.probe.capture.datasets import Reference
from stepwatch.probe.diagnosis.samples import reload_samples
from stepwatch.probe.runtime import trees
from stepwatch.probe.runtime.sites import Site
from stepwatch.text.sample_list import DatasetLabel

MOST_ALIKE = 16
"""A script that makes new data for each epoch would otherwise be followed to its end."""


class _Known(NamedTuple):
    dataset: Any
    trained_at: Site | None


class Identities:
    def __init__(self) -> None:
        self._known: defaultdict[DatasetLabel, list[_Known]] = defaultdict(list)

    def ordinal(self, dataset: Any, label: DatasetLabel, trained_at: Site | None) -> int | None:
        """Its place among those that are alike, by first use. None if there are too many."""
        alike = self._known[label]
        found = next((at for at, known in enumerate(alike) if known.dataset is dataset), None)
        if found is None and label.length:
            found = next((at for at, known in enumerate(alike) if _hold_the_same(known.dataset, dataset)), None)
        elif found is None and trained_at:
            found = next((at for at, known in enumerate(alike) if known.trained_at == trained_at), None)
        if found is None and len(alike) >= MOST_ALIKE:
            return None
        found = len(alike) if found is None else found
        alike[found : found + 1] = [_Known(dataset, trained_at)]
        return found


def _hold_the_same(first: Any, second: Any) -> bool:
    """Both are loaded from the same random state, so their augmentations agree."""
    keys = [0, len(first) // 2, len(first) - 1]
    loaded = (reload_samples.load(Batch(None, Origin(Reference(d)), keys, dataset=d)) for d in (first, second))
    (shape, tensors), (other_shape, others) = (trees.split([*each.values()], arrays=True) for each in loaded)
    is_alike = repr(shape) == repr(other_shape) and [t.shape for t in tensors] == [t.shape for t in others]
    return is_alike and shape != [] and all(map(_same_values, tensors, others))


def _same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(((first == second) | (first != first)).all())
