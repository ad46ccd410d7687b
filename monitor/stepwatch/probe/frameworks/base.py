"""What an adapter can tell stepwatch. An adapter is a class that is called with a `Host` and the framework's module."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, SupportsFloat

from torch import nn
from torch.optim import Optimizer

from stepwatch.probe.runtime.patches import Function, Patches
from stepwatch.schema.records import Incident, Phase


class Training(Protocol):
    """What a trainer knows and torch does not show. Batches, losses and updates are seen without it."""

    def will_train(self, model: nn.Module) -> None:
        """Another model than the last begins a new job, such as the next fold."""

    def register(self, part: nn.Module | Optimizer) -> None:
        """Of a model or an optimizer that would otherwise be noticed late or in pieces."""

    def describe(self, group: str, settings: object) -> None:
        """A dict, a dataclass or a namespace. They join the run's `config` as `group.name`, without their secrets."""

    def set_phase(self, phase: Phase | None, epoch: int | None) -> None:
        """For the batches that follow. What is None is inferred."""

    def set_updates(self, updates: int) -> None:
        """The trainer's global step: how many updates it has made so far."""

    def set_loss_divisor(self, divisor: int) -> None:
        """What it divides each batch's loss by under accumulation, however many batches an update then gets."""

    def set_loss_scale(self, loss: object, scale: SupportsFloat | None) -> None:
        """A scaler that is not torch's multiplies this loss for the next backward pass."""

    def set_learning_rate(self, rate: SupportsFloat | None) -> None:
        """That of the update just made, by an optimizer that is not torch's."""

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Anything that is not a single number is left out."""

    def log_findings_with(self, logger: Callable[[Incident], None]) -> None:
        """It takes the place of the one before."""

    def failed(self, trainer: object, error: BaseException, *, in_a_batch: bool) -> None:
        """The script may yet catch the error. Between batches that is a usual way to stop early."""

    def ended(self, trainer: object) -> None:
        """The run ends too, if this trainer's callback began it."""

    def paused(self) -> AbstractContextManager[None]:
        """Nothing is watched meanwhile, and what follows is a new job."""

    def unrecorded(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function whose work on tensors is part of no step."""


class Checkpoints(Protocol):
    """`position` is any number by which the trainer tells the checkpoints at one path apart."""

    def saved(self, path: object, position: int) -> None: ...

    def resumed(self, path: object | None, position: int, batches: int) -> None:
        """`batches` is the trainer's own count, for a checkpoint that was not seen being saved."""


class Tasks(Protocol):
    """For a program that runs one piece of the user's code after another, and prints their errors itself."""

    def next_task(self, *, is_new_run: bool) -> None: ...

    def task_ended(self, error: BaseException | None) -> None: ...

    def cell_ended(self, error: BaseException | None) -> None:
        """Unlike a task, a cell may have nothing to do with training, or leave it for the next cell to continue."""


class Host(NamedTuple):
    training: Training
    checkpoints: Checkpoints
    tasks: Tasks
    patches: Patches
    """They are taken back when the watching ends."""

    def pause_during(self, owner: type, name: str) -> None:
        """For a method that diverges or runs out of memory on purpose, as a search for a learning rate does."""

        def search(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            with self.training.paused():
                return original(*args, **kwargs)

        self.patches.around(owner, name, search)
