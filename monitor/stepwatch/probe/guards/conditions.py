"""The kinds of precondition that ops have. Each can be tested, and met, without waiting for the device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor


def unexpanded(tensor: Tensor) -> Tensor:
    """With one element along each dimension that only repeats it, so that no temporary has the expanded size."""
    for axis, stride in enumerate(tensor.stride()):
        if not stride and tensor.size(axis) > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def _filled(tensor: Tensor, broken: Tensor, value: float) -> Tensor:
    """Laid out like the original, because a kernel's order of summing, and so its last bit, depends on the strides."""
    tensor_part, broken_part = torch.broadcast_tensors(unexpanded(tensor), unexpanded(broken))
    filled: Tensor = tensor_part.clone().masked_fill_(broken_part, value)
    return filled.expand_as(tensor)


@dataclass
class Condition(ABC):
    tensor: Tensor
    role: str
    """What the tensor is to the op: a target, an index, an input."""

    @abstractmethod
    def broken(self) -> Tensor:
        """True at each element that breaks the condition."""

    @abstractmethod
    def repaired(self, broken: Tensor) -> Tensor:
        """A tensor on which the kernel is safe. It equals the original where nothing is broken."""

    @abstractmethod
    def requirement(self) -> str: ...


@dataclass
class Indices(Condition):
    size: int
    unit: str = "entries"
    negatives_wrap: bool = False
    ignore: int | None = None
    considered: Tensor | None = None
    indexed: Tensor | None = None

    @property
    def low(self) -> int:
        return -self.size if self.negatives_wrap else 0

    def broken(self) -> Tensor:
        # A narrow dtype would wrap the bounds that it is compared with.
        values = unexpanded(self.tensor).long()
        broken = values.clamp(self.low, self.size - 1) != values
        if self.ignore is not None:
            broken &= values != self.ignore
        return (broken if self.considered is None else broken & self.considered).expand_as(self.tensor)

    def repaired(self, broken: Tensor) -> Tensor:
        return _filled(self.tensor, broken, 0)

    def requirement(self) -> str:
        return f"{self.low}..{self.size - 1} ({self.size} {self.unit})"


@dataclass
class Interval(Condition):
    high: float = 1.0
    finite: bool = False

    def broken(self) -> Tensor:
        # Written so that NaN fails.
        values = unexpanded(self.tensor)
        top = torch.finfo(values.dtype).max if self.finite and values.is_floating_point() else self.high
        return (values.clamp(0, top) != values).expand_as(self.tensor)

    def repaired(self, broken: Tensor) -> Tensor:
        return _filled(self.tensor, broken, 0.5)

    def requirement(self) -> str:
        return "0..1" if self.high == 1 else "0..inf"


@dataclass
class PositiveRows(Condition):
    def broken(self) -> Tensor:
        return (self.tensor == 0).all(-1, keepdim=True).expand_as(self.tensor)

    def repaired(self, broken: Tensor) -> Tensor:
        return _filled(self.tensor, broken, 1)

    def requirement(self) -> str:
        return "rows that sum to more than 0"


@dataclass
class EnoughSource(Condition):
    available: int

    def broken(self) -> Tensor:
        # The rows that take more than their share, and not those at which the source happens to run out.
        mask, each = self.tensor, 1
        # A mask that is expanded along its last dimensions takes that many values for each of its own elements.
        for axis in reversed(range(1, mask.dim())):
            if mask.stride(axis) and mask.size(axis) > 1:
                break
            mask, each = mask.narrow(axis, 0, 1), each * mask.size(axis)
        taken = mask.reshape(len(mask) if mask.dim() else 1, -1).cumsum(1)
        excess = (taken > self.available // len(taken) // each) & (taken[:, -1].sum() > self.available // each)
        return (mask & excess.view(mask.shape)).expand_as(self.tensor)

    def repaired(self, broken: Tensor) -> Tensor:
        return _filled(self.tensor, broken, False)

    def requirement(self) -> str:
        return f"a mask with at most {self.available} true elements, the size of the source"
