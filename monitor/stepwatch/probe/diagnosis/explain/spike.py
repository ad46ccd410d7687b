"""Explains a finite spike by experiment: which samples caused it, or whether the model's state did."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.tape import Operand
from stepwatch.probe.diagnosis.blame.manual_indexing import picked_samples
from stepwatch.probe.diagnosis.blame.outliers import Outlier
from stepwatch.probe.diagnosis.experiments import Trial, are_few, guilty, without
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.samples.ownership import Blame, ownership_of
from stepwatch.probe.diagnosis.samples.reload_samples import fields_of
from stepwatch.probe.diagnosis.scene import Scene
from stepwatch.probe.diagnosis.tracing.rerun import Field, Goal, Observed, Outcome, Rerun, Substitute, in_place_of
from stepwatch.probe.stats.levels import Level
from stepwatch.probe.stats.transfers import readable
from stepwatch.schema.records import Spike
from stepwatch.text.explanation import percent, rounded

MOST_RANKED = 8
FEWEST_OF_A_MAJORITY = 7
Quantity = Literal["loss", "gradient norm"]


class Height(NamedTuple):
    """Of one backward pass, with a scaler's factor taken out. NaN stands for unknown."""

    loss: float
    norm: float

    def of(self, quantity: Quantity) -> float:
        return self.loss if quantity == "loss" else self.norm


class Leap(NamedTuple):
    quantity: Quantity
    value: float
    level: Level
    base: float
    """What it has leapt from."""

    @property
    def record(self) -> Spike:
        return Spike(self.quantity, self.level.halfway(self.base, self.value))

    def __str__(self) -> str:
        return f"the {self.quantity} leapt to {rounded(self.value)}, where it is usually {rounded(self.level.median)}"


class _RerunByRows(Rerun):
    """With no loader only the model's input is known as the batch, so a row is replaced in the targets and masks too.

    Replacing a row twice is the same as doing so once, so a tensor that is made from another comes to no harm.
    """

    def _find_fields(self) -> dict[Operand, list[Field]]:
        known = super()._find_fields()
        first = next(iter(known.values()), [])
        return {operand: first for call in self.calls for operand in call.operands} | known

    def run(self, mode: Observed, substitute: Substitute | None = None, backward: bool | None = None) -> Outcome:
        def in_rows(field: Field, tensor: Tensor) -> Tensor:
            has_the_rows = tensor.shape[:1] == field.tensor.shape[:1] == (field.batch.size,)
            is_data = not (tensor.requires_grad or tensor.data_ptr() in weights)
            return substitute(field, tensor) if substitute and has_the_rows and is_data else tensor

        weights = _trainable(self.scene)
        return super().run(mode, in_rows, backward)


class Experiments:
    """On one backward pass. The step is run again once to begin with, as the control."""

    def __init__(self, scene: Scene, goal: Goal, leap: Leap, scale: float) -> None:
        self._scene, self._leap, self._scale = scene, leap, scale
        self._rerun = Rerun(scene, goal) if scene.step.batches else _RerunByRows(scene, goal)
        self._threshold = leap.record.threshold
        self._trial = Trial(self._rerun, lambda outcome: self._height(outcome).of(leap.quantity) > self._threshold)
        self._control = self._height(self._rerun.run(Observed(scene)) if goal.tensors else Outcome())

    @property
    def reproduces(self) -> bool:
        return self._control.of(self._leap.quantity) > self._threshold

    @property
    def lies_elsewhere(self) -> bool:
        """This batch's own gradient is ordinary. The rest came from another rank, or from an earlier backward pass."""
        return self._leap.quantity == "gradient norm" and self._control.norm <= self._threshold

    def blame_samples(self, finding: Finding, outlier: Outlier | None, ordinary: Batch | None) -> bool:
        """Whether the spike goes without some samples, each of which causes it alone."""
        holders = _holders_in_any_field(outlier) if outlier else []
        # An earlier outlier may have harmed the model, so that no batch is ordinary any more.
        bar = self._threshold if outlier else self._leap.level.bar
        used = {field.batch for field in self._rerun.fields}
        batches = [outlier.field.batch] if outlier else self._scene.step.all_batches()
        for batch in (batch for batch in batches if self.reproduces and batch in used and batch.size):
            blame = guilty(self._trial, batch, [holders] if holders else [])
            is_few = are_few(blame.positions, batch)
            if not is_few and outlier and {*blame.positions} <= {*holders}:
                is_few = are_few(outlier.holders().positions, batch)
            if blame and is_few and self._rank(finding, batch, blame, bar, ordinary):
                return True
        return False

    def stays_without(self, outlier: Outlier) -> bool:
        """Then the outlier is there by chance."""
        holders = _holders_in_any_field(outlier) if self.reproduces else []
        outcome = without(self._trial, outlier.field.batch, holders) if holders else None
        return outcome is not None and self._trial.fails(outcome)

    def height_with_a_usual_value(self, outlier: Outlier) -> Height:
        """In the outlier's place. The rest of its samples stays, since that may be what the loss comes from."""
        field, usual = outlier.field, (outlier.span.low + outlier.span.high) / 2
        fields = fields_of(field.batch) | {field.path: field.tensor.masked_fill(field.tensor == outlier.value, usual)}
        return self._height(self._rerun.run(Observed(self._scene), in_place_of(field.batch, fields)))

    def height_on(self, other: Batch | None, only: Batch | None = None) -> Height:
        """What these weights make of another batch, in the place of the step's own. NaN if that cannot be tried.

        Without `only`, it stands in for a second loader's batch too, where it has that one's shapes.
        """
        own, theirs = only or self._scene.step.batch, fields_of(other) if other else {}
        used = [field for field in self._rerun.fields if field.batch is own]
        if not (
            self.reproduces and own and used and all(f.path in theirs and not theirs[f.path].is_meta for f in used)
        ):
            return self._height(Outcome())

        def substitute(field: Field, tensor: Tensor) -> Tensor:
            fits = not only and field.path in theirs and theirs[field.path].shape == tensor.shape
            return in_place_of(field.batch if fits else own, theirs)(field, tensor)

        return self._height(self._rerun.run(Observed(self._scene), substitute))

    def _rank(self, finding: Finding, batch: Batch, blame: Blame, bar: float, ordinary: Batch | None) -> bool:
        quantity, control = self._leap.quantity, self._control

        def height_without(positions: Sequence[int]) -> Height:
            if batch.size == 1:
                return self.height_on(ordinary, only=batch)
            return self._height(without(self._trial, batch, positions) or Outcome())

        rest, positions = height_without(blame.positions), [*blame.positions]
        if not rest.of(quantity) <= bar:
            return False
        alone = dict.fromkeys(positions, control)
        if 1 < len(positions) <= MOST_RANKED:
            alone = {at: height_without([other for other in positions if other != at]) for at in positions}
        positions = [at for at in positions if alone[at].of(quantity) > bar]
        if not positions:
            return False
        positions.sort(key=lambda at: -alone[at].of(quantity))
        name_samples(finding, self._scene, batch, ownership_of(batch).blame(positions, is_proved=blame.is_proved))
        finding.trial = self._trial
        finding.evidence.append(
            f"without {'it' if len(positions) == 1 else 'them'}, the loss is {rounded(rest.loss)} in place of "
            f"{rounded(control.loss)}, and the gradient norm {rounded(rest.norm)} in place of {rounded(control.norm)}"
        )
        if 1 < len(positions) <= MOST_RANKED:
            for index, what in enumerate(("loss", "gradient")):
                excess = [max(alone[at][index] - rest[index], 0) for at in positions]
                if 0 < sum(excess) < math.inf:
                    shares = ", ".join(percent(each / sum(excess)) for each in excess)
                    finding.evidence.append(f"their shares of the excess {what}, in that order: {shares}")
        return True

    def _height(self, outcome: Outcome) -> Height:
        if outcome.error or not outcome.values:
            return Height(math.nan, math.nan)
        first = outcome.values[0]
        # An input may require a gradient too, which the gate has not counted.
        counted = _trainable(self._scene)
        gradients = [readable(gradient) for leaf, gradient in outcome.gradients if leaf.data_ptr() in counted]
        norm = math.hypot(
            *(float(torch.linalg.vector_norm(each.cpu().double())) for each in gradients if each is not None)
        )
        return Height(float(first.detach()) / self._scale if first.numel() == 1 else math.nan, norm / self._scale)


def _trainable(scene: Scene) -> set[int]:
    """By address, as a re-run has other tensors for the same memory."""
    return {each.data_ptr() for each in scene.models.trainable(scene.tape.all_loose_parameters())}


def is_of_a_rare_class(finding: Finding) -> bool:
    """Nearly all other samples have one class or value, and these another. That surprise is what there is to learn."""
    labels, rows = finding.batch.labels() if finding.batch else None, finding.blame.rows
    if labels is None or not labels.dim() or not rows or max(rows) >= len(labels):
        return False
    if labels.numel() > len(labels):
        return _have_a_label_of_their_own(labels.cpu(), [*rows])
    values = labels.reshape(-1).tolist()
    others = [value for row, value in enumerate(values) if row not in rows]
    if len(others) < FEWEST_OF_A_MAJORITY:
        return False
    usual = statistics.mode(others)
    return others.count(usual) >= 0.9 * len(others) and all(values[row] != usual for row in rows)


def _have_a_label_of_their_own(labels: Tensor, rows: list[int]) -> bool:
    """Among several yes-or-no labels for each sample."""
    if labels.dim() != 2 or len(labels) - len(rows) < FEWEST_OF_A_MAJORITY or not ((labels == 0) | (labels == 1)).all():
        return False
    is_set = labels == 1
    return bool((is_set[rows] & (is_set.sum(0) == is_set[rows].sum(0))).any(1).all())


def name_samples(finding: Finding, scene: Scene, batch: Batch, blame: Blame) -> None:
    finding.batch, finding.blame = batch, blame
    if not scene.step.batches:
        finding.samples = picked_samples(scene, blame.rows)


def _holders_in_any_field(outlier: Outlier) -> list[int]:
    return sorted({at for each in (outlier, *outlier.others) for at in each.holders().positions})


def name_holders(finding: Finding, scene: Scene, outlier: Outlier) -> None:
    """With no experiment, the samples that hold the outlying values can still be read off."""
    batch = outlier.field.batch
    holders = outlier.holders()
    if holders and are_few(holders.positions, batch):
        name_samples(finding, scene, batch, holders)
        finding.evidence.append("the sample holds that value; no experiment confirmed that it caused the leap")
    elif holders:
        finding.evidence.append(f"no single sample is to blame: {len(holders.positions)} rows hold such values")
