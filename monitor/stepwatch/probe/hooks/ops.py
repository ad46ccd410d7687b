"""What the recorder sees of loose code, and what the guards see of single ops."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stepwatch.probe.capture.batches import as_one_value
from stepwatch.probe.capture.host_reads import Exposure
from stepwatch.probe.guards.kernels import Note, Timing
from stepwatch.probe.guards.violations import Violation
from stepwatch.probe.habits.losses import note_broadcast
from stepwatch.probe.runtime import sites, torch_compat
from stepwatch.probe.sampling import reach
from stepwatch.probe.stats.labels import LabelSample

if TYPE_CHECKING:
    from stepwatch.probe.step.probe import Probe


MOST_LOSS_CALLS = 16


class OpEvents:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    def before_loose_call(self, tensors: list[Tensor]) -> None:
        step = self._probe.steps.current
        if step and not step.batches and (marked := self._probe.loaders.origins.of(tensors)):
            step.touched = marked[0]
        self._probe.director.before_loose_call(tensors)

    def used_parameter(self, tensors: list[Tensor]) -> None:
        """In a loop with no module, this is the forward pass."""
        steps, step = self._probe.steps, self._probe.steps.current
        if step is None or not step.built_graph or step.fetched_since or (step.backwards and not step.batches):
            step = steps.arrive(None, tensors)
            step.built_graph = step.in_training_mode = True
            if not step.batches and not step.inputs and (data := [t for t in tensors if not t.requires_grad]):
                step.inputs = self._probe.loaders.inputs_as_batch(as_one_value(data, {}))
                steps.measure(step, step.inputs)

    def saw_loss(self, output: object, target: Tensor) -> None:
        self.saw_target(target)
        if (step := self._probe.steps.current) and isinstance(output, Tensor):
            if target.is_floating_point():
                note_broadcast(step, "the loss", output, target)
            if step.graph_is_due and output.dtype is torch.float16:
                step.loss_input = step.loss_input or reach.magnitude_if_small(output, self._probe.readings)

    def saw_difference(self, tensors: list[Tensor]) -> None:
        """A model's column less a vector of the batch. A pairwise loss would add the dimension itself."""
        probe, (vector, column) = self._probe, sorted(tensors, key=Tensor.dim)
        step, tape = probe.steps.current, probe.recorder.tape
        if step and (vector.dim(), column.dim()) == (1, 2) and not vector.requires_grad and torch.is_grad_enabled():
            number = tape.number_of(column) if probe.loaders.origins.of([vector]) else None
            calls = () if number is None else reversed(tape.calls)
            maker = next((call for call in calls if number in (call.results or ())), None)
            if maker and maker.training is not None:
                note_broadcast(step, "a subtraction", column, vector)

    def saw_lookup(self, table: Tensor, indices: Tensor) -> None:
        probe, step = self._probe, self._probe.steps.current
        if step and probe.on_training_thread and probe.steps.boundaries.steps % reach.STEPS_BETWEEN_LOOKS == 0:
            reach.note_lookup(step, probe.models, probe.readings, table, indices)

    def saw_target(self, target: Tensor, classes: int | None = None, ignore: int | None = None) -> None:
        step = self._probe.steps.current
        if (
            step
            and step.labels is None
            and not (target.requires_grad or torch_compat.is_nested(target) or target.is_sparse)
        ):
            step.labels = LabelSample.of(target, self._probe.readings, classes, ignore)

    def saw_class_targets(self, target: Tensor, classes: int, ignore: int) -> None:
        if self._probe.on_training_thread:
            self.saw_target(target, classes, ignore)
            if (step := self._probe.steps.current) and step.graph_is_due and not step.loss_site:
                step.loss_site = sites.here()

    def saw_target_weight(self, total: Tensor) -> None:
        step = self._probe.steps.current
        if step and self._probe.on_training_thread and len(step.target_weights) < MOST_LOSS_CALLS:
            step.target_weights.append(total)

    def may_repair_on_host(self) -> bool:
        """Only to get a training step as far as its update, which `skip` will drop."""
        probe, step = self._probe, self._probe.steps.current
        if not probe.policy.outlasts_a_bad_index or not probe.on_training_thread or probe.in_update:
            return False
        return probe.in_backward or (step is not None and probe.steps.boundaries.looks_like_training(step))

    def timing_on_device(self) -> Timing:
        """A value is repaired only where the flag is sure to be read before an update, and before the script reads."""
        probe, recorder, step = self._probe, self._probe.recorder, self._probe.steps.current
        if torch_compat.in_backward():
            # It runs on the device's own thread, and `autograd.grad` passes no hook of ours.
            return Timing.LATER if probe.in_backward or recorder.has_unread_repairs else Timing.NEVER
        if step is None or not probe.on_training_thread or probe.in_compiled_call:
            return Timing.NEVER
        trains = step.built_graph or (recorder.wanted and torch.is_grad_enabled())
        is_exposed = probe.exposure is Exposure.WRITES_OUT and not probe.policy.outlasts_a_bad_index
        if probe.readings.may_lag():
            return Timing.LATER if trains or (recorder.inside and torch.is_grad_enabled()) else Timing.NEVER
        return Timing.NOW if probe.in_update or is_exposed or not (recorder.inside or trains) else Timing.LATER

    def is_set(self, flag: Tensor) -> bool:
        """Whatever else waits to be read comes along, so that an evaluation batch needs no second wait."""
        reading = self._probe.readings.take(flag.reshape(1))
        self._probe.readings.resolve(wait=True)
        return bool(reading.first)

    def noted(self, note: Note) -> None:
        probe = self._probe
        if probe.on_training_thread or torch_compat.in_backward():
            probe.steps.errors.noted(note, probe.steps.open(), probe.recorder.tape)
            if probe.recorder.at_top_level and probe.recorder.has_unread_repairs:
                probe.recorder.leave()

    def before_host_read(self) -> None:
        self._probe.refuse_repairs()

    def rejected(self, violation: Violation, error: Exception) -> None:
        if self._probe.on_training_thread and (failure := self._probe.failed(error)):
            failure.violation = violation

    def loose_call_failed(self, error: Exception) -> None:
        # Libraries try things on tensors and catch the error. Only inside the loop can that have ended the training.
        step = self._probe.steps.current
        source = step.batches[0].source if step and step.batches else None
        if step and (source.in_progress if source else not step.backwards and (step.built_graph or step.touched)):
            self._probe.failed(error)
