"""What `on_fault` does about a fault that is seen before its update."""

from __future__ import annotations

import torch
from torch.optim import Optimizer

from stepwatch.errors import TrainingStopped
from stepwatch.explanation import say
from stepwatch.probe.models import Models, parameters_of
from stepwatch.probe.step import LiveStep
from stepwatch.records import Incident
from stepwatch.settings import Settings


class Policy:
    def __init__(self, settings: Settings, models: Models) -> None:
        self.settings, self._models = settings, models
        self.interruption: Exception | None = None
        """Raised into the script as soon as our own work is out of the way."""
        self.raised: Exception | None = None
        self.is_dropping = False
        self._skips_in_a_row = 0
        self._skipped_at = -1
        self._has_explained = False

    @property
    def skips(self) -> bool:
        return self.settings.on_fault == "skip" and bool(self._models.optimizers())

    @property
    def stops(self) -> bool:
        return self.settings.on_fault == "stop"

    def apply(self, incident: Incident, step: LiveStep, *, has_update: bool) -> None:
        if self.stops:
            self.interruption = TrainingStopped(f"stepwatch stopped the run: {_headline(incident)}")
        elif self.skips and has_update:
            self._skip(incident, step)
        elif self.settings.on_fault == "skip" and has_update and not self._has_explained:
            self._has_explained = True
            say('stepwatch: on_fault="skip" needs a torch optimizer, and none is in use; the update goes ahead')

    def refuse(self, incident: Incident) -> None:
        """The op would have killed the device's context, so the script must not go on as if it had worked."""
        self.interruption = self.interruption or RuntimeError(
            f"stepwatch caught a bad value before the kernel ran: {_headline(incident)}"
        )

    def before_step(self, optimizer: Optimizer) -> None:
        if self.is_dropping:
            # Optimizers pass over a parameter that has no gradient: no decay, no momentum, no step count.
            for each in {optimizer, *self._models.optimizers()}:
                for parameter in parameters_of(each):
                    parameter.grad = None
            self.update_is_over()
        elif self._models.tick != self._skipped_at:
            self._skips_in_a_row = 0

    def update_is_over(self) -> None:
        if self.is_dropping:
            self.is_dropping, self._skipped_at = False, self._models.tick

    def take_interruption(self) -> Exception | None:
        error, self.interruption = self.interruption, None
        self.raised = error or self.raised
        return error

    def _skip(self, incident: Incident, step: LiveStep) -> None:
        for model in step.buffers_before:
            buffers = model.buffers()
            with torch.no_grad():
                for path, before in step.saved_buffers(model).items():
                    if path in buffers and buffers[path].shape == before.shape:
                        buffers[path].data.copy_(before)
        self._skips_in_a_row += not self.is_dropping
        self.is_dropping = True
        if self._skips_in_a_row > (most := self.settings.max_skips_in_a_row):
            self.interruption = TrainingStopped(
                f"stepwatch gave up after {most} skipped updates in a row: {_headline(incident)}"
            )


def _headline(incident: Incident) -> str:
    place = f", at {incident.file}:{incident.line}" if incident.file else ""
    return f"{incident.summary}{place} (stepwatch show {incident.id[:8]})"
