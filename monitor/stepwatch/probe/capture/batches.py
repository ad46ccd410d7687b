"""A batch as its loader gave it, and the marks by which its tensors are known again."""

from __future__ import annotations

import functools
import itertools
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwatch.probe.capture import datasets, sample_names
from stepwatch.probe.capture.budget import Budget, Kept, size_of
from stepwatch.probe.capture.field_names import Naming
from stepwatch.probe.loop.passes import Pass
from stepwatch.probe.runtime import sites, trees
from stepwatch.probe.runtime.copies import bytes_of, tensor_from
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.runtime.torch_compat import Loading, dtype_of, is_cpu, is_nested
from stepwatch.probe.stats.labels import LABEL_NAME
from stepwatch.probe.stats.tensors import OfCopy
from stepwatch.probe.stats.transfers import readable
from stepwatch.schema.records import SavedPlace, valid_text

ALWAYS_COPIED_BYTES = 2**20
_LABEL_BYTES = 2**12
"""Fields as small as this are copied even in a batch that is not."""
_NAMING_FIELD = re.compile(r"name|file|path|(^|[._])u?ids?$|key$", re.I)
next_serial = itertools.count().__next__


class FetchPlace(NamedTuple):
    """Where the script asks a loader for a batch. A replay knows the loader by it."""

    site: Site | None
    grad_enabled: bool

    @classmethod
    def here(cls) -> FetchPlace:
        return cls(sites.here(), torch.is_grad_enabled())

    def record(self, dataset: datasets.Reference) -> SavedPlace:
        kind = dataset.label.kind if dataset.label else ""
        if (site := self.site) is None:
            return SavedPlace("", "", self.grad_enabled, dataset.length, "", kind)
        library_function = site.in_library.function if site.in_library else ""
        return SavedPlace(site.function, site.text, self.grad_enabled, dataset.length, library_function, kind)


class Edits:
    """Whether the script has been seen writing into a loader's batches, so that even large ones have to be copied."""

    were_seen = False

    def note(self) -> None:
        self.were_seen = True


@dataclass(frozen=True, slots=True)
class Origin:
    """What the batches have in common that one pass gives at one place."""

    dataset: datasets.Reference
    loading: Loading | None = None
    """Its `dataset` is not to be used: in a batch that is kept, it is None."""
    source: Pass[Batch] | None = None
    place: FetchPlace | None = None
    edits: Edits | None = None
    training_name: str = ""
    evaluation_name: str = ""
    """Its loader's name in the step records."""

    @property
    def batch_size(self) -> int | None:
        return self.loading.batch_size if self.loading else None


_NO_LOADER = Origin(datasets.Reference(None))


class Batch:
    """With no `source`, it is what a model was called with in a loop that has no loader."""

    was_exported = False
    """The script has turned one of its tensors into an array or a list."""
    had_a_fault = False
    _was_modified = False
    _rebuilt: dict[int, Tensor] | None = None

    def __init__(
        self,
        value: Any,
        origin: Origin = _NO_LOADER,
        keys: object = None,
        budget: Budget | None = None,
        naming: Naming | None = None,
        dataset: object = None,
        batches_left: int | None = None,
    ) -> None:
        """With no `budget`, it holds its tensors as they are. `dataset` is given where it has to be held."""
        self.serial, self.origin, self.source, self.keys = next_serial(), origin, origin.source, keys
        self.batches_left, self._held_dataset = batches_left, dataset
        kind: type = type(value)
        given = [*value.values()] if kind is dict else value
        if (kind is list or kind is tuple or kind is dict) and given and trees.TENSORS.issuperset(map(type, given)):
            self.skeleton, self.paths, self.names = _flat_layout(kind, tuple(value) if kind is dict else len(value))
        else:
            skeleton, given = trees.split(value, arrays=True)
            self.skeleton, self.paths, self.names = _layout(skeleton)
        if naming:
            self.names = _unique_names(naming.paths_in(self.skeleton))
        self.given = [*map(weakref.ref, given)]
        self.kept: list[OfCopy | Kept | Tensor] = []
        self.shapes: list[Any] = []
        self._large: list[Kept] = []
        self._dtypes = [*map(dtype_of, given)]
        copied = others = 0
        for tensor in given:
            if budget and (data := bytes_of(tensor, max(ALWAYS_COPIED_BYTES - copied, _LABEL_BYTES))):
                self.kept.append(OfCopy(data, tensor.dtype))
                self.shapes.append(tensor.shape)
                copied += len(data)
            else:
                others += self._keep(tensor, budget)
        self.copied_bytes, self.nbytes = copied, copied + others
        self.holds_more_than_copies = bool(self._large) or dataset is not None

    def _keep(self, tensor: Tensor, budget: Budget | None) -> int:
        size, edits = size_of(tensor), self.origin.edits
        self.shapes.append(None if is_nested(tensor) else tensor.shape)
        if budget is None:
            self.kept.append(tensor.detach())
            return size
        if edits:
            is_copied = (edits.were_seen or size <= ALWAYS_COPIED_BYTES) and readable(tensor) is not None
            kept = budget.keep_from_loader(tensor, copy=is_copied)
        else:
            kept = budget.keep(tensor)[0]
        self._large.append(kept)
        self.kept.append(kept)
        return size

    @property
    def dataset(self) -> Any:
        """None once the script has let go of it."""
        return self.origin.dataset.get() if self._held_dataset is None else self._held_dataset

    @property
    def custom_collate(self) -> Callable[[list[Any]], Any] | None:
        return self.origin.loading.custom_collate if self.origin.loading else None

    def kept_tensor(self, position: int) -> Tensor | None:
        kept = self.kept[position] if self.kept else None
        if isinstance(kept, OfCopy):
            rebuilt = self._rebuilt = self._rebuilt or {}
            if position not in rebuilt:
                rebuilt[position] = tensor_from(kept.data, kept.dtype, self.shapes[position])
            return rebuilt[position]
        return kept.get() if isinstance(kept, Kept) else kept

    def is_copied(self, position: int) -> bool:
        kept = self.kept[position] if self.kept else None
        return isinstance(kept, OfCopy) or (isinstance(kept, Kept) and kept.is_copy)

    def tensor(self, position: int) -> Tensor:
        """One that could not be kept comes as a meta tensor, which has its shape and no values."""
        if (tensor := self.kept_tensor(position)) is not None:
            return tensor
        return torch.empty(self.shapes[position] or (), dtype=self._dtypes[position], device="meta")

    @property
    def tensors(self) -> list[Tensor]:
        return [*map(self.tensor, range(len(self.kept)))]

    @property
    def fields(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.tensors, strict=False))

    @property
    def missing_fields(self) -> list[str]:
        return [n for n, kept in zip(self.names, self.kept, strict=False) if type(kept) is Kept and kept.get() is None]

    def labels(self) -> Tensor | None:
        """The field that most likely holds the labels, for a step whose loss is hand-written."""
        names = self.names if len(self.kept) > 1 else []
        name = next((name for name in names if LABEL_NAME.search(name)), "1" if len(names) == 2 else None)
        return readable(self.tensor(names.index(name))) if name in names else None

    @property
    def modified(self) -> bool:
        return self._was_modified or any(kept.was_modified for kept in self._large)

    @property
    def may_be_disguised(self) -> bool:
        """Whether tensors can have been made from it in ways that no trace follows, as by a tokenizer."""
        return self.was_exported or any(type(leaf) is not trees.Leaf for _, leaf in trees.leaves(self.skeleton))

    @property
    def is_ready_made(self) -> bool:
        """Batching is switched off, and the dataset's one item is a batch: several fields with as many rows each."""
        shapes = [[*(shape or ())] for shape in self.shapes]
        has_rows = len(shapes) > 1 and len({tuple(shape[:1]) for shape in shapes}) == 1 and max(map(len, shapes)) > 1
        return isinstance(self.keys, int) and has_rows and shapes[0][0] > 1

    @property
    def size(self) -> int | None:
        """The number of rows."""
        shapes = [shape for shape in self.shapes if shape]
        lengths = Counter(shape[0] for shape in shapes)
        commonest = lengths.most_common(1)[0][0] if lengths else None
        if not isinstance(self.keys, list | tuple):
            return 1 if isinstance(self.keys, int) and not self.is_ready_made else commonest
        asked = len(self.keys)
        # Fewer rows than indices may also be a sequence-first layout, if the second dimension fits in every field.
        was_filtered = len(lengths) == 1 and len(shapes) < asked and any(asked not in shape[:2] for shape in shapes)
        return commonest if self.custom_collate and was_filtered and commonest and commonest < asked else asked

    @property
    def is_from_next(self) -> bool:
        site = self.origin.place and self.origin.place.site
        return bool(site and "next(" in site.text)

    @property
    def is_left_over(self) -> bool:
        """It is the last of its pass, and has fewer samples than the others."""
        return self.batches_left == 0 and 0 < len(self.loader_indices() or ()) < (self.origin.batch_size or 0)

    def loader_indices(self) -> list[int] | None:
        return None if self.keys is None else datasets.whole_numbers(self.keys)

    def indices(self) -> list[int] | None:
        keys = self.loader_indices()
        return None if keys is None else [*map(self.origin.dataset.index_of, keys)]

    def samples(self, positions: Sequence[int]) -> list[int]:
        indices = [] if self.is_ready_made else self.indices() or []
        return [indices[position] for position in positions if position < len(indices)]

    def sample_names(self, rows: Sequence[int], positions: Sequence[int], field: str | None) -> list[str]:
        size = self.size
        if len(rows) == len(positions) and (files := self.files_of(field, rows)):
            return files
        for path, leaf in sample_names.columns_in(self.skeleton) if len(rows) == len(positions) else ():
            column = self.tensor(leaf.position) if type(leaf) is trees.Leaf and self.kept else leaf
            is_blank = isinstance(column, list | tuple) and not any(map(str, column))
            named = bool(_NAMING_FIELD.search(trees.path_name(path))) and not is_blank
            if path[-1:] == ("__key__",) and (records := self._records(path[:-1], rows)):
                return records
            if isinstance(column, Tensor):
                usable = named and is_cpu(column) and column.shape == (size,) and not column.is_floating_point()
                if usable and len(column.unique()) == size:
                    return [f"{trees.path_name(path)} {int(column[row])}" for row in rows]
            elif isinstance(column, list | tuple) and len(column) == size and (named or _look_like_files(column)):
                return [str(column[row])[:300] for row in rows]
        keys = self.loader_indices() or []
        of_labels = self.holds_labels(field)
        own = keys if self.is_ready_made else [keys[at] for at in positions if at < len(keys)]
        names = [name for key in own if (name := sample_names.name_of(self.dataset, key, of_labels=of_labels))]
        if names or not size or len(rows) != len(positions):
            return names
        return [n for row in rows if (n := sample_names.name_in_list(self.skeleton, size, row, of_labels=of_labels))]

    def files_of(self, field: str | None, rows: Sequence[int]) -> list[str]:
        """Where the batch lists the files that this field was read from."""
        for path, column in sample_names.columns_in(self.skeleton):
            is_a_column = isinstance(column, list | tuple) and len(column) == self.size
            if is_a_column and sample_names.is_about(trees.path_name(path), field) and _look_like_files(column):
                return [str(column[row])[:300] for row in rows]
        return []

    def holds_labels(self, field: str | None) -> bool:
        return bool(field and (LABEL_NAME.search(field) or "mask" in field or (field, len(self.names)) == ("1", 2)))

    def _records(self, parent: tuple[Any, ...], rows: Sequence[int]) -> list[str]:
        """A stream's keys, each with its shard."""
        found = sample_names.columns_in(self.skeleton)
        columns = {path[-1]: leaf for path, leaf in found if path and path[:-1] == parent and type(leaf) is list}
        records = ({key: column[row] for key, column in columns.items() if len(column) == self.size} for row in rows)
        return [*filter(None, map(sample_names.name_of_record, records))]

    def saved_place(self) -> SavedPlace | None:
        return self.origin.place.record(self.origin.dataset) if self.origin.place else None

    @property
    def is_in_use(self) -> bool:
        """Whether the script still holds any of its tensors."""
        return any(reference() is not None for reference in self.given)

    @property
    def is_in_shared_memory(self) -> bool:
        return any(kept.is_shared for kept in self._large)

    def note_export(self) -> None:
        self.was_exported = True

    def note_fault(self) -> None:
        self.had_a_fault = True

    def hold_dataset(self) -> None:
        """For a step that has gone wrong: the script may drop its dataset before we look a sample up."""
        self._held_dataset, self.holds_more_than_copies = self.dataset, True

    def leave_shared_memory(self) -> None:
        """A container has 64 MB of it by default, and a loader's workers die when it is full."""
        self._note_edits()
        for kept in self._large:
            kept.leave_shared_memory()

    def retire(self) -> None:
        """Its step has passed every check. What it still holds is private memory of the host, within the budget."""
        self._held_dataset = None
        if self._large:
            self._note_edits()
            for kept in self._large:
                if kept.is_shared or not kept.is_on_host:
                    kept.release()

    def release(self) -> None:
        self.kept, self._large, self._rebuilt, self._held_dataset = [], [], None, None

    def _note_edits(self) -> None:
        self._was_modified = self.modified
        if self._was_modified and self.origin.edits:
            self.origin.edits.note()


class Marks:
    """Which batch a tensor was made from, while the tensor lives. A mark survives `.to(device)` in a prefetcher."""

    def __init__(self) -> None:
        self.by_id: dict[int, tuple[weakref.ref[Tensor], weakref.ref[Batch], int | None, int | None]] = {}
        """With the position of the field that the tensor is, and of the one that it is or is a copy of."""
        self._sweep_at = 0

    def mark_fields(self, batch: Batch) -> None:
        marks, reference = self.by_id, weakref.ref(batch)
        for position, given in enumerate(batch.given):
            marks[id(given())] = (given, reference, position, position)
        if len(marks) > self._sweep_at:
            self._sweep()

    def pass_on(self, inputs: Sequence[Tensor], results: Iterable[Tensor], *, is_a_copy: bool = False) -> None:
        """With `is_a_copy`, the results have the first input's values."""
        if len(batches := self.of(inputs)) == 1:
            field = self.field_of(inputs[0]) if is_a_copy else None
            for tensor in results:
                # A scalar may be a total over several batches.
                if tensor.dim() and not tensor.requires_grad and not self.of([tensor]):
                    self.by_id[id(tensor)] = (weakref.ref(tensor), weakref.ref(batches[0]), None, field)
            if len(self.by_id) > self._sweep_at:
                self._sweep()

    def forget(self, tensor: Tensor) -> None:
        self.by_id.pop(id(tensor), None)

    def field_of(self, tensor: Tensor) -> int | None:
        """The position of the field whose values it has, also once that batch has gone."""
        mark = self.by_id.get(id(tensor))
        return mark[3] if mark and mark[0]() is tensor else None

    def of(self, tensors: Iterable[Tensor]) -> list[Batch]:
        found: list[Batch] = []
        for tensor in tensors:
            mark = self.by_id.get(id(tensor))
            if mark and mark[0]() is tensor and (batch := mark[1]()) and batch not in found:
                found.append(batch)
        return found

    def _sweep(self) -> None:
        for key, mark in self.by_id.copy().items():
            if mark[0]() is None and self.by_id.get(key) is mark:
                self.by_id.pop(key, None)
        self._sweep_at = 2 * len(self.by_id) + 256


def as_one_value(args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """A call's arguments as a batch: the tensor itself, a tuple, or a dict if any were given by name."""
    if kwargs:
        return dict([*enumerate(args), *kwargs.items()])
    return args[0] if len(args) == 1 and isinstance(args[0], Tensor) else tuple(args)


@functools.lru_cache(maxsize=256)
def _flat_layout(kind: type, keys: int | tuple[Any, ...]) -> tuple[Any, list[tuple[Any, ...]], list[str]]:
    return _layout(trees.flat(kind, range(keys) if isinstance(keys, int) else keys))


def _layout(skeleton: Any) -> tuple[Any, list[tuple[Any, ...]], list[str]]:
    paths = [path for path, leaf in trees.leaves(skeleton) if type(leaf) is trees.Leaf]
    return skeleton, paths, _unique_names(paths)


def _unique_names(paths: list[tuple[Any, ...]]) -> list[str]:
    names = [valid_text(trees.path_name(path)) for path in paths]
    if len({*names}) == len(names):
        return names
    # A graph keeps its data right in a private store, and its notes on how that was joined further down in another.
    depths = [next((at for at, key in enumerate(path[::-1]) if str(key).startswith("_")), 0) for path in paths]
    firsts = {names[at]: at for at in sorted(range(len(names)), key=lambda at: (-depths[at], -at))}
    return [name if firsts[name] == position else f"{name}#{position}" for position, name in enumerate(names)]


def _look_like_files(column: list[Any] | tuple[Any, ...]) -> bool:
    return all(isinstance(item, str) and re.search(r"\.\w{2,5}$", item) for item in column)
