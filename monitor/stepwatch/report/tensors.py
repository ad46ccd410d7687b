"""A snapshot's tensors as NumPy arrays, without torch."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import safetensors
from numpy.typing import NDArray

from stepwatch.errors import StepwatchError

Array = NDArray[Any]
Flags = NDArray[np.bool_]
_NATIVE = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
}


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    values: Array | None
    """None for a dtype that cannot be shown."""


def load_tensors(data: bytes) -> dict[str, Tensor]:
    try:
        stored = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        raise StepwatchError(f"the batch file is damaged ({error})") from None
    return {name: _tensor(entry["dtype"], tuple(entry["shape"]), entry["data"]) for name, entry in stored}


def _tensor(dtype: str, shape: tuple[int, ...], data: bytes) -> Tensor:
    if dtype in _NATIVE:
        return Tensor(_NATIVE[dtype], shape, np.frombuffer(data, _NATIVE[dtype]).reshape(shape))
    if dtype == "BF16":
        # NumPy has no bfloat16, which is the upper half of a float32.
        halves = np.frombuffer(data, np.uint16).astype(np.uint32)
        return Tensor("bfloat16", shape, (halves << 16).view(np.float32).reshape(shape))
    if dtype == "C64":
        return Tensor("complex64, as magnitudes", shape, np.abs(np.frombuffer(data, np.complex64)).reshape(shape))
    return Tensor(dtype.lower(), shape, None)
