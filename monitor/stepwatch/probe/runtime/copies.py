"""A host tensor's values as plain bytes. Taking them calls no torch op, and an op costs more than a small copy."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwatch.probe.runtime.torch_compat import is_cpu, storage_of

NUMPY_TYPES: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(name)
    for name in ("float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool")
}
_WIDTHS = {dtype: kind.itemsize for dtype, kind in NUMPY_TYPES.items()}
_MEMORY: Any = ctypes.cast(1, ctypes.POINTER(ctypes.c_char))
"""A slice of it is what `ctypes.string_at` gives, at a third of the cost."""


def bytes_of(tensor: Tensor, most_bytes: int) -> bytes | None:
    """None unless the values lie side by side in the host's memory, just as they read."""
    if type(tensor) is not Tensor or not is_cpu(tensor):
        return None
    try:
        size = tensor.shape.numel() * _WIDTHS.get(tensor.dtype, 0)
        # FSDP frees the memory under a tensor.
        if 0 < size <= most_bytes and tensor.is_contiguous() and storage_of(tensor).nbytes() >= size:
            address = tensor.data_ptr()
            return _MEMORY[address - 1 : address - 1 + size] if address and not tensor.is_neg() else None
    except RuntimeError:
        # A nested tensor has no shape, and a sparse one or a wrapper of torch.func has no storage.
        pass
    return None


def tensor_from(data: bytes, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape).clone()
