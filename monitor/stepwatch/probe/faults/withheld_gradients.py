"""Gradients that are kept from an optimizer for the time of its step, so that it changes nothing."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from stepwatch.probe.capture.models import parameters_of


def zero_gradients(parameters: Iterable[Tensor]) -> None:
    """In place, for code that would fail on a missing one."""
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.detach().zero_()


class WithheldGradients:
    def __init__(self) -> None:
        self.taken: list[tuple[Tensor, Tensor]] = []
        """Each parameter with its gradient."""

    def take(self, optimizers: Iterable[Optimizer]) -> None:
        """Optimizers pass over a parameter that has no gradient: no decay, no momentum, no step count."""
        for optimizer in optimizers:
            for parameter in parameters_of(optimizer):
                if parameter.grad is not None:
                    self.taken.append((parameter, parameter.grad))
                    parameter.grad = None

    def give_back_zeros(self) -> None:
        """The script may read its gradients after the step, as for a log."""
        taken, self.taken = self.taken, []
        for parameter, gradient in taken:
            if parameter.grad is None and gradient.shape == parameter.shape:
                parameter.grad = gradient.detach().zero_()
