"""The weights from before an update that gives no warning, such as a hand-written one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor

from stepwatch.probe.capture.budget import size_of
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.stats.transfers import readable


class WeightCopy:
    def __init__(self, weights: Sequence[Tensor], most_bytes: float) -> None:
        plain = [weight for weight in weights if not torch_compat.is_wrapper(weight) and readable(weight) is not None]
        self.is_whole = len(plain) == len(weights) and sum(map(size_of, plain)) <= most_bytes
        self._copies = [(weight, weight.detach().to("cpu", copy=True)) for weight in plain] if self.is_whole else []

    def restore(self) -> bool:
        """Whether any had changed."""
        changed = [(weight, copy) for weight, copy in self._copies if not weight.detach().cpu().equal(copy)]
        for weight, copy in changed:
            weight.data.copy_(copy)
        return bool(changed)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for weight, copy in self._copies:
                undo.callback(setattr, weight, "data", weight.data)
                weight.data = copy.to(weight.device)
            yield
