"""What `on_fault` does about a fault that is seen before its update."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from stepwatch.errors import TrainingStopped
from stepwatch.probe.capture.models import Models
from stepwatch.probe.capture.tape import next_number
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.distributed.agreement import Agreement
from stepwatch.probe.faults.withheld_gradients import WithheldGradients, zero_gradients
from stepwatch.probe.guards.checks import REFUSAL
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.schema.records import Incident
from stepwatch.settings import Settings
from stepwatch.text.explanation import say

MOST_TROUBLES = 64


class Trouble(NamedTuple):
    """What `recover` has to deal with at the next update."""

    incident: Incident
    step: LiveStep
    finding: Finding | None
    harm_seen_at: int | None = None
    """The step at which the weights first showed that they are harmed."""
    is_a_spike: bool = False


class Policy:
    def __init__(self, settings: Settings, models: Models, agreement: Agreement) -> None:
        self._models, self.agreement = models, agreement
        self.interruption: Exception | None = None
        """Raised into the script as soon as our own work is out of the way."""
        self.raised: Exception | None = None
        self._held: Exception | None = None
        """A stop that waits for the next update, where the other ranks will hear of it."""
        self.refusal: tuple[int, str] | None = None
        """The tape's number when a bad value was last refused, and the message."""
        self.is_dropping = False
        self.withheld = WithheldGradients()
        self.sees_updates: bool | None = None
        """None until the first update. No hook runs in an optimizer's step that is compiled."""
        self.troubles: deque[Trouble] = deque(maxlen=MOST_TROUBLES)
        self._skips_in_a_row = 0
        self._skipped_at = self._zeroed_at = -1
        self._yet_to_drop: set[int] = set()
        """The ids of the optimizers that may still step after the backward pass whose update is dropped."""
        self._has_explained = self._may_zero = False
        self.adjust(settings)

    def adjust(self, settings: Settings) -> None:
        self.settings, self.intervenes = settings, settings.on_fault != "report"
        self.recovers = settings.on_fault == "recover"
        self._may_skip = self.recovers or settings.on_fault == "skip"

    @property
    def skips(self) -> bool:
        return self._may_skip and self.could_skip

    @property
    def could_skip(self) -> bool:
        """A torch optimizer is not given the gradients. For any other update they are set to zero."""
        return self.sees_updates is not False if self._models.newest_optimizer() else self._may_zero

    @property
    def stops(self) -> bool:
        return self.settings.on_fault == "stop"

    @property
    def is_acting(self) -> bool:
        return self.is_dropping or self._held is not None

    @property
    def outlasts_a_bad_index(self) -> bool:
        """The step must get as far as its update, even on the host."""
        return self.skips or (self.stops and self.agreement.is_unanimous)

    @property
    def may_miss_updates(self) -> bool:
        return self.sees_updates is False or (self.sees_updates is None and self.settings.on_fault == "report")

    def is_off(self, rule: str) -> bool:
        return self.settings.rules.get(rule) == "off"

    def apply(self, incident: Incident, step: LiveStep, finding: Finding | None, *, has_update: bool) -> None:
        """`finding` is None for a repeat that has not been diagnosed."""
        if self.is_off(incident.rule):
            return
        is_harmed = finding is not None and finding.weights == "as-found"
        if is_harmed or has_update:
            self.note_trouble(Trouble(incident, step, finding, step.number if is_harmed else None))
        if self.stops:
            self._stop(f"stepwatch stopped the run: {_headline(incident)}")
        elif self.skips and has_update:
            is_another = finding and not finding.blame and finding.summary != incident.summary
            self._skip(incident, step, f"; in the last of them, {finding.summary}" if finding and is_another else "")
        elif has_update:
            self.explain_a_missed_skip()

    def explain_a_missed_skip(self) -> None:
        if self._may_skip and not self._has_explained:
            self._has_explained = True
            say(
                f'stepwatch: on_fault="{self.settings.on_fault}" cannot drop this update: '
                "it is not made by a plain call of a torch optimizer's step"
            )

    def keep_quiet(self) -> None:
        """Where the user has not chosen `on_fault`, it is no use to say that an update cannot be skipped."""
        self._has_explained = True

    def note_trouble(self, trouble: Trouble) -> None:
        if self.recovers and self.skips:
            self.troubles.append(trouble)

    def take_troubles(self) -> list[Trouble]:
        return [self.troubles.popleft() for _ in range(len(self.troubles))]

    def drop_update(self, incident: Incident | None, step: LiveStep) -> None:
        """Once all ranks have agreed. `incident` is None on one that has seen nothing itself."""
        self._skip(incident, step)
        self.release()

    def give_up(self, reason: str, incident: Incident | None) -> None:
        """Once all ranks have agreed."""
        self._stop(f"stepwatch gave up, as {reason}{_because(incident)}")
        self.release()

    def update_was_seen(self) -> None:
        self.sees_updates = True

    def update_was_missed(self) -> None:
        self.sees_updates = False
        self.agreement.update_was_missed()

    def release(self) -> None:
        self.interruption, self._held = self._held or self.interruption, None

    def refuse(self, incident: Incident, step: LiveStep) -> None:
        """The op would have killed the device's context, so the script must not go on as if it had worked."""
        if self._held and step.phase == "train":
            return
        self.release()
        message = f"{REFUSAL}: {incident.summary if self.is_off(incident.rule) else _headline(incident)}"
        self.interruption, self.refusal = self.interruption or RuntimeError(message), (next_number(), message)
        # A script that catches the error must not train on what the repaired value has left behind.
        step.restore_buffers()
        for parameter in self._models.trainable(step.tape.all_loose_parameters()) if step.built_graph else ():
            parameter.grad = None

    def before_backward(self, losses: list[int | None]) -> None:
        """`losses` are the tape's numbers for them. One from before a refusal may be made of the repaired value."""
        if self.refusal:
            made_until, message = self.refusal
            if any(number is not None and number < made_until for number in losses):
                self.interruption = RuntimeError(message)
            else:
                self.refusal = None

    @property
    def has_unraised_refusal(self) -> bool:
        return bool(self.refusal and self.interruption)

    def before_step(self, optimizer: Optimizer, step: LiveStep | None) -> bool:
        """Returns whether the update is dropped."""
        # An optimizer may be called for the first time after its gradients have been set to zero.
        if self.is_dropping or self._zeroed_at == self._models.tick:
            self._yet_to_drop, self._zeroed_at = {*map(id, [optimizer, *self._models.optimizers()])}, -1
            self.update_is_over()
        elif self._models.tick != self._skipped_at:
            self._skips_in_a_row, self._yet_to_drop = 0, set()
        if is_dropped := id(optimizer) in self._yet_to_drop:
            self._yet_to_drop.remove(id(optimizer))
            self.withheld.take([optimizer, *self._models.optimizers()])
            # What no optimizer holds may be updated by hand.
            zero_gradients(self._models.trainable(step.tape.all_loose_parameters()) if step else ())
        return is_dropped

    def note_backward_with_no_optimizer(self, *, may_zero: bool) -> None:
        self._may_zero = may_zero

    def before_unseen_update(self, parameters: Iterable[Tensor]) -> None:
        if self.is_dropping:
            zero_gradients(parameters)
            self._zeroed_at = self._models.tick
        else:
            self._skips_in_a_row = 0
        self.update_is_over()

    def update_is_over(self) -> None:
        if self.is_dropping:
            self.is_dropping, self._skipped_at = False, self._models.tick

    def interrupt(self, error: Exception) -> None:
        self.interruption = self.interruption or error

    def take_interruption(self) -> Exception:
        assert self.interruption
        self.raised, self.interruption = self.interruption, None
        return self.raised

    def _skip(self, incident: Incident | None, step: LiveStep, lately: str = "") -> None:
        step.restore_buffers()
        self._skips_in_a_row += not self.is_dropping
        self.is_dropping = True
        if self._skips_in_a_row > (most := self.settings.max_skips_in_a_row):
            self._stop(f"stepwatch gave up after {most} skipped updates in a row{_because(incident)}{lately}")

    def _stop(self, message: str) -> None:
        self._held = TrainingStopped(message)
        if not self.agreement.is_unanimous:
            self.release()


def _because(incident: Incident | None) -> str:
    return f": {_headline(incident)}" if incident else ""


def _headline(incident: Incident) -> str:
    place = f", at {incident.file}:{incident.line}" if incident.file else ""
    rank = f" on rank {incident.rank}" if incident.ranks else ""
    return f"{incident.summary}{rank}{place} (stepwatch show {incident.id[:8]})"
