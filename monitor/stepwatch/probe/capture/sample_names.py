"""A sample's file or id, found in whatever the dataset holds one of for each sample."""

from __future__ import annotations

import bisect
import inspect
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset

from stepwatch.probe.capture import datasets, tables
from stepwatch.probe.runtime import trees

Text = tuple[str, Any]
"""A text, a path or a whole number, with the name that it is kept under."""

_FILE = re.compile(r"\S\.[a-z]\w{1,4}$|\S\.h5$", re.I)
_ID = re.compile(r"file|path|(^|_)(u?u?ids?|keys?)_*$", re.I)
_NUMBERED = re.compile(r"(^|_)(u?id|idx)$", re.I)
_LIKE_AN_ID = re.compile(r"(?=\S*\d)\S{1,80}")
_SHARD = re.compile(r"(^|_)(url|shard)_*$", re.I)
_ANNOTATION = re.compile(r"mask|label|seg|annot|(?<![a-z])(gts?|lbl?s?|anns?)(?![a-z])", re.I)
_BY_POSITION = {"iloc", "iat", "index", "values", "array", "to_numpy", "tolist"}
_DEEPEST_WRAPPING = 4
_DEEPEST_ENTRY = 3
_MOST_PARTS = 64
_OTHERS_COMPARED = 16
_MOST_FILES = 2
"""With more, as for a mosaic or a video's frames, nothing tells which is at fault."""


def name_of(dataset: Any, index: int, *, of_labels: bool) -> str | None:
    """With `of_labels`, the file of the sample's labels is preferred to that of its input."""
    dataset, index = _beneath(dataset, index)
    if type(dataset) in (list, range, Tensor, np.ndarray) and _is_a_row_number(entry := dataset[index]):
        # The script looks its data up by that number, which the user would take the index for.
        return f"value {int(entry)}" if entry != index else None
    if tables.is_table(dataset):
        dataset = tables.widest(dataset)
    texts = [*_texts_of(dataset, index, _DEEPEST_WRAPPING)]
    name, ids = _file(texts, of_labels=of_labels), _ids(texts)
    if not name and len(ids) > 1:
        # Of a patient's id and a slide's, only one tells the samples apart.
        name = _peculiar(ids, dataset, index, lambda key, text: True)
    name = name or _first(ids) or _peculiar(texts, dataset, index, _is_like_an_id)
    if tables.is_table(dataset) and (row := tables.source_row(dataset, index)) != index:
        return f"{name} (source row {row})" if name else f"source row {row}"
    return name


def name_of_record(record: object) -> str | None:
    """For a record of a stream: its key, and the shard that it came from."""
    texts = [*_texts_in("", record, _DEEPEST_ENTRY)]
    shard = next((str(text) for key, text in texts if _SHARD.search(key)), None)
    texts = [(key, text) for key, text in texts if not _SHARD.search(key)]
    keys = (text if isinstance(text, str) else f"{key} {text}" for key, text in texts if key in ("__key__", "id"))
    name = next(keys, None) or _file_or_id(texts, of_labels=False)
    return f"{name} in {shard}" if name and shard else name


def columns_in(skeleton: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """A batch's leaves, and the lists inside those of its containers that hold no tensor."""
    for place, leaf in trees.leaves(skeleton, path):
        is_nested = type(leaf) is dict or (type(leaf) in (list, tuple) and leaf and type(leaf[0]) in (list, tuple))
        keys, parts = trees.parts(leaf) or ((), ()) if is_nested and len(place) < trees.DEEPEST else ((), ())
        yield place, leaf
        for key, part in zip(keys, parts, strict=True) if len(parts) <= _MOST_PARTS else ():
            yield from columns_in(part, (*place, key))


def name_in_list(skeleton: Any, size: int, row: int, *, of_labels: bool) -> str | None:
    """For a batch that holds a list with one record for each sample, as a detector's does."""
    records: dict[tuple[Any, ...], dict[int, list[Text]]] = {}
    for path, leaf in trees.leaves(skeleton):
        at = max((at for at, key in enumerate(path[:-1]) if type(key) is int), default=None)
        if at is not None and is_file(leaf):
            records.setdefault(path[:at], {}).setdefault(path[at], []).append((str(path[-1]), leaf))
    texts = next((each.get(row, []) for each in records.values() if [*each] == [*range(size)]), [])
    return _file_or_id(texts, of_labels=of_labels)


def is_about(column: str, field: str | None) -> bool:
    """As "mask_path" is about the field "mask"."""
    return bool(field and re.search(rf"(^|[._]){re.escape(field)}[._]", column))


def is_file(text: object) -> bool:
    if not isinstance(text, str):
        return isinstance(text, os.PathLike)
    # A sentence may end like a file's name.
    return bool(_FILE.search(text)) and text.count(" ") < 5 and "\n" not in text


def likeliest_file(opened: list[str], *, of_labels: bool) -> str | None:
    """Of those that were opened for one sample, the one that holds its labels or else its input."""
    if not 0 < len(opened) <= _MOST_FILES:
        return None
    # With a tie, the input is opened first.
    return sorted(opened, key=_mentions_of_labels)[-1 if of_labels else 0]


def file_of_field(opened: list[str], field: str | None) -> str | None:
    """The only one whose path has the field's name, as "trainB/3.png" has for the field B."""
    if not field or field.isdigit():
        return None
    word = re.compile(rf"(?<![{'A-Z' if field[0].isupper() else 'a-zA-Z'}]){re.escape(field)}(?![a-zA-Z])")
    found = [path for path in opened if word.search(path)]
    return found[0] if len(found) == 1 else None


def _mentions_of_labels(path: str) -> int:
    """They are counted, as a folder such as "segmentation" may hold the inputs too."""
    return len(_ANNOTATION.findall(path))


def _file_or_id(texts: list[Text], *, of_labels: bool) -> str | None:
    return _file(texts, of_labels=of_labels) or _first(_ids(texts))


def _file(texts: list[Text], *, of_labels: bool) -> str | None:
    files = [(key, str(text)) for key, text in texts if is_file(text)]
    files.sort(key=lambda found: _mentions_of_labels(" ".join(found)), reverse=of_labels)
    return _first(files)


def _ids(texts: list[Text]) -> list[Text]:
    # A graph's "_key" is the type of its nodes.
    return [(key, text) for key, text in texts if isinstance(text, str) and _ID.search(key) and key != "_key"]


def _first(texts: list[Text]) -> str | None:
    return str(texts[0][1]) if texts else None


def _is_like_an_id(key: str, text: object) -> bool:
    return not isinstance(text, str) or bool(_LIKE_AN_ID.fullmatch(text)) or (key == "name" and len(text) < 80)


def _peculiar(texts: list[Text], dataset: Any, index: int, may_be_a_name: Callable[[str, Any], bool]) -> str | None:
    """A text or a number that no two of the samples compared have in common."""
    candidates = [(key, number, text) for (key, number), text in _numbered(texts).items() if may_be_a_name(key, text)]
    if not candidates or not (count := datasets.length(dataset)):
        return None
    indices = {index, max(index - 1, 0), min(index + 1, count - 1), *range(0, count, count // _OTHERS_COMPARED + 1)}
    others = [_numbered(_texts_of(dataset, at, _DEEPEST_WRAPPING)) for at in indices]
    for key, number, text in sorted(candidates, key=lambda found: not isinstance(found[2], str)):
        if len({other.get((key, number)) for other in others}) == len(others) > 2:
            return text if isinstance(text, str) else f"{key} {text}"
    return None


def _numbered(texts: Iterable[Text]) -> dict[tuple[str, int], Any]:
    """The parts of a tuple all have the same name."""
    counts = defaultdict[str, Iterator[int]](itertools.count)
    return {(key, next(counts[key])): text for key, text in texts}


def _beneath(dataset: Any, index: int) -> tuple[Any, int]:
    dataset, index = datasets.beneath_subsets(dataset, index)
    if not isinstance(dataset, ConcatDataset):
        return dataset, index
    part = bisect.bisect_right(dataset.cumulative_sizes, index)
    return _beneath(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])


def _is_a_row_number(entry: object) -> bool:
    is_single = type(entry) is int or getattr(entry, "ndim", None) == 0
    return is_single and datasets.whole_numbers(entry) is not None


def _is_a_plain_list(value: object) -> bool:
    """A subclass may load a sample when it is indexed."""
    return getattr(type(value), "__getitem__", None) in (list.__getitem__, tuple.__getitem__)


def _texts_of(dataset: Any, index: int, depth: int) -> Iterator[Text]:
    dataset, index = _beneath(dataset, index)
    if (count := datasets.length(dataset)) is None:
        return
    if _is_a_plain_list(dataset) or tables.is_table(dataset):
        entry = dataset[index] if _is_a_plain_list(dataset) else tables.row_of(dataset, index)
        yield from _texts_in("", entry, _DEEPEST_ENTRY)
        return
    attributes = _lists_of_the_code(type(dataset)) | getattr(dataset, "__dict__", {})
    columns = (each for each in attributes.values() if type(each) is dict and len(each) <= _MOST_PARTS)
    attributes = {key: column for each in columns for key, column in each.items() if type(key) is str} | attributes
    held = {name: value for name, value in attributes.items() if _has_length(value, count)}
    # With an order of its own, the dataset's Nth sample need not be its Nth file.
    if any(map(_is_a_shuffle, held.values())):
        return
    for name, value in held.items():
        if _is_a_plain_list(value) or isinstance(value, np.ndarray):
            yield from _texts_in(name, value[index], _DEEPEST_ENTRY)
        elif hasattr(type(value), "iloc"):
            entry = _row_of_frame(name, value, index, dataset)
            yield from _texts_in(name, entry.to_dict() if hasattr(entry, "to_dict") else entry, _DEEPEST_ENTRY)
        elif type(value) is dict and 0 in value and count - 1 in value:
            yield from _texts_in(name, value.get(index), _DEEPEST_ENTRY)
        elif depth and not isinstance(value, Mapping | Tensor):
            yield from _texts_of(value, index, depth - 1)


def _lists_of_the_code(kind: type) -> dict[str, Any]:
    """The globals and class attributes that its `__getitem__` names, as a notebook's dataset may."""
    getitem = inspect.getattr_static(kind, "__getitem__", None)
    if not inspect.isfunction(getitem):
        return {}
    names = getitem.__code__.co_names
    named = {name: inspect.getattr_static(kind, name, getitem.__globals__.get(name)) for name in names}
    return {
        name: each
        for name, each in named.items()
        if _is_a_plain_list(each) or isinstance(each, np.ndarray | Tensor) or hasattr(type(each), "iloc")
    }


def _row_of_frame(name: str, frame: Any, index: int, dataset: Any) -> Any:
    """A shuffled or filtered frame can be read by position or by label. Only the dataset's code tells which."""
    labels = frame.index
    names = {*getattr(getattr(type(dataset).__getitem__, "__code__", None), "co_names", ())}
    by_position, by_label = not names.isdisjoint({"iloc", "iat"}), not names.isdisjoint({"loc", "at"})
    if labels.inferred_type != "integer" or not labels.is_unique:
        return frame.iloc[index]
    # Not `_is_a_shuffle`, which sorts all the labels in Python. This runs for each sample that is named.
    if labels.is_monotonic_increasing or (labels.min(), labels.max()) != (0, len(labels) - 1):
        may_be_by_label = (by_label or name in names) and names.isdisjoint(_BY_POSITION)
        return None if may_be_by_label and labels[index] != index else frame.iloc[index]
    return None if by_position == by_label else (frame.iloc if by_position else frame.loc)[index]


def _texts_in(name: str, entry: Any, depth: int) -> Iterator[Text]:
    if isinstance(entry, str | os.PathLike):
        yield name, entry
    elif isinstance(entry, int | np.integer) and _NUMBERED.search(name):
        yield name, int(entry)
    elif depth and not isinstance(entry, Tensor | np.ndarray):
        for key, part in _parts_of(entry):
            own = key if isinstance(key, str) else ""
            if name and str(key) == "path":
                # A Hugging Face dataset keeps the file of each column under "path".
                own = f"{name}_path"
            yield from _texts_in(own, part, depth - 1)


def _parts_of(entry: Any) -> Iterable[tuple[Any, Any]]:
    keys, parts = trees.parts(entry) or ((), ())
    # A long list is the sample's content, such as its words.
    return zip(keys, parts, strict=True) if len(parts) <= _MOST_PARTS or not isinstance(keys, range) else ()


def _has_length(value: Any, count: int) -> bool:
    return hasattr(type(value), "__getitem__") and not isinstance(value, str) and datasets.length(value) == count


def _is_a_shuffle(value: Any) -> bool:
    if not isinstance(value, list | tuple | np.ndarray | Tensor) or getattr(value, "ndim", 1) != 1:
        return False
    first = datasets.whole_numbers(value[:_MOST_PARTS]) or []
    numbers = (datasets.whole_numbers(value) or []) if first and len({*first}) == len(first) else []
    return numbers != sorted(numbers) == [*range(len(numbers))]
