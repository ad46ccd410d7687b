"""One batch's way through training or evaluation, while it is happening."""

from __future__ import annotations

import operator
import time
import weakref
from typing import TYPE_CHECKING

from msgspec import Struct, field
from torch import Tensor

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.models import Model
from stepwatch.probe.capture.tape import Call, Tape
from stepwatch.probe.output.step_buffer import Draft
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.randomness import RandomState
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.sampling.autograd_graph import GraphSample
from stepwatch.probe.sampling.layers import LayerSample
from stepwatch.probe.stats.labels import LabelSample
from stepwatch.probe.stats.tensors import Measure
from stepwatch.probe.stats.transfers import Norms, Reading
from stepwatch.schema.records import Memory, Phase, Step

if TYPE_CHECKING:
    from stepwatch.probe.diagnosis.finding import Finding

_kind_of = operator.attrgetter("device", "dtype")


class BufferCopy:
    """A model's small buffers as they were before its forward pass, at the cost of one kernel."""

    def __init__(self, buffers: dict[str, Tensor]) -> None:
        groups = [buffers]
        if len({*map(_kind_of, buffers.values())}) > 1:
            kinds = {*map(_kind_of, buffers.values())}
            groups = [{path: b for path, b in buffers.items() if _kind_of(b) == kind} for kind in kinds]
        self._groups = [
            (dict(zip(group, map(Tensor.size, group.values()), strict=True)), torch_compat.flattened([*group.values()]))
            for group in groups
        ]

    def tensors(self) -> dict[str, Tensor]:
        return {
            path: piece.view(shape)
            for shapes, flat in self._groups
            for (path, shape), piece in zip(
                shapes.items(), flat.split([s.numel() for s in shapes.values()]), strict=True
            )
        }


class LiveStep(Struct, eq=False):
    tape: Tape
    batches: list[Batch] = []
    number: int = 0
    epoch: int | None = None
    phase: Phase | None = None
    """Settled by the first backward pass, by a fault or by the step's end."""
    is_counted: bool = False
    job: int = 0
    random: RandomState | None = None
    started: float = field(default_factory=time.perf_counter)
    seconds: float = 0
    data_seconds: float | None = None
    ended_at: float = 0
    ticket: int = 0

    guessed: bool = False
    touched: Batch | None = None
    """The batch that loose code used last, which is all there is to go by until a model is called."""
    fetched_since: bool = False
    inputs: Batch | None = None
    inputs_call: Call | None = None

    called: dict[int, None] = {}
    """The ids of its models, in order."""
    pinned: list[object] = []
    """Its models, until its backward pass: a script that gives up on a NaN may let them go before we look."""
    modes: dict[Model, bool] = {}
    """Whether each model was in training mode for any of its calls."""
    buffers_before: dict[weakref.ref[Model], BufferCopy] = {}
    built_graph: bool = False
    in_training_mode: bool = False
    backwards: int = 0
    updated: bool = False
    failed: bool = False
    has_bad_index: bool = False

    fields: dict[str, Measure] = {}
    output: Measure | None = None
    output_call: Call | None = None
    labels: LabelSample | None = None
    losses: list[Reading] = []
    loss_call: Call | None = None
    loss_site: Site | None = None
    target_weights: list[Tensor] = []
    """What each mean cross-entropy has divided by. It is 0 where every target is ignored."""
    loss_scale: Reading | None = None
    gradients: Norms | None = None
    learning_rate: Reading | float | None = None
    metrics: dict[str, Reading | float] = {}
    memory: Memory | None = None

    tables: dict[str, tuple[Reading | int, int]] = {}
    layers: LayerSample | None = None
    graph_is_due: bool = False
    graph: GraphSample | None = None
    loss_input: Reading | None = None
    """Its magnitude, in float16. Loose code may have scaled the model's output, as by a temperature."""
    weights_before: Tensor | None = None
    update_ratio: Reading | None = None
    suspected: Finding | None = None

    @property
    def batch(self) -> Batch | None:
        return self.batches[0] if self.batches else self.inputs

    @property
    def first_called(self) -> int | None:
        return next(iter(self.called), None)

    @property
    def may_disguise_its_batch(self) -> bool:
        """In evaluation, loose code is not followed at all."""
        return self.phase != "train" or not self.batches or any(batch.may_be_disguised for batch in self.batches)

    def all_batches(self) -> list[Batch]:
        return [*self.batches, self.inputs] if self.inputs else self.batches

    def hold_datasets(self) -> None:
        for batch in self.batches:
            batch.hold_dataset()

    def count_update(self) -> None:
        self.updated = True
        for batch in self.batches:
            batch.updates += 1

    def save_buffers(self, model: Model) -> None:
        if (key := weakref.ref(model)) not in self.buffers_before and (buffers := model.buffers()):
            self.buffers_before[key] = BufferCopy(buffers)

    def models_with_buffers(self) -> list[Model]:
        return [model for reference in self.buffers_before if (model := reference())]

    def saved_buffers(self, model: Model) -> dict[str, Tensor]:
        copy = self.buffers_before.get(weakref.ref(model))
        return copy.tensors() if copy else {}

    def restore_buffers(self) -> None:
        for model in self.models_with_buffers():
            buffers = model.buffers()
            for path, before in self.saved_buffers(model).items():
                if path in buffers and buffers[path].shape == before.shape:
                    buffers[path].data.copy_(before)

    def draft(self, sequence: int) -> Draft:
        batch, scale = self.batch, self.loss_scale.first if self.loss_scale else None
        record = Step(
            sequence=sequence,
            step=self.number,
            epoch=self.epoch,
            phase=self.phase or "eval",
            time=self.ended_at,
            seconds=self.seconds,
            data_seconds=self.data_seconds,
            loss=self.losses[0].first if self.losses else None,
            learning_rate=_number(self.learning_rate),
            gradient_norm=self.gradients.total() / (scale or 1) if self.gradients and self.gradients.ready else None,
            loss_scale=scale,
            memory=self.memory,
            job=self.job,
        )
        if batch and self.batches:
            record.feed, record.batches_left = batch.feed_name(self.phase), batch.batches_left
        if self.graph:
            record.edges, record.attention_score = self.graph.edge_records(), self.graph.attention_score()
            record.update_ratio = _number(self.update_ratio)
        if self.tables:
            record.tables = {name: (int(_number(top) or 0), size) for name, (top, size) in self.tables.items()}
        if self.metrics or len(self.losses) > 1:
            later_losses = {f"loss {position}": loss for position, loss in enumerate(self.losses[1:], 2)}
            metrics = {name: _number(value) for name, value in (later_losses | self.metrics).items()}
            record.metrics = {name: value for name, value in metrics.items() if value is not None}
        outline = batch.outline() if batch else None
        return Draft(record, self.fields, self.output, self.labels, self.layers, outline, self.failed)


def _number(value: Reading | float | None) -> float | None:
    return value.first if isinstance(value, Reading) else value
