"""A host tensor's values as plain bytes. Taking them calls no torch op, and an op costs more than a small copy."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwatch.probe.internals import is_cpu, is_nested, storage_bytes

_NUMPY_TYPES: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(name)
    for name in ("float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool")
}
_WIDTHS = {dtype: kind.itemsize for dtype, kind in _NUMPY_TYPES.items()}
_bytes_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


class Copy:
    __slots__ = ("data", "dtype", "shape")

    def __init__(self, data: bytes, dtype: torch.dtype, shape: torch.Size) -> None:
        self.data, self.dtype, self.shape = data, dtype, shape

    @property
    def numpy_type(self) -> np.dtype[Any]:
        return _NUMPY_TYPES[self.dtype]

    def flat(self) -> NDArray[Any]:
        return np.frombuffer(self.data, _NUMPY_TYPES[self.dtype])

    def tensor(self) -> Tensor:
        return torch.frombuffer(bytearray(self.data), dtype=self.dtype).view(self.shape).clone()


def copy_of(tensor: Tensor, most_bytes: int) -> Copy | None:
    """None unless the values lie side by side in the host's memory, just as they read."""
    if type(tensor) is not Tensor or not is_cpu(tensor) or tensor.layout is not torch.strided or is_nested(tensor):
        return None
    size = tensor.numel() * _WIDTHS.get(dtype := tensor.dtype, 0)
    if not 0 < size <= most_bytes or not tensor.is_contiguous() or tensor.is_neg():
        return None
    try:
        # FSDP frees the memory under a tensor, and the wrappers of torch.func have none.
        address = tensor.data_ptr() if storage_bytes(tensor) >= size else 0
    except RuntimeError:
        return None
    return Copy(_bytes_at(address, size), dtype, tensor.shape) if address else None
