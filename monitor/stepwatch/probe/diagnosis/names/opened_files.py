"""Names a sample by the files that its dataset opens for it, where the paths are put together as it is loaded."""

from __future__ import annotations

import os
from pathlib import PurePath
from typing import Any

from stepwatch.probe.capture import datasets, sample_names, tables
from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.samples.own_order import keys_of_rows
from stepwatch.probe.diagnosis.samples.ownership import Blame
from stepwatch.probe.diagnosis.samples.reload_samples import is_fixed, loading_alone
from stepwatch.probe.diagnosis.side_effects.file_changes import in_place_of_open
from stepwatch.probe.diagnosis.side_effects.swapping import swapped_here
from stepwatch.probe.diagnosis.tracing.isolation import ONE_AT_A_TIME
from stepwatch.probe.runtime.patches import Function

MOST_LOADED = 4


def names_of(batch: Batch, blame: Blame, field: str | None) -> list[str]:
    """Those that the batch or the dataset holds, unless the files say more."""
    is_named_by_the_sampler = type(batch.keys) is list and all(map(_is_a_name, batch.keys))
    if is_named_by_the_sampler and (found := keys_of_rows(batch, blame.positions)):
        return [*map(str, found)]
    held, keys = batch.sample_names(blame.rows, blame.positions, field), batch.loader_indices() or []
    guilty, dataset = [keys[at] for at in blame.positions if at < len(keys)], datasets.beneath(batch.dataset)
    is_in_memory = is_fixed(batch) or tables.is_table(dataset)
    of_labels, count = batch.holds_labels(field), batch.origin.dataset.length or 0
    is_the_input = not of_labels and field in (None, *batch.names[:1])
    is_complete = held and is_the_input and all(map(sample_names.is_file, held))
    if is_in_memory or not 0 < len(guilty) <= MOST_LOADED or count < 2:
        return held
    names = []
    for key, name in zip(guilty, held if len(held) == len(guilty) else [""] * len(guilty), strict=True):
        own = _opened(batch, key)
        # The dataset may hold a list of files in another order than that in which it reads them.
        alike = [path for path in own if is_complete and PurePath(path).suffix == PurePath(name).suffix]
        is_refuted = bool(alike) and all(PurePath(name).stem not in path for path in own)
        if is_complete and not is_refuted:
            names.append(name)
            continue
        # What a neighbour opens too is no sample's own, such as a shard.
        is_plain = all(PurePath(path).stem in (str(key), PurePath(name).stem) for path in own)
        shared = [path for other in (key - 1, key + 1) if not is_plain for path in _opened(batch, other % count)]
        own = [path for path in dict.fromkeys(own) if path not in shared]
        file = sample_names.file_of_field(own, field) or sample_names.likeliest_file(own, of_labels=of_labels)
        is_the_same = file and name and file.endswith(name)
        names.append(file if file and not is_the_same and (is_refuted or any(name in p for p in own)) else name)
    return names if all(names) else held


def _is_a_name(key: object) -> bool:
    """A sampler may give texts, or such as a size together with each index."""
    return type(key) is str or (type(key) is tuple and {*map(type, key)} <= {str, int, float, bool})


def _opened(batch: Batch, key: int) -> list[str]:
    paths: list[str] = []

    def noting(real: Function, file: Any, *args: Any, **kwargs: Any) -> Any:
        stream = real(file, *args, **kwargs)
        if isinstance(file, str | os.PathLike) and not stream.writable():
            paths.append(os.fsdecode(file))
        return stream

    with (
        ONE_AT_A_TIME,
        swapped_here(in_place_of_open(noting)),
        loading_alone(batch) as load,
    ):
        load(key)
    return paths
