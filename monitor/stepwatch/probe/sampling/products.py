"""The size of float16 products inside a model. The graph has saved their factors, so a part is worked out again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.stats.transfers import readable

# What to call it, and the names of its saved factors.
PRODUCTS = {
    "BmmBackward0": ("a matrix product", "self", "mat2"),
    "MmBackward0": ("a matrix product", "self", "mat2"),
    "MulBackward0": ("an elementwise product", "self", "other"),
    "PowBackward0": ("a power", "self", None),
}
MOST_MATRICES = 16
MOST_ROWS = 128
MOST_ELEMENTS = 2**18


def largest_result(node: Any, kind: str) -> Tensor | None:
    """In float32, and only where the op ran in float16."""
    _, first_name, second_name = PRODUCTS[kind]
    if (first := _half(node, first_name)) is None:
        return None
    if second_name is None:
        exponent = torch_compat.saved_exponent(node)
        return _corner(first).abs().amax().float() ** exponent if exponent > 1 else None
    if (second := _half(node, second_name)) is None:
        return None
    if kind == "MulBackward0":
        first, second = map(_corner, torch.broadcast_tensors(first, second))
        return (first.float() * second).abs().amax()
    if first.dim() == 3:
        first, second = first[:MOST_MATRICES], second[:MOST_MATRICES]
    return (first[..., :MOST_ROWS, :].float() @ second[..., :MOST_ROWS].float()).abs().amax().float()


def _half(node: Any, name: str) -> Tensor | None:
    tensor = torch_compat.saved_tensor(node, name)
    is_half = tensor is not None and tensor.dtype is torch.float16 and tensor.layout is torch.strided
    return readable(tensor) if tensor is not None and is_half else None


def _corner(tensor: Tensor) -> Tensor:
    """The last dimension is cut last, because large values tend to keep to a few channels."""
    for axis in range(tensor.dim()):
        tensor = tensor.narrow(
            axis, 0, min(tensor.size(axis), max(1, MOST_ELEMENTS * tensor.size(axis) // tensor.numel()))
        )
    return tensor
