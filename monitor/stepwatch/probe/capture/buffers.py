"""A model's small buffers as they were before its forward pass, at the cost of one kernel."""

from __future__ import annotations

from torch import Tensor

from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.torch_compat import dtype_of


class BufferCopy:
    def __init__(self, buffers: dict[str, Tensor]) -> None:
        groups, tensors = [buffers], buffers.values()
        if len({*map(dtype_of, tensors)}) > 1 or len({*map(Tensor.get_device, tensors)}) > 1:
            kinds = {(buffer.device, buffer.dtype) for buffer in tensors}
            groups = [{path: b for path, b in buffers.items() if (b.device, b.dtype) == kind} for kind in kinds]
        self._groups = []
        for group in groups:
            self._groups.append(
                ([*group], [*map(Tensor.size, group.values())], torch_compat.flattened([*group.values()]))
            )

    def tensors(self) -> dict[str, Tensor]:
        return {
            path: piece.view(shape)
            for paths, shapes, flat in self._groups
            for path, shape, piece in zip(paths, shapes, flat.split([s.numel() for s in shapes]), strict=True)
        }
