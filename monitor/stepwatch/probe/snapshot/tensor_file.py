"""Writes the safetensors format piece by piece. The library's own writer needs every tensor on the host at once."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from stepwatch.home.paths import private
from stepwatch.probe.capture.budget import size_of
from stepwatch.probe.runtime.torch_compat import is_nested
from stepwatch.probe.stats.transfers import dtype_name, values_of

_PIECE_BYTES = 8 * 2**20
_TYPES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{"bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "bool": "BOOL", "complex64": "C64"},
}


def is_storable(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not is_nested(tensor) and not tensor.is_meta
    return is_dense and dtype_name(tensor.dtype) in _TYPES and (not tensor.numel() or values_of(tensor) is not None)


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    # The widest first, so that each is aligned.
    ordered = sorted(tensors.items(), key=lambda entry: -entry[1].element_size())
    header, end = {}, 0
    for name, tensor in ordered:
        start, end = end, end + size_of(tensor)
        header[name] = {
            "dtype": _TYPES[dtype_name(tensor.dtype)],
            "shape": [*tensor.shape],
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb", opener=private) as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, tensor in ordered:
            for piece in _pieces(tensor.detach().as_subclass(Tensor)):
                file.write(_as_bytes(piece))


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    size = size_of(tensor)
    if size > _PIECE_BYTES and len(tensor) == 1:
        yield from _pieces(tensor[0])
    elif size > _PIECE_BYTES:
        for part in tensor.split(max(1, len(tensor) * _PIECE_BYTES // size)):
            yield from _pieces(part)
    elif size:
        yield tensor


def _as_bytes(piece: Tensor) -> memoryview:
    # A copy, because `numpy` would mark the user's storage as one that can never be resized.
    copy = piece.to("cpu", memory_format=torch.contiguous_format, copy=True).reshape(-1)
    return copy.view(torch.uint8).numpy().data
