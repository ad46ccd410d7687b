"""A stream has no indices. Its samples are known by a field of the batch that holds a key for each."""

from __future__ import annotations

import functools
import re

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.runtime.trees import Branch, Leaf
from stepwatch.probe.stats.tensors import OfCopy

_KEY = re.compile(r"_*((sample|example|record|row|doc|document|image|img|utt)_?)?(u?u?ids?|idx|index|keys?)_*", re.I)
_FILE = re.compile(r"(file_?)?names?|\w*(files?|paths?|urls?)", re.I)


def keys_in(batch: Batch) -> object:
    """The field's texts, or the copy of its integers. None if there is no such field."""
    skeleton = batch.skeleton
    if type(skeleton) is not Branch:
        return None
    for position in _candidates(tuple(skeleton.keys)):
        column = skeleton.children[position]
        is_named = isinstance(skeleton.keys[position], str)
        if type(column) is Leaf and is_named and batch.kept:
            kept = batch.kept[column.position]
            if type(kept) is OfCopy and len(batch.shapes[column.position]) == 1 and not kept.dtype.is_floating_point:
                return kept
        elif isinstance(column, list | tuple) and column and (is_named or _look_like_keys(column)):
            return [*column] if type(column[0]) in (str, int) else None
    return None


@functools.lru_cache(maxsize=64)
def _candidates(names: tuple[object, ...]) -> list[int]:
    """Likeliest first. The fields of a tuple have no names, so any may be the one."""
    named = [at for kind in (_KEY, _FILE) for at, name in enumerate(names) if kind.fullmatch(str(name))]
    return named or [at for at, name in enumerate(names) if isinstance(name, int)]


def _look_like_keys(column: list[object] | tuple[object, ...]) -> bool:
    """As sentences and class names do not."""
    return {*map(type, column)} == {str} and " " not in "".join(map(str, column)) and len({*column}) == len(column)
