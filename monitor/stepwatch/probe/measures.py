"""A tensor's statistics. The training thread only takes the values; the arithmetic can wait for another thread."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwatch.probe.copies import Copy, copy_of
from stepwatch.probe.internals import is_cpu
from stepwatch.probe.readings import Reading, Readings, Values, dtype_name, readable, sample_stride, subsample
from stepwatch.records import Stats

MOMENT_SAMPLE = 2048
LARGEST_COPIED_BYTES = 2**15


class Measure:
    """An exact range, and moments from a bounded sample."""

    __slots__ = ()
    ready = True

    @property
    def has_nan(self) -> bool:
        raise NotImplementedError

    def stats(self) -> Stats | None:
        raise NotImplementedError


class OfCopy(Measure):
    __slots__ = ("copy", "known")

    def __init__(self, copy: Copy) -> None:
        self.copy = copy
        self.known: Stats | None = None

    @property
    def has_nan(self) -> bool:
        return self.copy.dtype.is_floating_point and bool(np.isnan(self.copy.flat()).any())

    def stats(self) -> Stats:
        if self.known is None:
            values, nan, inf = self.copy.flat(), 0, 0
            low, high = float(values.min()), float(values.max())
            if not (math.isfinite(low) and math.isfinite(high)):
                nan, inf, low, high = _without_nonfinite(values)
            sample = values[:: sample_stride(len(values), MOMENT_SAMPLE)].astype(np.float64)
            self.known = _stats(self.copy.dtype, sample, low, high, nan, inf)
        return self.known


class OfReadings(Measure):
    """For a tensor that is large, or on a device."""

    __slots__ = ("_count", "_dtype", "_exact", "_range", "_sample")

    def __init__(self, tensor: Tensor, readings: Readings) -> None:
        self._dtype, self._count = tensor.dtype, tensor.numel()
        self._sample = readings.take(subsample(tensor, MOMENT_SAMPLE))
        self._range: Reading | None = None
        self._exact: tuple[int, int, float, float] | None = None
        if self._count > MOMENT_SAMPLE:
            self._range = readings.scalars(torch.aminmax(tensor))
            if is_cpu(tensor) and not self._range.finite:
                self._exact = _count_nonfinite(tensor)

    @property
    def ready(self) -> bool:  # type: ignore[override]
        return self._sample.ready

    @property
    def has_nan(self) -> bool:
        return bool(np.isnan((self._range or self._sample).values).any())

    def stats(self) -> Stats | None:
        if not self._sample.ready:
            return None
        sample = self._sample.values
        low, high = self._range.values.tolist() if self._range else (float(sample.min()), float(sample.max()))
        nan = inf = 0
        if not (math.isfinite(low) and math.isfinite(high)):
            nan, inf, low, high = self._exact or self._estimate(sample)
        return _stats(self._dtype, sample, low, high, nan, inf)

    def _estimate(self, sample: Values) -> tuple[int, int, float, float]:
        """Exact where the sample is the whole tensor."""
        nan, inf, low, high = _without_nonfinite(sample)
        scale, has_nan = self._count / len(sample), self.has_nan
        return max(round(nan * scale), int(has_nan)), max(round(inf * scale), int(not has_nan)), low, high


def measure(tensor: Tensor, readings: Readings) -> Measure | None:
    if copy := copy_of(tensor, LARGEST_COPIED_BYTES):
        return OfCopy(copy)
    values = readable(tensor)
    return None if values is None else OfReadings(values, readings)


def work_out_together(measures: Iterable[Measure]) -> None:
    """Small copies of one size become the rows of one array, since NumPy's calls cost more than their sums."""
    alike = defaultdict(list)
    for each in measures:
        if type(each) is OfCopy and len(each.copy.data) <= LARGEST_COPIED_BYTES:
            alike[each.copy.dtype, len(each.copy.data)].append(each)
    for (dtype, _), group in alike.items():
        rows = np.frombuffer(b"".join([each.copy.data for each in group]), group[0].copy.numpy_type)
        rows = rows.reshape(len(group), -1)
        sample = rows[:, :: sample_stride(rows.shape[1], MOMENT_SAMPLE)].astype(np.float64)
        with np.errstate(all="ignore"):
            columns = np.stack([rows.min(1), rows.max(1), sample.mean(1), sample.std(1)], 1)
        name = dtype_name(dtype)
        for each, (low, high, mean, std) in zip(group, columns.tolist(), strict=True):
            # Anything unusual is left to the careful way.
            if math.isfinite(low + high + std) and not _is_extreme(max(-low, high)):
                each.known = Stats(name, low, high, mean, std)


def _is_extreme(magnitude: float) -> bool:
    return magnitude > 1e100 or 0 < magnitude < 1e-100


def _stats(dtype: torch.dtype, sample: Values, low: float, high: float, nan: int, inf: int) -> Stats:
    sample = sample[np.isfinite(sample)] if nan or inf else sample
    if not len(sample):
        return Stats(dtype_name(dtype), low, high, math.nan, math.nan, nan, inf)
    # NumPy warns about overflow, and a script may have made that warning an error.
    unit = max(-low, high) if _is_extreme(max(-low, high)) else 1.0
    scaled = sample if unit == 1.0 else sample / unit
    mean = float(np.add.reduce(scaled)) / len(scaled)
    centred = scaled - mean
    std = math.sqrt(float(centred.dot(centred)) / len(scaled))
    return Stats(dtype_name(dtype), low, high, mean * unit, std * unit, nan, inf)


def _without_nonfinite(values: NDArray[Any]) -> tuple[int, int, float, float]:
    """The number of NaN and of infinite values, and the range of the rest."""
    finite = values[np.isfinite(values)]
    nan = int(np.isnan(values).sum())
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (math.nan, math.nan)
    return nan, len(values) - len(finite) - nan, low, high


def _count_nonfinite(tensor: Tensor) -> tuple[int, int, float, float]:
    nan, inf, low, high = 0, 0, math.inf, -math.inf
    for chunk in tensor.reshape(-1).split(2**20):
        nan, inf = nan + int(chunk.isnan().sum()), inf + int(chunk.isinf().sum())
        low = min(low, float(chunk.nan_to_num(math.inf, math.inf, math.inf).min()))
        high = max(high, float(chunk.nan_to_num(-math.inf, -math.inf, -math.inf).max()))
    return (nan, inf, low, high) if low <= high else (nan, inf, math.nan, math.nan)
