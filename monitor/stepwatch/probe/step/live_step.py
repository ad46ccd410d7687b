"""One batch's way through training or evaluation: the evidence, while it is being gathered."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import field
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.buffers import BufferCopy
from stepwatch.probe.capture.carried_state import Key, SavedAttribute
from stepwatch.probe.capture.field_names import names_for
from stepwatch.probe.capture.models import Model
from stepwatch.probe.capture.stream_keys import keys_in
from stepwatch.probe.capture.tape import Call, Tape
from stepwatch.probe.loop.tracker import Progress
from stepwatch.probe.runtime.randomness import RandomState
from stepwatch.probe.sampling.sample import Sample
from stepwatch.probe.stats.baseline import Outline
from stepwatch.probe.stats.labels import LabelSample
from stepwatch.probe.stats.step_buffer import Row
from stepwatch.probe.stats.tensors import Measure, OfCopy, measure
from stepwatch.probe.stats.transfers import Norms, Reading, Readings, has_nonfinite
from stepwatch.schema.records import OPTIMIZERS_LOSS, Memory, Step

MOST_MEASURED_FIELDS = 32
MOST_LOSSES, MOST_NUMBERED_LOSSES = 32, 4
MOST_LOSS_CALLS = 16
MOST_METRICS = 256
MOST_ODDITIES = 64
Metrics = dict[str, Reading | float]


def prefix_at(position: int) -> str:
    """What stands before the names of the fields of a step's first, second and later batches."""
    return f"loader{position + 1}." if position else ""


class LiveStep(Progress[Batch], eq=False, kw_only=True):
    """Only its own methods write these fields."""

    tape: Tape
    thread: int = 0
    started: float = 0
    data_seconds: float | None = None
    random: RandomState | None = None
    inputs: Batch | None = None
    """With no loader, what the model was called with."""
    inputs_call: Call | None = None
    buffers_before: dict[weakref.ref[Model], BufferCopy] | None = None
    attributes_before: dict[Key, SavedAttribute] | None = None
    was_undone: bool = False
    pinned: list[Any] = field(default_factory=list)
    """Its models, until its backward pass: a script that gives up on a NaN may let them go before we look."""
    has_bad_index: bool = False
    has_bad_evaluation: bool = False
    """One of its checks has failed, so the others are no news."""
    has_unrecorded_code: bool = False
    """It began during a rollout, or went on after a switch to evaluation."""

    fields: dict[str, Measure] = field(default_factory=dict)
    output: Measure | None = None
    output_call: Call | None = None
    later_outputs: tuple[tuple[Measure, Call], ...] = ()
    """Where an evaluation calls that model again, as for each window of a picture."""
    labels: LabelSample | None = None
    losses: tuple[Reading, ...] = ()
    loss_call: Call | None = None
    curves: tuple[tuple[str, int, int], ...] = ()
    """For each update where optimizers take turns: the metric's name, and the range of `losses` that led to it."""
    late_loss: Tensor | None = None
    """An evaluation's, where no loss module has made it. It is read and checked after the rest of the step."""
    models_loss: int | None = None
    """In training, the tape's number for what a model has returned under the key `loss`."""
    differentiated: tuple[int | None, ...] = ()
    """Where there is one, the numbers of the tensors on which `backward` was called."""
    loss_is_not_the_scripts: bool = False
    """It is one term, or on another scale. So it is checked, but not recorded as the step's loss."""
    were_gradients_discarded: bool = False
    has_computed_a_loss: bool = False
    target_weights: tuple[Tensor, ...] = ()
    """What each mean cross-entropy has divided by. It is 0 where every target is ignored."""
    loss_scale: Reading | None = None
    gradients: Norms | None = None
    learning_rate: Any = None
    """A number, or a reading of one."""
    has_told_rate: bool = False
    """An optimizer that is not torch's has made an update."""
    metrics: Metrics | None = None
    is_only_metrics: bool = False
    """It stands for what the script has logged between two steps."""
    sample: Sample | None = None
    oddities: tuple[object, ...] = ()
    """Facts for the loop rules."""

    @property
    def batch(self) -> Batch | None:
        return self.batches[0] if self.batches else self.inputs

    @property
    def may_disguise_its_batch(self) -> bool:
        """In evaluation, loose code is not followed at all."""
        return self.phase != "train" or not self.batches or any(batch.may_be_disguised for batch in self.batches)

    def batches_ahead(self) -> Sequence[Batch]:
        """Where the script fetches several at once, as for a round of accumulation. One more is only a lookahead."""
        source = self.batches[0].source if self.batches else None
        return source.waiting if source and source.feed.fetches_in_rounds and len(source.waiting) > 1 else ()

    def all_batches(self) -> Sequence[Batch]:
        return [*self.batches, self.inputs] if self.inputs else self.batches

    def hold_datasets(self) -> None:
        for batch in self.batches:
            batch.hold_dataset()

    def begin_with_batch(self, tape: Tape, random: RandomState, waited: float) -> None:
        self.tape, self.random = tape, random
        self.data_seconds = waited = waited + (self.data_seconds or 0)
        self.started = time.perf_counter() - waited

    def use_tape(self, tape: Tape) -> None:
        self.tape = tape

    def note_random(self, random: RandomState) -> None:
        self.random = random

    def take_as_batch(self, inputs: Batch | None, call: Call | None = None) -> None:
        self.inputs, self.inputs_call = inputs, call

    def measure_fields(self, batch: Batch, prefix: str, readings: Readings, wanted: Mapping[str, object]) -> None:
        """Beyond the first few, only those that are `wanted`."""
        for position, (name, kept) in enumerate(zip(batch.names, batch.kept, strict=False)):
            if position < MOST_MEASURED_FIELDS or (wanted and not names_for(prefix + name).isdisjoint(wanted)):
                taken = kept if type(kept) is OfCopy else measure(batch.tensor(position), readings, is_kept=True)
                if taken:
                    self.fields[prefix + name] = taken

    def save_buffers(self, model: Model) -> None:
        saved = self.buffers_before = self.buffers_before or {}
        if (key := weakref.ref(model)) not in saved and (buffers := model.buffers()):
            saved[key] = BufferCopy(buffers)

    def save_attributes(self, model: Model, callee: nn.Module, *, may_skip: bool) -> None:
        self.attributes_before = self.attributes_before or {}
        model.carried.save(callee, self.attributes_before, may_skip=may_skip)

    def saved_attributes(self) -> list[SavedAttribute]:
        return [*(self.attributes_before or {}).values()]

    def models_with_buffers(self) -> list[Model]:
        return [model for reference in self.buffers_before or () if (model := reference())]

    def saved_buffers(self, model: Model) -> dict[str, Tensor]:
        copy = self.buffers_before.get(weakref.ref(model)) if self.buffers_before else None
        return copy.tensors() if copy else {}

    def restore_buffers(self) -> None:
        for buffer, before in self._buffers_with_their_copies():
            buffer.data.copy_(before)
        self._mend_attributes(is_over=False)

    def mend_state(self, *, is_over: bool) -> None:
        """Only what holds NaN or Inf. It waits for the device."""
        for buffer, before in self._buffers_with_their_copies():
            if has_nonfinite(buffer):
                buffer.data.copy_(before)
        self._mend_attributes(is_over=is_over)

    def _mend_attributes(self, *, is_over: bool) -> None:
        self.was_undone = True
        for attribute in self.saved_attributes():
            attribute.mend(even_with_a_graph=is_over)

    def _buffers_with_their_copies(self) -> Iterator[tuple[Tensor, Tensor]]:
        for model in self.models_with_buffers():
            buffers = model.buffers()
            for path, before in self.saved_buffers(model).items():
                if path in buffers and buffers[path].shape == before.shape:
                    yield buffers[path], before

    def note_model(self, to_pin: object, output: Measure | None, output_call: Call | None) -> None:
        if to_pin is not None:
            self.pinned.append(to_pin)
        if output_call:
            self.output, self.output_call = output, output_call

    def note_later_output(self, output: Measure | None, call: Call) -> None:
        # On the host, only a bad one is worth keeping.
        if output and (not output.ready or output.has_nan):
            self.later_outputs += ((output, call),)

    def unpin(self) -> list[Any]:
        pinned, self.pinned = self.pinned, []
        return pinned

    def note_labels(self, labels: LabelSample | None, target_weight: Tensor | None = None) -> None:
        """The step's are those of its first loss."""
        self.labels = self.labels or labels
        if target_weight is not None and len(self.target_weights) < MOST_LOSS_CALLS:
            self.target_weights += (target_weight,)

    def note_loss(self, loss: Reading | None, scale: Reading | None = None, call: Call | None = None) -> None:
        """One that is differentiated replaces one that was only computed."""
        self.loss_scale, self.loss_call = scale, call or self.loss_call
        if loss and self.were_gradients_discarded:
            self.losses, self.were_gradients_discarded = (loss, *self.losses[: MOST_LOSSES - 1]), False
        elif loss and len(self.losses) < MOST_LOSSES:
            self.losses = (*self.losses, loss) if self.backwards else (loss,)

    def note_loss_is_not_the_scripts(self) -> None:
        self.loss_is_not_the_scripts = True

    def note_discarded_gradients(self) -> None:
        """They were cleared before any update, as an attack's are. The next loss is the one that is trained on."""
        self.were_gradients_discarded = True

    def note_models_loss(self, number: int | None) -> None:
        self.models_loss = number

    def note_differentiated(self, numbers: Sequence[int | None]) -> None:
        self.differentiated += (*numbers,)

    def note_late_loss(self, loss: Tensor | None) -> None:
        self.late_loss = loss

    def note_computed_loss(self, loss: Tensor | None) -> None:
        """Of two, neither is known to be the script's loss."""
        self.late_loss, self.has_computed_a_loss = None if self.has_computed_a_loss else loss, True

    def note_curve(self, optimizer: str, first: int, end: int) -> None:
        self.curves += ((OPTIMIZERS_LOSS + optimizer, first, end),)

    def note_told_rate(self, rate: Reading | float | None) -> None:
        """The step's is that of its first update."""
        if not self.has_told_rate:
            self.learning_rate, self.has_told_rate = rate, True

    def note_backward(self, gradients: Norms, optimizer: Optimizer | None) -> list[Any]:
        """Returns its models, which it pins no longer. Under accumulation, no update will tell it its rate."""
        if (
            optimizer
            and optimizer.param_groups
            and not self.updated
            and isinstance(rate := optimizer.param_groups[0].get("lr"), float)
        ):
            self.learning_rate = rate
        pinned, self.pinned, self.gradients = self.pinned, [], gradients
        return pinned

    def note_rate(self, optimizer: Optimizer, readings: Readings) -> None:
        """The step's is that of its first update."""
        rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
        if not self.updated:
            is_number = isinstance(rate, (float, int, np.floating))
            self.learning_rate = rate if is_number else readings.scalar(rate) if isinstance(rate, Tensor) else None

    def note_metric(self, name: str, value: Reading | float) -> None:
        metrics = self.metrics = self.metrics or {}
        if len(metrics) < MOST_METRICS:
            metrics[name] = value

    def note_metrics(self, metrics: Metrics) -> None:
        """Those that it has already stay."""
        self.metrics = metrics | (self.metrics or {})

    def note_unrecorded_code(self) -> None:
        self.has_unrecorded_code = True

    def note_bad_index(self) -> None:
        self.has_bad_index = True

    def note_bad_evaluation(self) -> None:
        self.has_bad_evaluation = True

    def note_oddity(self, fact: object) -> None:
        if len(self.oddities) < MOST_ODDITIES:
            self.oddities += (fact,)

    def begin_sample(self, sample: Sample) -> Sample:
        self.sample = sample
        return sample

    def row(self, ended: float, seconds: float, memory: Memory | None, job: int, outline: Outline | None) -> Row:
        """Once its readings are on the host."""
        scale, norms, rate = self.loss_scale.first if self.loss_scale else None, self.gradients, self.learning_rate
        norm = norms and (norms.known_total or (norms.total() if norms.ready else None))
        record = Step(
            sequence=0,
            step=self.number,
            update=self.update,
            epoch=self.epoch,
            epochs_from=self.epochs_from,
            epochs_before=self.epochs_before,
            phase=self.phase or "eval",
            time=ended,
            seconds=seconds,
            data_seconds=self.data_seconds,
            loss=float(self.losses[0].held[0]) if self.losses and self.losses[0].ready else None,
            learning_rate=rate if type(rate) is float or rate is None else _number(rate),
            gradient_norm=norm / scale if norm and scale else norm,  # type: ignore[arg-type]
            loss_scale=scale,
            memory=memory,
            only_metrics=self.is_only_metrics,
            job=job,
            thread=self.thread,
        )
        if self.loss_is_not_the_scripts and not self.backwards:
            record.loss = None
        keys = subsets = None
        if self.batches:
            origin, keys = self.batches[0].origin, self.batches[0].keys
            if keys is None:
                keys = keys_in(self.batches[0])
            else:
                subsets = origin.dataset.subsets
            record.feed = origin.training_name if self.phase == "train" else origin.evaluation_name
            record.batches_left = self.batches[0].batches_left
        if self.metrics or self.curves or len(self.losses) > 1:
            metrics = {name: _number(value) for name, value in (self._more_losses() | (self.metrics or {})).items()}
            record.metrics = {name: value for name, value in metrics.items() if value is not None}
        return Row(
            record,
            self.fields,
            self.output,
            self.labels,
            self.sample,
            outline,
            self.failed or self.is_only_metrics,
            self.backwards_updated > 0,
            keys,
            subsets,
            self.were_gradients_discarded,
        )

    def _more_losses(self) -> Metrics:
        """Each optimizer's is the mean over its updates, as a GAN's critic may take several."""
        numbered: Metrics = {f"loss {n}": loss for n, loss in enumerate(self.losses[1:MOST_NUMBERED_LOSSES], 2)}
        updates: dict[str, list[float]] = {}
        for name, first, end in self.curves:
            if all(loss.ready for loss in self.losses[first:end]):
                updates.setdefault(name, []).append(sum(float(loss.held[0]) for loss in self.losses[first:end]))
        return numbered | {name: sum(losses) / len(losses) for name, losses in updates.items()}


def _number(value: Reading | float) -> float | None:
    return value.first if isinstance(value, Reading) else float(value)
