"""A batch as its loader gave it, and the few batches before it."""

from __future__ import annotations

import functools
import itertools
import re
import shutil
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from msgspec import Struct
from torch import Tensor

from stepwatch.probe import datasets, internals, trees
from stepwatch.probe.copies import Copy, copy_of
from stepwatch.probe.internals import is_cpu, is_nested
from stepwatch.probe.readings import readable
from stepwatch.probe.sites import Site, users_frame
from stepwatch.records import SavedPlace, valid_text

ALWAYS_COPIED_BYTES = 2**20
EARLIER_BATCHES = 3
_NAMING_FIELD = re.compile(r"name|file|path|(^|[._])u?ids?$|key$", re.I)
_serials = itertools.count()


@dataclass(eq=False)
class Feed:
    """One DataLoader, over all its passes."""

    dataset: int = 0
    has_workers: bool = False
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

    @property
    def has_steady_batches(self) -> bool:
        """Nothing has been seen to change them. Without workers, the next batch may be made in the same memory."""
        return self.has_workers and (self.trains or self.evaluates) and not self.edited_in_place


@dataclass(eq=False)
class Pass:
    """One iteration over a loader."""

    feed: Feed
    iterator: weakref.ref[Any]
    length: int | None = None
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

    def record(self, dataset: object) -> SavedPlace:
        return SavedPlace(
            self.function, self.site.text if self.site else "", self.grad_enabled, datasets.length(dataset)
        )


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

    def __init__(self, value: object, source: Pass | None = None, dataset: object = None, keys: object = None) -> None:
        self.serial, self.source, self.dataset, self.keys = next(_serials), source, dataset, keys
        self.skeleton, self.paths, self.names, given = _taken_apart(value)
        self.given = [*map(weakref.ref, given)]
        self.kept: list[Copy | Tensor] = []
        self.nbytes = self.copied_bytes = 0
        self._shared: list[tuple[Tensor, int]] = []
        """Those that the script can still write into, with their versions."""
        for tensor in given:
            if source and (copy := copy_of(tensor, ALWAYS_COPIED_BYTES)):
                self.kept.append(copy)
                self.copied_bytes += len(copy.data)
                continue
            kept = _kept(tensor, source.feed.edited_in_place) if source else tensor.detach()
            self.kept.append(kept)
            self._shared.append((kept, internals.version(kept)))
            self.nbytes += _bytes(kept)
        self.nbytes += self.copied_bytes

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        return [kept.tensor() if isinstance(kept, Copy) else kept for kept in self.kept]

    @property
    def fields(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.tensors, strict=False))

    @property
    def modified(self) -> bool:
        return bool(self._shared) and any(internals.version(tensor) != seen for tensor, seen in self._shared)

    @property
    def may_be_disguised(self) -> bool:
        """Whether tensors can have been made from it in ways that no trace follows, as by a tokenizer."""
        return self.was_exported or any(type(leaf) is not trees.Leaf for _, leaf in trees.leaves(self.skeleton))

    def outline(self) -> Outline:
        shapes = [kept.shape if type(kept) is Copy or not is_nested(cast(Tensor, kept)) else None for kept in self.kept]
        return Outline(self.names, shapes, self.nbytes)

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
        return None if keys is None else [datasets.beneath_subsets(self.dataset, key)[1] for key in keys]

    def samples(self, positions: list[int]) -> list[int]:
        indices = self.indices() or []
        return [indices[position] for position in positions if position < len(indices)]

    def sample_names(self, rows: list[int], positions: list[int]) -> list[str]:
        size = self.size
        for path, leaf in trees.leaves(self.skeleton):
            column = self.tensors[leaf.position] if type(leaf) is trees.Leaf and self.tensors else leaf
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

    def release(self) -> None:
        self.kept, self.tensors, self._shared = [], [], []


class RecentBatches:
    """The last few batches, under a cap in bytes."""

    def __init__(self, most_bytes: float) -> None:
        self._most_bytes = most_bytes
        self._batches: deque[Batch] = deque()
        self._held = 0
        self._may_hold_shared = _free_shared_memory() > 4 * most_bytes

    def before(self, batch: Batch) -> list[Batch]:
        return [other for other in self._batches if other.serial < batch.serial]

    def add(self, batch: Batch) -> None:
        # A container has 64 MB of /dev/shm by default, and workers die when it is full. GPU memory is dearer still.
        batches = self._batches
        if batch in batches or (batch.copied_bytes < batch.nbytes and not all(map(self._may_hold, batch.kept))):
            return
        batches.append(batch)
        self._held += batch.nbytes
        while len(batches) > EARLIER_BATCHES or self._held > self._most_bytes:
            self._held -= batches.popleft().nbytes

    def _may_hold(self, kept: Copy | Tensor) -> bool:
        if isinstance(kept, Copy):
            return True
        return is_cpu(kept) and (self._may_hold_shared or kept.is_sparse or not kept.is_shared())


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


def _kept(tensor: Tensor, copy_all: bool) -> Tensor:
    values = tensor.detach()
    worth_copying = is_cpu(tensor) and (copy_all or _bytes(tensor) <= ALWAYS_COPIED_BYTES)
    return values.clone() if worth_copying and readable(values) is not None else values


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _unique_names(paths: list[tuple[Any, ...]]) -> list[str]:
    names = [valid_text(trees.path_name(path)) for path in paths]
    return names if len(set(names)) == len(names) else [f"{name}#{position}" for position, name in enumerate(names)]


def _look_like_files(column: list[Any] | tuple[Any, ...]) -> bool:
    return all(isinstance(item, str) and re.search(r"\.\w{2,5}$", item) for item in column)


def _free_shared_memory() -> float:
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return float("inf")
