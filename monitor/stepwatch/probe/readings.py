"""Measures tensors without making the host wait: values stay on their device until one transfer reads them all."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwatch.probe import internals
from stepwatch.probe.containment import device
from stepwatch.records import Stats

MOMENT_SAMPLE = 2048
_HALF = (torch.float16, torch.bfloat16)
_NUMERIC = frozenset(
    {*_HALF, torch.float32, torch.float64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool}
)
Values = NDArray[np.float64]


def readable(tensor: Tensor) -> Tensor | None:
    """The tensor's values as an ordinary detached tensor, or None where there are none that we can or may read."""
    if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
        if torch.nn.parameter.is_lazy(tensor):
            return None
        tensor = internals.dense_part(tensor.detach())
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return None
        tensor = tensor.as_subclass(Tensor)
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = internals.dense_part(tensor)
        if tensor.layout is not torch.strided:
            return None
    if tensor.is_nested or tensor.is_meta or not tensor.numel() or (device.lost and not tensor.is_cpu):
        return None
    if _is_freed(tensor):
        return None
    if tensor.dtype not in _NUMERIC:
        return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else None
    return tensor


def _is_freed(tensor: Tensor) -> bool:
    """FSDP frees a parameter's memory between uses, and reading it then is a segfault."""
    return (tensor.is_cpu or tensor.is_cuda) and not tensor.untyped_storage().nbytes()


def has_nonfinite(tensor: Tensor) -> bool:
    """Exact, and waits for the device: for use once something already looks wrong."""
    values = readable(tensor)
    if values is None or not values.is_floating_point():
        return False
    return not all(math.isfinite(bound) for bound in torch.stack(torch.aminmax(values)).tolist())


def same_values(copy: Tensor, original: Tensor) -> bool:
    ours, theirs = readable(copy), readable(original)
    if ours is None or theirs is None or ours.shape != theirs.shape or isinstance(copy, torch.nn.Parameter):
        return False
    ours, theirs = ours.cpu(), theirs.cpu().to(ours.dtype)
    return bool(((ours == theirs) | (ours.isnan() & theirs.isnan())).all())


def subsample(tensor: Tensor, most: int) -> Tensor:
    """At most `most` elements from all over the tensor, with no full-size temporary."""
    count = tensor.numel()
    if count <= most:
        return tensor.reshape(-1)
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if tensor.is_contiguous():
        # A stride that shares a factor with a dimension would see the same few columns every time.
        stride = -(-count // most)
        while math.gcd(stride, count) != 1:
            stride += 1
        return tensor.view(-1)[::stride]
    while tensor.numel() > most:
        longest = max(range(tensor.dim()), key=tensor.size)
        tensor = tensor[(slice(None),) * longest + (slice(None, None, 2),)]
    return tensor.reshape(-1)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype)[len("torch.") :]


class Reading:
    """Some numbers. Those from an accelerator are zeros until `ready`."""

    __slots__ = ("ready", "values")

    def __init__(self, values: Values, ready: bool = True) -> None:
        self.values, self.ready = values, ready

    @property
    def first(self) -> float | None:
        return float(self.values[0]) if self.ready else None

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.values).all())


class Norms:
    """The L2 norm of each of several tensors. A norm of finite values can overflow, so Inf is only a hint."""

    def __init__(self, groups: list[tuple[list[int], Reading]], count: int) -> None:
        self._groups, self._count = groups, count

    @property
    def ready(self) -> bool:
        return all(reading.ready for _, reading in self._groups)

    def each(self) -> Values:
        values = np.zeros(self._count)
        for positions, reading in self._groups:
            values[positions] = reading.values
        return values

    def total(self) -> float:
        return math.hypot(*(value for _, reading in self._groups for value in reading.values.tolist()))

    def suspicious(self) -> list[int]:
        return [] if math.isfinite(self.total()) else np.flatnonzero(~np.isfinite(self.each())).tolist()


class Measure:
    """Statistics in the making: an exact range, and a bounded sample for the moments."""

    __slots__ = ("_count", "_dtype", "_exact", "_range", "_sample")

    def __init__(self, tensor: Tensor, readings: Readings) -> None:
        self._dtype, self._count = tensor.dtype, tensor.numel()
        self._sample = readings.take(subsample(tensor, MOMENT_SAMPLE))
        self._range = readings.take(torch.stack(torch.aminmax(tensor))) if self._count > MOMENT_SAMPLE else None
        self._exact: tuple[int, int, float, float] | None = None
        if self._range and tensor.is_cpu and not self._range.finite:
            self._exact = _count_nonfinite(tensor)

    @property
    def ready(self) -> bool:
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
            sample = sample[np.isfinite(sample)]
        mean, std = _moments(sample, max(abs(low), abs(high)))
        return Stats(dtype_name(self._dtype), low, high, mean, std, nan, inf)

    def _estimate(self, sample: Values) -> tuple[int, int, float, float]:
        """Exact where the sample is the whole tensor."""
        scale = self._count / len(sample)
        nan = max(round(int(np.isnan(sample).sum()) * scale), int(self.has_nan))
        inf = max(round(int(np.isinf(sample).sum()) * scale), int(not self.has_nan))
        finite = sample[np.isfinite(sample)]
        return nan, inf, *((float(finite.min()), float(finite.max())) if len(finite) else (math.nan, math.nan))


class Readings:
    def __init__(self) -> None:
        self._waiting: list[tuple[Reading, Tensor]] = []

    @property
    def would_wait(self) -> bool:
        return bool(self._waiting)

    def take(self, values: Tensor) -> Reading:
        """Read a small one-dimensional tensor, as it is now."""
        if values.is_cpu:
            return Reading(_to_numpy(values))
        reading = Reading(np.zeros(values.numel()), ready=False)
        # Apple's GPUs have no float64.
        self._waiting.append((reading, values.to(torch.float32 if values.is_mps else torch.float64, copy=True)))
        return reading

    def scalar(self, tensor: Tensor | None) -> Reading | None:
        value = None if tensor is None else readable(tensor)
        return None if value is None or value.numel() != 1 else self.take(value.reshape(1))

    def measure(self, tensor: Tensor) -> Measure | None:
        values = readable(tensor)
        return None if values is None else Measure(values, self)

    def norms(self, tensors: Sequence[Tensor]) -> Norms:
        """A few fused kernels, however many tensors there are."""
        groups: dict[tuple[torch.device, torch.dtype], tuple[list[int], list[Tensor]]] = {}
        for position, tensor in enumerate(tensors):
            ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
            values = (
                tensor
                if ordinary and not device.lost and not (tensor.is_meta or _is_freed(tensor))
                else readable(tensor)
            )
            if values is not None:
                positions, members = groups.setdefault((values.device, values.dtype), ([], []))
                positions.append(position)
                members.append(values)
        found = []
        with torch.no_grad():
            for (_, dtype), (positions, members) in groups.items():
                if (dtype.is_floating_point and dtype in _NUMERIC) or dtype.is_complex:
                    options: dict[str, Any] = {"dtype": torch.float32} if dtype in _HALF else {}
                    found.append(
                        (positions, self.take(torch.stack(list(internals.foreach_norm(members, 2, **options)))))
                    )
        return Norms(found, len(tensors))

    def resolve(self) -> None:
        """The one wait: a single transfer from each device."""
        by_device = defaultdict(list)
        for reading, tensor in self._waiting:
            by_device[tensor.device].append((reading, tensor))
        self._waiting = []
        for waiting in () if device.lost else by_device.values():
            values, start = _to_numpy(torch.cat([tensor for _, tensor in waiting]).cpu()), 0
            for reading, tensor in waiting:
                reading.values, reading.ready = values[start : start + tensor.numel()], True
                start += tensor.numel()


def _to_numpy(values: Tensor) -> Values:
    # Not values.numpy(): that marks the user's storage as one that can never be resized again.
    return values.to(torch.float64, copy=True).numpy()


def _moments(sample: Values, magnitude: float) -> tuple[float, float]:
    if not len(sample):
        return math.nan, math.nan
    # NumPy warns about overflow, and a script may have made that warning an error.
    unit = magnitude if magnitude > 1e100 or 0 < magnitude < 1e-100 else 1.0
    scaled = sample if unit == 1.0 else sample / unit
    mean = float(np.add.reduce(scaled)) / len(scaled)
    centred = scaled - mean
    return mean * unit, math.sqrt(float(centred.dot(centred)) / len(scaled)) * unit


def _count_nonfinite(tensor: Tensor) -> tuple[int, int, float, float]:
    nan, inf, low, high = 0, 0, math.inf, -math.inf
    for chunk in tensor.reshape(-1).split(2**20):
        nan, inf = nan + int(chunk.isnan().sum()), inf + int(chunk.isinf().sum())
        low = min(low, float(chunk.nan_to_num(math.inf, math.inf, math.inf).min()))
        high = max(high, float(chunk.nan_to_num(-math.inf, -math.inf, -math.inf).max()))
    return (nan, inf, low, high) if low <= high else (nan, inf, math.nan, math.nan)
