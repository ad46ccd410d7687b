"""The order of a batch's rows, where the samples cannot be changed one by one to measure it.

A dataset that is given all of a batch's indices at once may sort them, as HDF5 demands.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stepwatch.probe.capture import datasets, tables
from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.samples.collation import NOBODY, is_in_order, owners_by_content
from stepwatch.probe.diagnosis.samples.reload_samples import (
    Fields,
    comparable,
    differing,
    fields_of,
    loading_with,
    loads_several,
)
from stepwatch.probe.runtime import randomness


def may_have_own_order(batch: Batch) -> bool:
    """With a collate function of the script's, the order is measured anyway."""
    loading = batch.origin.loading
    if not (loading and batch.kept and len(batch.loader_indices() or ()) > 1) or batch.custom_collate:
        return False
    return not loading.is_batched or (loads_several(batch) and not tables.is_table(datasets.beneath(batch.dataset)))


def owners_in_own_order(batch: Batch, keys: list[Any]) -> Fields | None:
    """None where nothing speaks against the order of the keys. Empty where the order is another, and unknown."""
    assert batch.origin.loading
    loading = batch.origin.loading._replace(dataset=batch.dataset)

    def make(chosen: Sequence[Any]) -> object:
        with randomness.preserved():
            return loading.fetch([*chosen])

    with loading_with([batch.dataset, loading.collate], make) as load:
        actual = comparable(fields_of(batch))
        backwards = comparable(load(keys[::-1]))
        flipped = {path: tensor.flip(0) for path, tensor in backwards.items() if tensor.shape[:1] == (len(keys),)}
        if differing(actual, backwards) - differing(actual, flipped):
            return None
        owners = owners_by_content(batch, load, keys, actual)
        if not all(map(is_in_order, owners.values())):
            return owners
        if not backwards or differing(load(keys), backwards):
            return owners or None
        # Rows that cannot be told apart fit any order.
        return {} if all(map(is_in_order, owners_by_content(batch, load, keys[::-1], actual).values())) else owners


def keys_of_rows(batch: Batch, rows: Sequence[int]) -> list[object]:
    """For a sampler whose keys are no indices. Nothing, unless each is known."""
    assert type(batch.keys) is list
    positions: Sequence[int] = range(len(batch.keys))
    is_stacked = batch.origin.loading and batch.origin.loading.is_batched and not batch.custom_collate
    if len(positions) > 1 and not is_stacked and (owners := owners_in_own_order(batch, batch.keys)) is not None:
        positions = next((each.reshape(-1).tolist() for each in owners.values()), [])
    is_known = all(row < len(positions) and positions[row] != NOBODY for row in rows)
    return [batch.keys[positions[row]] for row in rows] if is_known else []
