"""One batch's way through training or evaluation, while it is happening."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from stepwatch.probe.batches import Batch
from stepwatch.probe.graph import GraphSample
from stepwatch.probe.labels import LabelSample
from stepwatch.probe.layers import LayerSample
from stepwatch.probe.models import Model
from stepwatch.probe.randomness import RandomState
from stepwatch.probe.readings import Measure, Norms, Reading
from stepwatch.probe.sites import Site
from stepwatch.probe.tape import Call, Tape
from stepwatch.records import Memory, Phase, Step

if TYPE_CHECKING:
    from stepwatch.probe.diagnosis.finding import Finding


class BufferCopy:
    """A model's small buffers as they were before its forward pass, at the cost of one kernel."""

    def __init__(self, buffers: dict[str, Tensor]) -> None:
        groups: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = {}
        for path, buffer in buffers.items():
            groups.setdefault((buffer.device, buffer.dtype), {})[path] = buffer
        with torch.no_grad():
            self._groups = [
                (
                    {path: b.shape for path, b in group.items()},
                    torch.cat([b if b.dim() == 1 else b.reshape(-1) for b in group.values()]),
                )
                for group in groups.values()
            ]

    def tensors(self) -> dict[str, Tensor]:
        return {
            path: piece.view(shape)
            for shapes, flat in self._groups
            for (path, shape), piece in zip(
                shapes.items(), flat.split([s.numel() for s in shapes.values()]), strict=True
            )
        }


@dataclass(eq=False)
class LiveStep:
    tape: Tape
    started: float = field(default_factory=time.perf_counter)
    random: RandomState | None = None
    number: int = 0
    is_counted: bool = False
    epoch: int | None = None
    phase: Phase | None = None
    """Settled by the first backward pass, by a fault or by the step's end."""

    batches: list[Batch] = field(default_factory=list)
    guessed: bool = False
    touched: Batch | None = None
    """The batch that loose code used last, which is all there is to go by until a model is called."""
    fetched_since: bool = False
    inputs: Batch | None = None
    inputs_call: Call | None = None

    called: list[int] = field(default_factory=list)
    built_graph: bool = False
    in_training_mode: bool = False
    backwards: int = 0
    updated: bool = False
    failed: bool = False
    pinned: list[object] = field(default_factory=list)
    """Its models, until its backward pass: a script that gives up on a NaN loss may let them go before we look."""
    buffers_before: WeakKeyDictionary[Model, BufferCopy] = field(default_factory=WeakKeyDictionary)

    seconds: float = 0
    ended_at: float = 0
    data_seconds: float | None = None
    losses: list[Reading] = field(default_factory=list)
    loss_scale: Reading | None = None
    gradients: Norms | None = None
    learning_rate: Reading | float | None = None
    fields: dict[str, Measure] = field(default_factory=dict)
    output: Measure | None = None
    output_call: Call | None = None
    loss_call: Call | None = None
    labels: LabelSample | None = None
    layers: LayerSample | None = None
    memory: Memory | None = None
    job: int = 0
    graph_is_due: bool = False
    graph: GraphSample | None = None
    loss_site: Site | None = None
    tables: dict[str, tuple[Reading | int, int]] = field(default_factory=dict)
    weights_before: Tensor | None = None
    update_ratio: Reading | None = None
    modes: dict[Model, bool] = field(default_factory=dict)
    """Whether each model was in training mode for any of its calls."""
    suspected: Finding | None = None
    metrics: dict[str, Reading | float] = field(default_factory=dict)

    @property
    def batch(self) -> Batch | None:
        return self.batches[0] if self.batches else self.inputs

    def count_update(self) -> None:
        self.updated = True
        for batch in self.batches:
            batch.updates += 1

    def saved_buffers(self, model: Model) -> dict[str, Tensor]:
        return self.buffers_before[model].tensors() if model in self.buffers_before else {}

    def record(self, sequence: int) -> Step:
        scale = (self.loss_scale.first if self.loss_scale else None) or 1.0
        later_losses = {f"loss {position}": loss for position, loss in enumerate(self.losses[1:], 2)}
        metrics = {name: _number(value) for name, value in (later_losses | self.metrics).items()}
        return Step(
            sequence=sequence,
            step=self.number,
            epoch=self.epoch,
            phase=self.phase or "eval",
            time=self.ended_at,
            seconds=self.seconds,
            data_seconds=self.data_seconds,
            loss=self.losses[0].first if self.losses else None,
            learning_rate=_number(self.learning_rate),
            gradient_norm=self.gradients.total() / scale if self.gradients and self.gradients.ready else None,
            loss_scale=_number(self.loss_scale),
            fields={name: stats for name, measure in self.fields.items() if (stats := measure.stats())},
            output=self.output.stats() if self.output else None,
            labels=self.labels.histogram() if self.labels else None,
            layers=self.layers.layers(scale) if self.layers else {},
            memory=self.memory,
            job=self.job,
            feed=self.batches[0].feed_name(self.phase) if self.batches else "",
            batches_left=self.batches[0].batches_left if self.batches else None,
            edges=self.graph.edge_records() if self.graph else {},
            tables={name: (int(_number(top) or 0), size) for name, (top, size) in self.tables.items()},
            attention_score=self.graph.attention_score() if self.graph else None,
            update_ratio=_number(self.update_ratio),
            metrics={name: value for name, value in metrics.items() if value is not None},
        )


def _number(value: Reading | float | None) -> float | None:
    return value.first if isinstance(value, Reading) else value
