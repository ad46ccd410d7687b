"""Steps' numbers as arrays, which can be merged again and again without losing a spike or a NaN."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from stepwatch.daemon.storage.histograms import distinct
from stepwatch.schema.records import Memory, Stats, Step
from stepwatch.schema.summaries import Quantity, Table, Topic

_CURVES = (
    *("loss", "learning_rate", "gradient_norm", "loss_scale", "seconds", "data_seconds", "output"),
    *("update", "update_loss", "update_gradient_norm"),
)
_curves_of = operator.attrgetter(*_CURVES)
_numbers_of = operator.attrgetter("min", "max", "mean", "nan", "inf")
NAME, FIRST, LAST = range(3)
MIN, MAX, MEAN, COUNT, NAN, INF = range(6)

Column = tuple[str, Sequence[int], Sequence[float | Stats | None]]
"""A quantity's name, the steps' numbers, and its reading at each."""


def _curves(steps: Sequence[Step]) -> list[Column]:
    numbers = [step.step for step in steps]
    return list(zip(_CURVES, itertools.repeat(numbers), zip(*map(_curves_of, steps), strict=True), strict=False))


def _memory(steps: Sequence[Step]) -> list[Column]:
    numbers = [step.step for step in steps if step.memory]
    rows = [msgspec.structs.astuple(step.memory) for step in steps if step.memory]
    return list(zip(Memory.__struct_fields__, itertools.repeat(numbers), zip(*rows, strict=True), strict=False))


def _named(table: str, part: str | None = None) -> Callable[[Sequence[Step]], list[Column]]:
    def columns(steps: Sequence[Step]) -> list[Column]:
        found: dict[str, tuple[list[int], list[float | Stats | None]]] = {}
        for step in filter(operator.attrgetter(table), steps):
            for name, value in getattr(step, table).items():
                numbers, readings = found.get(name) or found.setdefault(name, ([], []))
                numbers.append(step.step)
                readings.append(getattr(value, part) if part else value)
        return [(name, *column) for name, column in found.items()]

    return columns


TOPICS: dict[Topic, Callable[[Sequence[Step]], list[Column]]] = {
    "curves": _curves,
    "metrics": _named("metrics"),
    "inputs": _named("fields"),
    "memory": _memory,
    "activations": _named("layers", "activation"),
    "gradients": _named("layers", "gradient_norm"),
    "weights": _named("layers", "weight_norm"),
}


class _Stored(msgspec.Struct, array_like=True):
    names: list[str]
    dtypes: dict[str, str]
    places: bytes
    values: bytes


@dataclass(frozen=True)
class SeriesArrays:
    """Each column of the two arrays is one quantity over one stretch of steps."""

    names: list[str]
    dtypes: dict[str, str]
    places: NDArray[np.int64]
    """NAME, FIRST and LAST."""
    values: NDArray[np.float64]
    """MIN to INF. With no finite reading, MIN is +inf and MAX is -inf, which merging passes over."""

    def __len__(self) -> int:
        return int(self.places.shape[1])

    @property
    def breadth(self) -> int:
        return len(self.names)

    @classmethod
    def of(cls, steps: Sequence[Step], topic: Topic) -> SeriesArrays:
        names: list[str] = []
        dtypes: dict[str, str] = {}
        plain, tensors = _Gathered(), _Gathered()
        for name, numbers, readings in TOPICS[topic](steps):
            if (missing := readings.count(None)) == len(readings):
                continue
            if missing:
                numbers = [number for number, reading in zip(numbers, readings, strict=True) if reading is not None]
                readings = [reading for reading in readings if reading is not None]
            if isinstance(latest := readings[-1], Stats):
                dtypes[name] = latest.dtype
            (tensors if name in dtypes else plain).add(len(names), numbers, readings)
            names.append(name)
        places = np.concatenate([plain.places(), tensors.places()], axis=1)
        return cls(names, dtypes, places, np.concatenate([_of_numbers(plain), _of_tensors(tensors)], axis=1))

    @classmethod
    def joined(cls, parts: Sequence[SeriesArrays]) -> SeriesArrays:
        """`parts` is not empty, and is in the order of the steps."""
        if len(parts) == 1:
            return parts[0]
        index: dict[str, int] = {}
        dtypes: dict[str, str] = {}
        renamed, names, mapping = [], None, np.empty(0, np.int64)
        for part in parts:
            if part.names != names:
                names = part.names
                mapping = np.array([index.setdefault(name, len(index)) for name in names], np.int64)
            dtypes |= part.dtypes
            renamed.append(mapping[part.places[NAME]])
        places = np.concatenate([part.places for part in parts], axis=1)
        places[NAME] = np.concatenate(renamed)
        return cls(list(index), dtypes, places, np.concatenate([part.values for part in parts], axis=1))

    @classmethod
    def decode(cls, data: bytes) -> SeriesArrays:
        stored = msgspec.msgpack.decode(data, type=_Stored)
        places, values = np.frombuffer(stored.places, "<i8"), np.frombuffer(stored.values, "<f8")
        return cls(stored.names, stored.dtypes, places.reshape(3, -1), values.reshape(6, -1))

    def encode(self) -> bytes:
        places, values = self.places.astype("<i8").tobytes(), self.values.astype("<f8").tobytes()
        return msgspec.msgpack.encode(_Stored(self.names, self.dtypes, places, values))

    def span(self) -> tuple[int, int]:
        return int(self.places[FIRST].min()), int(self.places[LAST].max())

    def within(self, first: int, last: int) -> SeriesArrays:
        chosen = (self.places[FIRST] >= first) & (self.places[FIRST] <= last)
        return (
            self
            if chosen.all()
            else SeriesArrays(self.names, self.dtypes, self.places[:, chosen], self.values[:, chosen])
        )

    def grouped(self, width: int) -> SeriesArrays:
        """One column for each quantity in each stretch of `width` steps, ordered by quantity and then by stretch."""
        if not len(self):
            return self
        places, values, stretches = self.places, self.values, self.places[FIRST] // width
        # A stored segment is in order already.
        if not ((advances := _advances(places[NAME], stretches)) >= 0).all():
            order = np.lexsort((stretches, places[NAME]))
            places, values = places.take(order, 1), values.take(order, 1)
            advances = _advances(places[NAME], stretches[order])
        if advances.all():
            return SeriesArrays(self.names, self.dtypes, places, values)
        begins = np.concatenate([[True], advances > 0])
        starts = np.flatnonzero(begins)
        low, high = np.minimum.reduceat(values[MIN], starts), np.maximum.reduceat(values[MAX], starts)
        groups = np.cumsum(begins) - 1
        counts = [np.bincount(groups, row) for row in values[COUNT:]]
        # Shares and not sums, which could overflow. Rounding must not move the mean of a constant.
        shares = values[COUNT] / np.maximum(counts[0], 1)[groups]
        mean = np.bincount(groups, values[MEAN] * shares)
        mean = np.where(counts[0] > 0, np.minimum(np.maximum(mean, low), high), 0)
        first, last = np.minimum.reduceat(places[FIRST], starts), np.maximum.reduceat(places[LAST], starts)
        places = np.stack([places[NAME, starts], first, last])
        return SeriesArrays(self.names, self.dtypes, places, np.stack([low, high, mean, *counts]))

    def table(self, width: int) -> Table:
        grouped = self.grouped(width)
        places, values = grouped.places, grouped.values
        numbers = places[FIRST] // width
        numbers, stretches = distinct(numbers - numbers.min() if len(grouped) else numbers)
        firsts, lasts = np.full(len(numbers), np.iinfo(np.int64).max), np.zeros(len(numbers), np.int64)
        np.minimum.at(firsts, stretches, places[FIRST])
        np.maximum.at(lasts, stretches, places[LAST])
        bounds = np.where(values[COUNT] > 0, values[:COUNT], 0)
        counts = np.minimum(values[COUNT:], 2**62).astype(np.int64)
        edges = itertools.pairwise(np.searchsorted(places[NAME], np.arange(len(self.names) + 1)).tolist())
        quantities, rows = {}, (stretches, *bounds, *counts)
        for name, (start, end) in zip(self.names, edges, strict=True):
            if end > start:
                quantities[name] = Quantity(*[row[start:end].tolist() for row in rows])
                quantities[name].dtype = self.dtypes.get(name)
        return Table(width, firsts.tolist(), lasts.tolist(), quantities)


class _Gathered:
    """Many columns end to end, so that NumPy is called once however many layers there are."""

    def __init__(self) -> None:
        self.names: list[int] = []
        self.lengths: list[int] = []
        self.numbers: list[int] = []
        self.readings: list[object] = []

    def add(self, name: int, numbers: Sequence[int], readings: Sequence[object]) -> None:
        self.names.append(name)
        self.lengths.append(len(numbers))
        self.numbers += numbers
        self.readings += readings

    def places(self) -> NDArray[np.int64]:
        numbers = np.array(self.numbers, np.int64)
        return np.stack([np.repeat(np.array(self.names, np.int64), self.lengths), numbers, numbers])


def _advances(names: NDArray[np.int64], stretches: NDArray[np.int64]) -> NDArray[np.int64]:
    """Above 0 where a column comes after the one before it, and 0 where the two belong together."""
    return np.where(names[1:] == names[:-1], np.diff(stretches), np.diff(names))


def _of_numbers(gathered: _Gathered) -> NDArray[np.float64]:
    numbers = np.array(gathered.readings, np.float64)
    return _columns(np.isfinite(numbers), numbers, numbers, numbers, np.isnan(numbers), np.isinf(numbers))


def _of_tensors(gathered: _Gathered) -> NDArray[np.float64]:
    flat = itertools.chain.from_iterable(map(_numbers_of, gathered.readings))
    low, high, mean, nan, inf = np.fromiter(flat, np.float64).reshape(-1, 5).T
    with np.errstate(invalid="ignore"):
        mean = np.where(np.isfinite(mean), mean, low / 2 + high / 2)
    return _columns(np.isfinite(low) & np.isfinite(high), low, high, mean, nan, inf)


def _columns(finite: NDArray[np.bool_], *rows: NDArray[np.float64] | NDArray[np.bool_]) -> NDArray[np.float64]:
    low, high, mean, nan, inf = rows
    bounds = np.where(finite, low, np.inf), np.where(finite, high, -np.inf), np.where(finite, mean, 0.0)
    return np.stack([*bounds, finite, nan, inf])
