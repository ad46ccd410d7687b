"""Everything that the session and the framework adapters ask of the probe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, SupportsFloat

from torch import nn
from torch.optim import Optimizer

from stepwatch.probe.hooks.threads import Threads
from stepwatch.probe.hooks.wrapping import unrecorded
from stepwatch.schema.records import Phase


class ProbeAccess:
    def __init__(self, threads: Threads) -> None:
        self._threads, self._own = threads, threads.here.probe

    @property
    def steps(self) -> int:
        return self._threads.main().tracker.steps

    @property
    def updates(self) -> int:
        return self._threads.main().tracker.updates

    @property
    def next_job_number(self) -> int:
        return max(probe.models.job + (probe.tracker.trained_last is not None) for probe in self._threads.probes)

    @property
    def has_failure(self) -> bool:
        """A step has raised an error that has not been reported yet."""
        return self._threads.main().exceptions.failure is not None

    def count_from(self, steps: int, updates: int | None = None) -> None:
        self._threads.main().tracker.resume(steps, updates)

    def claim_thread(self) -> bool:
        """Whether a trainer on the calling thread is followed."""
        return self._threads.claim() is not None

    def register(self, part: nn.Module | Optimizer) -> None:
        if isinstance(part, nn.Module):
            self._threads.shared.named_models.add(part)
        if probe := self._own:
            see: Callable[[Any], object] = (
                probe.models.add if isinstance(part, nn.Module) else probe.models.see_optimizer
            )
            probe.aside("looking at the model", see, part)

    def set_phase(self, phase: Phase | None, epoch: int | None) -> None:
        if probe := self._own:
            probe.aside("following the trainer", probe.tracker.told, phase, epoch)

    def set_updates(self, updates: int) -> None:
        if probe := self._own:
            probe.tracker.told_updates(updates)

    def set_loss_divisor(self, divisor: int) -> None:
        if probe := self._own:
            probe.aside("following the trainer", probe.steps.context.reports.buffer.note_divisor, probe.thread, divisor)

    def set_loss_scale(self, loss: object, scale: SupportsFloat | None) -> None:
        if probe := self._own:
            probe.aside("reading the loss scale", probe.backward.scaling, loss, scale)

    def set_learning_rate(self, rate: SupportsFloat | None) -> None:
        if probe := self._own:
            probe.aside("following the trainer", probe.updates.told_rate, rate)

    def end_step(self) -> None:
        """Judge and send the last step, which would otherwise wait for a fetch that may never come."""
        if probe := self._own:
            probe.aside("ending a cell", probe.tracker.told, None, None)
            probe.aside("ending a cell", probe.steps.logged.flush)
            probe.aside("ending a cell", probe.gate.settle)

    def note_error(self, error: BaseException) -> None:
        if probe := self._own:
            probe.aside("noting an error", probe.note_error, error)

    def has_seen(self, error: BaseException) -> bool:
        return self._threads.that_met(error) is not None

    def take_unraised_error(self) -> Exception | None:
        policy = self._threads.main().policy
        return policy.take_interruption() if policy.has_unraised_refusal else None

    def unrecorded(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return unrecorded(self._own, function, args, kwargs)
