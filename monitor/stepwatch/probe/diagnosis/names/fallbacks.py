"""A dataset that cannot read one of its samples may hand back another: `return self[index + 1]`."""

from __future__ import annotations

import types
from typing import Any

from torch import Tensor

from stepwatch.probe.capture import datasets, sample_names
from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.samples.reload_samples import is_fixed, loading_alone
from stepwatch.probe.diagnosis.side_effects.swapping import swapped_here
from stepwatch.probe.runtime import sites, trees
from stepwatch.probe.runtime.patches import Function
from stepwatch.probe.stats.transfers import same_values
from stepwatch.text.explanation import listed

MOST_SAMPLES = 4
_LOADS = 3
"""The other sample may be drawn at random."""


def note_fallback(finding: Finding, *, with_names: bool) -> None:
    batch, blame = finding.batch, finding.blame
    keys = (batch and batch.loader_indices()) or []
    if not (batch and blame.is_bad and len(blame.positions) <= MOST_SAMPLES):
        return
    for at in (at for at in blame.positions if at < len(keys)):
        if (other := _given_instead(batch, keys[at])) is not None:
            dataset, of_labels = datasets.beneath(batch.dataset), batch.holds_labels(finding.field_name)
            name = sample_names.name_of(dataset, other, of_labels=of_labels) if with_names else None
            given = f"sample {other} ({name})" if name else f"sample {other}"
            asked = listed("sample", batch.samples([at]))
            finding.evidence.append(f"asked for {asked}, the dataset gives {given}: the bad value is that one's")


def _given_instead(batch: Batch, key: int) -> int | None:
    """The sample that the dataset gives every time for a loader's key, if it is not the one asked for."""
    dataset, index = datasets.beneath_subsets(batch.dataset, key)
    method = getattr(type(dataset), "__getitem__", None)
    if is_fixed(batch) or not (isinstance(method, types.FunctionType) and sites.is_users(method.__code__.co_filename)):
        return None
    returned: list[tuple[Any, object, list[Tensor]]] = []

    def noting(real: Function, owner: object, asked: Any, /) -> Any:
        item = real(owner, asked)
        if owner is dataset:
            returned.append((asked, item, [each.clone() for each in trees.split(item, arrays=True)[1]]))
        return item

    found: set[int] = set()
    # In this order: what has to be put back afterwards is found through the dataset's own method.
    with loading_alone(batch) as load, swapped_here([(type(dataset), "__getitem__", noting)]):
        for _ in range(_LOADS):
            returned.clear()
            if not (load(key) and returned):
                return None
            *inner, (_, outer, values) = returned
            # The dataset may have changed the item that it got from itself, as for an augmented copy.
            alike = (asked for asked, item, own in inner if item is outer and _are_same(own, values))
            found.update(datasets.whole_numbers(next(alike, index)) or [index])
            if index in found:
                return None
    return found.pop() if len(found) == 1 else None


def _are_same(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(same_values, first, second))
