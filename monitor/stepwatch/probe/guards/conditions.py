"""The kinds of precondition that ops have. Each can be tested, and met, without waiting for the device."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor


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
        values = self.tensor.long()
        broken = (values < self.low) | (values >= self.size)
        if self.ignore is not None:
            broken &= values != self.ignore
        return broken if self.considered is None else broken & self.considered

    def repaired(self, broken: Tensor) -> Tensor:
        return self.tensor.masked_fill(broken, 0)

    def requirement(self) -> str:
        return f"{self.low}..{self.size - 1} ({self.size} {self.unit})"


@dataclass
class Interval(Condition):
    high: float = 1.0
    finite: bool = False

    def broken(self) -> Tensor:
        # Written so that NaN fails.
        below_top = self.tensor < math.inf if self.finite else self.tensor <= self.high
        return ~((self.tensor >= 0) & below_top)

    def repaired(self, broken: Tensor) -> Tensor:
        return self.tensor.masked_fill(broken, 0.5)

    def requirement(self) -> str:
        return "0..1" if self.high == 1 else "0..inf"


@dataclass
class PositiveRows(Condition):
    def broken(self) -> Tensor:
        return (self.tensor == 0).all(-1, keepdim=True).expand_as(self.tensor)

    def repaired(self, broken: Tensor) -> Tensor:
        return self.tensor.masked_fill(broken, 1)

    def requirement(self) -> str:
        return "rows that sum to more than 0"


@dataclass
class EnoughSource(Condition):
    available: int

    def broken(self) -> Tensor:
        # The rows that take more than their share, and not those at which the source happens to run out.
        taken = self.tensor.reshape(len(self.tensor) if self.tensor.dim() else 1, -1).cumsum(1)
        excess = (taken > self.available // len(taken)) & (taken[:, -1].sum() > self.available)
        return self.tensor & excess.view(self.tensor.shape)

    def repaired(self, broken: Tensor) -> Tensor:
        return self.tensor & ~broken

    def requirement(self) -> str:
        return f"a mask with at most {self.available} true elements, the size of the source"
