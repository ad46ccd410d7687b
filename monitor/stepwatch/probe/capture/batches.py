"""A batch as its loader gave it, and the few batches before it."""

from __future__ import annotations

import functools
import itertools
import re
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from msgspec import Struct
from torch import Tensor

from stepwatch.probe.capture import datasets
from stepwatch.probe.capture.budget import Budget, Kept, size_of
from stepwatch.probe.capture.field_names import Naming
from stepwatch.probe.runtime import trees
from stepwatch.probe.runtime.copies import Copy, copy_of
from stepwatch.probe.runtime.sites import Site, users_frame
from stepwatch.probe.runtime.torch_compat import is_cpu, is_nested
from stepwatch.probe.stats.transfers import readable
from stepwatch.schema.records import SavedPlace, valid_text

ALWAYS_COPIED_BYTES = 2**20
EARLIER_BATCHES = 3
_LABEL_BYTES = 2**12
"""Fields as small as this are copied even in a batch that is not."""
_NAMING_FIELD = re.compile(r"name|file|path|(^|[._])u?ids?$|key$", re.I)
_serials = itertools.count()


@dataclass(eq=False)
class Feed:
    """One DataLoader, over all its passes."""

    dataset: int = 0
    """Tells apart the datasets that one line evaluates."""
    evaluates: bool = False
    edited_in_place: bool = False
    """The script has been seen writing into this loader's batches, so even large ones have to be copied."""
    training_passes: int = 0
    first_fetched_at: FetchPlace | None = None
    turn: int = 0
    """Tells apart loaders that take turns on one line, as those of several tasks or clients do."""

    @property
    def trains(self) -> bool:
        return self.training_passes > 0


@dataclass(eq=False)
class Fetcher:
    """A thread that asks loaders for batches."""

    computes: bool = False
    """It calls models too, so unlike a prefetching thread it fetches for itself."""


@dataclass(eq=False)
class Pass:
    """One iteration over a loader."""

    feed: Feed
    iterator: weakref.ref[Any]
    dataset: datasets.Reference | None = None
    fetcher: Fetcher = field(default_factory=Fetcher)
    loader: weakref.ref[Any] | None = None
    length: int | None = None
    has_delivered: bool = False
    exhausted: bool = False
    counted: bool = False
    lookahead: int | None = None
    requests: dict[int, object] = field(default_factory=dict)
    """The sampler's keys, by the number of the task that will answer them."""
    waiting: list[Batch] = field(default_factory=list)
    """Fetched, and not yet seen to reach a model."""

    @property
    def in_progress(self) -> bool:
        return not self.exhausted and self.iterator() is not None


class FetchPlace(NamedTuple):
    """Where the script asks a loader for a batch. A replay knows the loader by it."""

    site: Site | None
    function: str
    grad_enabled: bool

    @classmethod
    def here(cls, beyond: int = 1) -> FetchPlace:
        frame = users_frame(beyond=beyond + 1)
        if frame is None:
            return cls(None, "", torch.is_grad_enabled())
        return _place(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name, torch.is_grad_enabled())

    def record(self, dataset_size: int | None) -> SavedPlace:
        return SavedPlace(self.function, self.site.text if self.site else "", self.grad_enabled, dataset_size)


class Outline(Struct, gc=False):
    """What is remembered of a batch once it has gone."""

    names: list[str]
    shapes: list[torch.Size | None]
    nbytes: int


class Batch:
    """With no `source`, it is what a model was called with in a loop that has no loader."""

    updates = 0
    was_exported = False
    """The script has turned one of its tensors into an array or a list."""
    batches_left: int | None = None
    fetched_at: FetchPlace | None = None
    custom_collate: Callable[[list[Any]], Any] | None = None

    def __init__(
        self,
        value: object,
        source: Pass | None = None,
        dataset: object = None,
        keys: object = None,
        *,
        budget: Budget | None = None,
        naming: Naming | None = None,
    ) -> None:
        """With no `budget`, it holds its tensors as they are."""
        self.serial, self.source, self.keys = next(_serials), source, keys
        self._dataset = source.dataset if source and source.dataset else datasets.Reference(dataset)
        self._held_dataset = None if self._dataset.is_weak and budget else dataset
        self.skeleton, self.paths, self.names, given = _taken_apart(value)
        if naming:
            self.names = _unique_names(naming.paths_in(self.skeleton))
        self.given = [*map(weakref.ref, given)]
        self.kept: list[Copy | Kept | Tensor] = []
        self._forms = [(None if is_nested(tensor) else tensor.shape, tensor.dtype) for tensor in given]
        self._copies: dict[int, Tensor] = {}
        self._was_modified = False
        self.nbytes = self.copied_bytes = 0
        for tensor in given:
            room = max(ALWAYS_COPIED_BYTES - self.copied_bytes, _LABEL_BYTES)
            if budget and (copy := copy_of(tensor, room)):
                self.kept.append(copy)
                self.copied_bytes += len(copy.data)
                continue
            self.nbytes += (size := size_of(tensor))
            if budget is None:
                self.kept.append(tensor.detach())
            elif source:
                is_copied = (source.feed.edited_in_place or size <= ALWAYS_COPIED_BYTES) and readable(
                    tensor
                ) is not None
                self.kept.append(budget.keep_from_loader(tensor, copy=is_copied))
            else:
                self.kept.append(budget.keep(tensor)[0])
        self.nbytes += self.copied_bytes

    @property
    def dataset(self) -> Any:
        """None once the script has let go of it."""
        return self._dataset.get() if self._held_dataset is None else self._held_dataset

    def hold_dataset(self) -> None:
        """For a step that has gone wrong: the script may drop its dataset before we look a sample up."""
        self._held_dataset = self.dataset

    def tensor(self, position: int) -> Tensor:
        """One that could not be kept comes as a meta tensor, which has its shape and no values."""
        kept = self.kept[position]
        if isinstance(kept, Copy):
            if position not in self._copies:
                self._copies[position] = kept.tensor()
            return self._copies[position]
        if (tensor := kept.get() if isinstance(kept, Kept) else kept) is not None:
            return tensor
        shape, dtype = self._forms[position]
        return torch.empty(shape or (), dtype=dtype, device="meta")

    @property
    def tensors(self) -> list[Tensor]:
        return [*map(self.tensor, range(len(self.kept)))]

    @property
    def missing_fields(self) -> list[str]:
        return [n for n, kept in zip(self.names, self.kept, strict=False) if type(kept) is Kept and kept.get() is None]

    @property
    def fields(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.tensors, strict=False))

    @property
    def modified(self) -> bool:
        return self._was_modified or any(kept.was_modified for kept in self._large())

    @property
    def may_be_disguised(self) -> bool:
        """Whether tensors can have been made from it in ways that no trace follows, as by a tokenizer."""
        return self.was_exported or any(type(leaf) is not trees.Leaf for _, leaf in trees.leaves(self.skeleton))

    def outline(self) -> Outline:
        return Outline(self.names, [shape for shape, _ in self._forms], self.nbytes)

    @property
    def is_private_copy(self) -> bool:
        return self.nbytes <= ALWAYS_COPIED_BYTES

    @property
    def size(self) -> int | None:
        """The number of rows. With batching switched off, one dataset item is the whole batch."""
        shapes = [tensor.shape for tensor in self.tensors if not is_nested(tensor) and tensor.dim()]
        lengths = Counter(shape[0] for shape in shapes)
        commonest = lengths.most_common(1)[0][0] if lengths else None
        if not isinstance(self.keys, list | tuple):
            return 1 if isinstance(self.keys, int) else commonest
        asked = len(self.keys)
        # Fewer rows than indices may also be a sequence-first layout, if the second dimension fits in every field.
        was_filtered = len(lengths) == 1 and len(shapes) < asked and any(asked not in shape[:2] for shape in shapes)
        return commonest if self.custom_collate and was_filtered and commonest and commonest < asked else asked

    def loader_indices(self) -> list[int] | None:
        return None if self.keys is None else datasets.whole_numbers(self.keys)

    def indices(self) -> list[int] | None:
        keys = self.loader_indices()
        return None if keys is None else [*map(self._dataset.index_of, keys)]

    def samples(self, positions: list[int]) -> list[int]:
        indices = self.indices() or []
        return [indices[position] for position in positions if position < len(indices)]

    def sample_names(self, rows: list[int], positions: list[int]) -> list[str]:
        size = self.size
        for path, leaf in trees.leaves(self.skeleton):
            column = self.tensor(leaf.position) if type(leaf) is trees.Leaf and self.kept else leaf
            named = bool(_NAMING_FIELD.search(trees.path_name(path)))
            if isinstance(column, Tensor):
                usable = named and is_cpu(column) and column.shape == (size,) and not column.is_floating_point()
                if usable and len(column.unique()) == size:
                    return [f"{trees.path_name(path)} {int(column[row])}" for row in rows]
            elif isinstance(column, list | tuple) and len(column) == size and (named or _look_like_files(column)):
                return [valid_text(str(column[row]))[:300] for row in rows]
        keys = self.loader_indices() or []
        files = [datasets.file_name(self.dataset, keys[at]) for at in positions if at < len(keys)]
        return [valid_text(file) for file in files if file]

    def feed_name(self, phase: str | None) -> str:
        """Steady across loaders that are built anew for each epoch. One function often evaluates several datasets."""
        line = self.fetched_at.site.line if self.fetched_at and self.fetched_at.site else 0
        feed = self.source.feed if self.source else Feed()
        if phase != "train":
            return f"line {line}, dataset {feed.dataset}"
        return f"line {line}, loader {feed.turn + 1}" if feed.turn else f"line {line}"

    def saved_place(self) -> SavedPlace | None:
        return self.fetched_at.record(self._dataset.length) if self.fetched_at else None

    @property
    def is_in_use(self) -> bool:
        """Whether the script still holds any of its tensors."""
        return any(reference() is not None for reference in self.given)

    @property
    def is_in_shared_memory(self) -> bool:
        return any(kept.is_shared for kept in self._large())

    def leave_shared_memory(self) -> None:
        """A container has 64 MB of it by default, and a loader's workers die when it is full."""
        self._was_modified = self.modified
        for kept in self._large():
            kept.leave_shared_memory()

    def retire(self) -> None:
        """Its step has passed every check. What it still holds is private memory of the host, within the budget."""
        self._held_dataset = None
        if self.copied_bytes < self.nbytes:
            self._was_modified = self.modified
            for kept in self._large():
                if kept.is_shared or ((tensor := kept.get()) is not None and not is_cpu(tensor)):
                    kept.release()

    def release(self) -> None:
        self.kept, self._copies, self._held_dataset = [], {}, None

    def _large(self) -> list[Kept]:
        return [kept for kept in self.kept if type(kept) is Kept] if self.copied_bytes < self.nbytes else []


class RecentBatches:
    """The last few batches. The budget may take the tensors of the large ones away."""

    def __init__(self, most_bytes: float) -> None:
        self._most_bytes = most_bytes
        self._batches: deque[Batch] = deque()
        self._held = 0

    def before(self, batch: Batch) -> list[Batch]:
        return [other for other in self._batches if other.serial < batch.serial]

    def add(self, batch: Batch) -> None:
        batches = self._batches
        if batch not in batches:
            batches.append(batch)
            self._held += batch.nbytes
        while len(batches) > EARLIER_BATCHES or self._held > self._most_bytes:
            self._held -= batches.popleft().nbytes


def as_one_value(args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """A call's arguments as a batch: the tensor itself, a tuple, or a dict if any were given by name."""
    if kwargs:
        return dict([*enumerate(args), *kwargs.items()])
    return args[0] if len(args) == 1 and isinstance(args[0], Tensor) else tuple(args)


@functools.lru_cache(maxsize=256)
def _place(filename: str, line: int, function: str, grad_enabled: bool) -> FetchPlace:
    return FetchPlace(Site(filename, line), function, grad_enabled)


def _taken_apart(value: Any) -> tuple[Any, list[tuple[Any, ...]], list[str], list[Tensor]]:
    kind: type = type(value)
    if kind in (list, tuple, dict) and value:
        tensors = list(value.values() if kind is dict else value)
        if trees.TENSORS.issuperset(map(type, tensors)):
            return *_flat_layout(kind, tuple(value) if kind is dict else range(len(value))), tensors
    skeleton, tensors = trees.split(value, arrays=True)
    return *_layout(skeleton), tensors


@functools.lru_cache(maxsize=256)
def _flat_layout(kind: type, keys: Sequence[Any]) -> tuple[Any, list[tuple[Any, ...]], list[str]]:
    return _layout(trees.flat(kind, keys))


def _layout(skeleton: Any) -> tuple[Any, list[tuple[Any, ...]], list[str]]:
    paths = [path for path, leaf in trees.leaves(skeleton) if type(leaf) is trees.Leaf]
    return skeleton, paths, _unique_names(paths)


def _unique_names(paths: list[tuple[Any, ...]]) -> list[str]:
    names = [valid_text(trees.path_name(path)) for path in paths]
    return names if len(set(names)) == len(names) else [f"{name}#{position}" for position, name in enumerate(names)]


def _look_like_files(column: list[Any] | tuple[Any, ...]) -> bool:
    return all(isinstance(item, str) and re.search(r"\.\w{2,5}$", item) for item in column)
