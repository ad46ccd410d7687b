"""A sample's file or id, found in whatever the dataset holds one of for each sample."""

from __future__ import annotations

import bisect
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset

from stepwatch.probe.capture import datasets

_FILE = re.compile(r"\S\.[a-z]\w{1,4}$|\S\.h5$", re.I)
_ID = re.compile(r"file|path|(^|_)(u?ids?|keys?)_*$", re.I)
_ANNOTATION = re.compile(r"mask|label|seg|annot", re.I)
_DEEPEST_WRAPPING = 4


def name_of(dataset: Any, index: int, *, of_labels: bool) -> str | None:
    """With `of_labels`, the file of the sample's labels is preferred to that of its input."""
    texts = [*_texts_of(dataset, index, _DEEPEST_WRAPPING)]
    files = [(key, str(text)) for key, text in texts if isinstance(text, os.PathLike) or _is_file(text)]
    files.sort(key=lambda found: bool(_ANNOTATION.search(" ".join(found))) != of_labels)
    return next((text for _, text in files), None) or next((str(text) for key, text in texts if _ID.search(key)), None)


def _is_file(text: str) -> bool:
    # A sentence may end like a file's name.
    return bool(_FILE.search(text)) and text.count(" ") < 5 and "\n" not in text


def _texts_of(dataset: Any, index: int, depth: int) -> Iterator[tuple[str, Any]]:
    """Each text or path that belongs to the sample, with the name that it is kept under."""
    dataset, index = datasets.beneath_subsets(dataset, index)
    if isinstance(dataset, ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        yield from _texts_of(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part], depth)
        return
    if (count := datasets.length(dataset)) is None:
        return
    if isinstance(dataset, list | tuple):
        yield from _texts_in("", dataset[index])
        return
    held = {name: value for name, value in getattr(dataset, "__dict__", {}).items() if _has_length(value, count)}
    # With an order of its own, the dataset's Nth sample need not be its Nth file.
    if any(map(_is_a_shuffle, held.values())):
        return
    for name, value in held.items():
        if isinstance(value, list | tuple | np.ndarray):
            yield from _texts_in(name, value[index])
        elif hasattr(type(value), "iloc"):
            entry = value.iloc[index]
            yield from _texts_in(name, entry.to_dict() if hasattr(entry, "to_dict") else entry)
        elif depth and not isinstance(value, Mapping | Tensor):
            yield from _texts_of(value, index, depth - 1)


def _texts_in(name: str, entry: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(entry, list | tuple):
        parts = dict(zip(entry._fields, entry, strict=True)).items() if hasattr(entry, "_fields") else None
        found = [*(parts or (("", part) for part in entry))]
    elif isinstance(entry, str | os.PathLike):
        found = [(name, entry)]
    else:
        found = [*(entry if isinstance(entry, Mapping) else getattr(entry, "__dict__", {})).items()]
    return ((str(key), part) for key, part in found if isinstance(part, str | os.PathLike))


def _has_length(value: Any, count: int) -> bool:
    return hasattr(type(value), "__getitem__") and not isinstance(value, str) and datasets.length(value) == count


def _is_a_shuffle(value: Any) -> bool:
    if not isinstance(value, list | tuple | np.ndarray | Tensor) or getattr(value, "ndim", 1) != 1:
        return False
    numbers = datasets.whole_numbers(value) or []
    return numbers != sorted(numbers) == [*range(len(numbers))]
