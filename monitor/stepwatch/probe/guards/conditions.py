"""The kinds of precondition that ops have. Each can be tested, and met, without waiting for the device."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor


def unexpanded(tensor: Tensor) -> Tensor:
    """With one element along each dimension that only repeats it, so that no temporary has the expanded size."""
    for axis, stride in enumerate(tensor.stride()):
        if not stride and tensor.size(axis) > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor.detach() if tensor.requires_grad else tensor


@dataclass
class Condition(ABC):
    tensor: Tensor
    role: str
    """What the tensor is to the op: a target, an index, an input."""

    @abstractmethod
    def check(self) -> tuple[Tensor, Tensor]:
        """A tensor on which the kernel is safe, and a new mask with a true element if the condition is broken.

        The first equals the original where nothing is broken. It is written to an `empty_like`, because a kernel's
        order of summing, and so its last bit, depends on the strides. Each kernel here is paid for in every step.
        """

    def broken(self, flags: Tensor | None = None) -> Tensor:
        """True at each element that breaks the condition. `flags` is the mask from an earlier check."""
        return (self.check()[1] if flags is None else flags).expand_as(self.tensor)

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

    def check(self) -> tuple[Tensor, Tensor]:
        values = unexpanded(self.tensor) if self.considered is None else self.tensor
        # A narrow dtype would wrap the bounds that it is compared with.
        limits = torch.iinfo(values.dtype)
        low, high = max(self.low, limits.min), min(self.size - 1, limits.max)
        safe = torch.clamp(values, low, high, out=torch.empty_like(values))
        if self.considered is not None:
            torch.where(self.considered, safe, values, out=safe)
        if self.ignore is not None and limits.min <= self.ignore <= limits.max and not low <= self.ignore <= high:
            safe.masked_fill_(values == self.ignore, self.ignore)
        return safe.expand_as(self.tensor), safe != values

    def requirement(self) -> str:
        return f"{self.low}..{self.size - 1} ({self.size} {self.unit})"


@dataclass
class Interval(Condition):
    high: float = 1.0
    finite: bool = False

    def check(self) -> tuple[Tensor, Tensor]:
        values = unexpanded(self.tensor)
        is_unbounded = self.high == math.inf
        infinity = 1.0 if self.finite else self.high
        safe = torch.nan_to_num(values, 0.5, infinity, out=torch.empty_like(values))
        return safe.clamp_(0, None if is_unbounded else int(self.high)).expand_as(self.tensor), safe != values

    def requirement(self) -> str:
        return "0..1" if self.high == 1 else "0..inf"


@dataclass
class PositiveRows(Condition):
    def check(self) -> tuple[Tensor, Tensor]:
        values = unexpanded(self.tensor)
        is_empty = values.any(-1, keepdim=True).logical_not_()
        return torch.add(values, is_empty, out=torch.empty_like(values)).expand_as(self.tensor), is_empty

    def requirement(self) -> str:
        return "rows that sum to more than 0"


@dataclass
class EnoughSource(Condition):
    available: int

    def check(self) -> tuple[Tensor, Tensor]:
        mask = unexpanded(self.tensor)
        too_many = mask.sum() > self.available // (self.tensor.numel() // mask.numel())
        # True > False alone is true, so the mask is emptied if it takes too many.
        return torch.gt(mask, too_many, out=torch.empty_like(mask)).expand_as(self.tensor), too_many

    def broken(self, flags: Tensor | None = None) -> Tensor:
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

    def requirement(self) -> str:
        return f"a mask with at most {self.available} true elements, the size of the source"
