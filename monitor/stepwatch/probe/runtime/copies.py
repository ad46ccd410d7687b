"""A host tensor's values as plain bytes. Taking them calls no torch op, and an op costs more than a small copy."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from stepwatch.probe.runtime.torch_compat import is_cpu, is_nested, storage_of

NUMPY_TYPES: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(name)
    for name in ("float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool")
}
_WIDTHS = {dtype: kind.itemsize for dtype, kind in NUMPY_TYPES.items()}
_MEMORY: Any = (ctypes.c_char * sys.maxsize).from_address(0)


# Whatever waits in the ledger is kept from the garbage collector, which would answer with full collections.
class Copy(Struct, gc=False):
    data: bytes
    dtype: torch.dtype
    shape: torch.Size

    def tensor(self) -> Tensor:
        return torch.frombuffer(bytearray(self.data), dtype=self.dtype).view(self.shape).clone()


def copy_of(tensor: Tensor, most_bytes: int) -> Copy | None:
    place = _place_of(tensor, most_bytes)
    return Copy(_MEMORY[place], tensor.dtype, tensor.shape) if place else None


def bytes_of(tensor: Tensor, most_bytes: int) -> bytes | None:
    place = _place_of(tensor, most_bytes)
    return _MEMORY[place] if place else None


def _place_of(tensor: Tensor, most_bytes: int) -> slice | None:
    """None unless the values lie side by side in the host's memory, just as they read."""
    if type(tensor) is not Tensor or not is_cpu(tensor) or tensor.layout is not torch.strided or is_nested(tensor):
        return None
    size = tensor.numel() * _WIDTHS.get(tensor.dtype, 0)
    if not 0 < size <= most_bytes or not tensor.is_contiguous() or tensor.is_neg():
        return None
    try:
        # FSDP frees the memory under a tensor, and the wrappers of torch.func have none.
        address = tensor.data_ptr() if storage_of(tensor).nbytes() >= size else 0
    except RuntimeError:
        return None
    return slice(address, address + size) if 0 < address <= sys.maxsize - size else None
