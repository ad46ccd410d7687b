"""Compares a batch with other samples of its dataset, where the batch is too small to show what is usual.

Only for a run that is ending: a sample that is loaded before its time may fill a cache, and so change what follows.
"""

from __future__ import annotations

import numbers
import statistics
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.samples import reload_samples
from stepwatch.probe.diagnosis.samples.reload_samples import Fields, Path
from stepwatch.probe.diagnosis.tracing.rerun import Substitute, in_place_of
from stepwatch.probe.runtime import trees

T = TypeVar("T", bound=Hashable)
Part = tuple[int, ...] | str
"""A shape, or what there is in the place of numbers."""
Form = frozenset[tuple[Path, Part]]
COMPARED = 5
STAND_INS = 3


class Difference(NamedTuple):
    own: Part
    usual: Part


def other_keys(batch: Batch, count: int) -> list[int]:
    """From all over the dataset, since neighbours are often alike."""
    length, own = batch.origin.dataset.length or 0, batch.loader_indices()
    spread = dict.fromkeys(length * (2 * at + 1) // (4 * count) for at in range(2 * count))
    keys = [key for key in spread if key not in own] if own and length else []
    return (keys[::2] + keys[1::2])[:count]


def odd_ones(own: Mapping[int, T], others: Iterable[T]) -> tuple[list[int], T | None]:
    """The positions whose value is not the usual one, and that one. Without a majority, `others` settle it."""
    values = [*own.values()]
    if len({*values}) > 1 and values.count(statistics.mode(values)) > len(values) / 2:
        usual = statistics.mode(values)
    elif len(values := [*others]) == COMPARED and len({*values}) == 1:
        usual = values[0]
    else:
        return [], None
    return [at for at, value in own.items() if value != usual], usual


def odd_forms(batch: Batch, loaded: Mapping[int, object]) -> dict[int, Difference]:
    """For the items that are built differently from the rest, the first difference."""

    def of_others() -> Iterator[Form]:
        others = Batch(None, batch.origin, other_keys(batch, COMPARED), dataset=batch.dataset)
        yield from map(_form, reload_samples.load_all(others) or ())

    forms = {at: _form(item) for at, item in loaded.items()}
    positions, usual = odd_ones(forms, of_others()) if len({*forms.values()}) > 1 else ([], None)
    return {at: _difference(dict(forms[at]), dict(usual or ())) for at in positions}


def loaded_alone(batch: Batch) -> tuple[list[Fields], list[Fields]]:
    """A batch of one for each of its samples, and for each of some others. Nothing where that takes too long."""
    keys = (batch.loader_indices() or []) if isinstance(batch.keys, list) else []
    deadline, found = time.monotonic() + reload_samples.SECONDS, []
    with reload_samples.loading_alone(batch) as load:
        for key in (*keys, *other_keys(batch, COMPARED)) if keys else ():
            if time.monotonic() > deadline:
                return [], []
            found.append(load(key))
    return found[: len(keys)], found[len(keys) :]


def stand_ins(batch: Batch) -> Iterator[Substitute]:
    """For a batch of one, each of some other samples in its place."""
    for key in other_keys(batch, STAND_INS) if isinstance(batch.keys, list) else ():
        with reload_samples.loading_alone(batch) as load:
            fields = load(key)
        if fields.keys() >= {*batch.paths}:
            yield in_place_of(batch, fields)


def _form(item: object) -> Form:
    return frozenset(_parts(item, (), trees.DEEPEST))


def _parts(value: object, path: Path, depth: int) -> Iterator[tuple[Path, Part]]:
    if isinstance(value, Tensor | np.ndarray):
        yield path, tuple(value.shape)
    elif isinstance(value, numbers.Number | np.generic) and not isinstance(value, str):
        yield path, ()
    elif isinstance(value, list | tuple) and all(type(each) in (int, float) for each in value):
        yield path, (len(value),)
    elif depth and (found := trees.parts(value)):
        for key, child in zip(*found, strict=True):
            yield from _parts(child, (*path, key), depth - 1)
    else:
        yield path, "None" if value is None else f"a {type(value).__name__}"


def _difference(own: dict[Path, Part], usual: dict[Path, Part]) -> Difference:
    path = min((path for path in own | usual if own.get(path) != usual.get(path)), key=str)
    return Difference(_part_at(own, path), _part_at(usual, path))


def _part_at(form: dict[Path, Part], path: Path) -> Part:
    return form.get(path, "several fields" if any(other[: len(path)] == path for other in form) else "nothing")
