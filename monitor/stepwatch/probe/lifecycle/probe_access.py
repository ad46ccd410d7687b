"""Everything that the session and the framework adapters ask of the probe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from stepwatch.probe.step.probe import Probe
from stepwatch.probe.step.training_thread import Claim
from stepwatch.schema.records import Phase


class ProbeAccess:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    @property
    def steps(self) -> int:
        return self._probe.steps.boundaries.steps

    @property
    def next_job_number(self) -> int:
        return self._probe.models.job + (self._probe.steps.trained_last is not None)

    @property
    def has_failure(self) -> bool:
        """A step has raised an error that has not been reported yet."""
        return self._probe.steps.errors.has_failure

    def count_from(self, steps: int, job: int | None = None) -> None:
        self._probe.steps.boundaries.steps = steps
        if job is not None:
            self._probe.models.job = job

    def claim_thread(self) -> bool:
        """Whether a trainer on the calling thread is followed. One that is not must not end a step or the job."""
        return self._probe.claim_thread(Claim.BEGINS)

    def register(self, part: nn.Module | Optimizer) -> None:
        probe = self._probe
        if isinstance(part, Optimizer):
            probe.models.see_optimizer(part)
        elif not probe.thread.is_busy_elsewhere:
            probe.aside("looking at the model", probe.models.add, part)

    def set_phase(self, phase: Phase | None, epoch: int | None) -> None:
        probe, step = self._probe, self._probe.steps.current
        # A batch that the script passed over would wait for its backward pass into the next epoch.
        if step and step.called and not step.failed and epoch != probe.steps.boundaries.framework_epoch:
            probe.aside("following the trainer", probe.steps.close)
        probe.aside("following the trainer", probe.steps.told, phase, epoch)

    def end_step(self) -> None:
        """Judge and send the last step, which would otherwise wait for a fetch that may never come."""
        self._probe.aside("ending a cell", self._probe.steps.told, None, None)
        self._probe.aside("ending a cell", self._probe.steps.settle)

    def note_error(self, error: BaseException) -> None:
        self._probe.aside("noting an error", self._probe.failed, error)

    def has_seen(self, error: BaseException) -> bool:
        return bool(self._probe.steps.errors.known(error))

    def take_unraised_error(self) -> Exception | None:
        policy = self._probe.policy
        return policy.take_interruption() if policy.has_unraised_refusal else None

    def unrecorded(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._probe.unrecorded(function, args, kwargs)

    def aside(self, activity: str, work: Callable[..., object], *args: object) -> None:
        """Our own work: unrecorded, and its errors contained."""
        self._probe.aside(activity, work, *args)
