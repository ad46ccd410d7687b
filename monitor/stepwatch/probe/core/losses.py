"""What a loss is given and returns: the step's labels, shapes that do not match, and its terms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwatch.probe.capture.batches import Marks
from stepwatch.probe.capture.tape import Call, maker_of
from stepwatch.probe.core.evaluation_losses import MEAN, EvaluationLosses
from stepwatch.probe.core.steps import Steps
from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.copies import NUMPY_TYPES, bytes_of
from stepwatch.probe.runtime.torch_compat import is_nested
from stepwatch.probe.stats.labels import LABEL_SAMPLE, LabelSample
from stepwatch.probe.stats.transfers import Reading
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.loop.facts import LossShapes

_SEARCHED_RESULTS = 4


class Losses:
    def __init__(self, steps: Steps, marks: Marks) -> None:
        self._steps, self._tracker, self._readings, self._marks = steps, steps.tracker, steps.context.readings, marks
        self.in_evaluation = EvaluationLosses(steps)

    def saw_loss(self, output: object, target: Tensor) -> None:
        if (step := self._tracker.current) is None:
            return
        if step.labels is None and not (target.requires_grad or is_nested(target) or target.is_sparse):
            step.note_labels(LabelSample.of(target, self._readings))
        if isinstance(output, Tensor):
            if target.is_floating_point():
                _note_shapes(step, "the loss", output, target)
            if output.dtype is torch.float16 and self._tracker.steps >= self._steps.schedule.graph_due_at:
                self._steps.sample_of(step).note_half_precision_loss(output)

    def saw_class_loss(self, args: Sequence[Any], result: Sequence[Tensor] | None) -> None:
        """From a guard, which also sees a loss inside a model. `args` and `result` are the kernel's.

        On a device it is called twice: before the kernel, with no result, and after it.
        """
        scores, target = args[:2]
        if (step := self._tracker.current) is None or not scores.dim():
            return
        labels = None
        if step.labels is None and not (is_nested(target) or target.is_sparse):
            classes = scores.size(min(1, scores.dim() - 1))
            copy = bytes_of(target, LABEL_SAMPLE)
            taken = Reading(np.frombuffer(copy, NUMPY_TYPES[target.dtype])) if copy else None
            labels = LabelSample(taken or self._readings.sample(target, LABEL_SAMPLE), classes, int(args[4]), True, 0)
        step.note_labels(labels, result[1] if result and args[3] == MEAN else None)
        if result and not step.in_training_mode and self.in_evaluation.evaluates(step):
            self.in_evaluation.saw_class_loss(step, args, *result)
        if result and self._steps.audit.is_listening:
            self._steps.audit.saw_targets(step, target)
        if self._tracker.steps >= self._steps.schedule.graph_due_at:
            self._steps.sample_of(step).note_loss_site(sites.here())

    def saw_terms(self, step: LiveStep, result: object, is_evaluation: bool) -> None:
        """A module has returned a dict of losses, as detection models do, or a loss with a dict of its terms."""
        for part in result[:_SEARCHED_RESULTS] if isinstance(result, tuple) else (result,):
            for name, term in dict.items(part) if isinstance(part, dict) else ():
                if isinstance(name, str) and isinstance(term, Tensor) and not term.dim() and term.is_floating_point():
                    if name != "loss":
                        if reading := self._readings.scalar(term):
                            step.note_metric(name, reading)
                    elif is_evaluation:
                        step.note_late_loss(None if self.in_evaluation.ignores_models_loss else term.detach().clone())
                    elif term.requires_grad:
                        step.note_models_loss(self._steps.tape.number_of(term))

    def saw_difference(self, tensors: Sequence[Tensor]) -> None:
        """A model's column less a vector of the batch. A pairwise loss would add the dimension itself."""
        step, tape, (vector, column) = self._tracker.current, self._steps.tape, sorted(tensors, key=Tensor.dim)
        has_one_more = 0 < vector.dim() == column.dim() - 1 and not vector.requires_grad and torch.is_grad_enabled()
        if step and has_one_more and self._marks.of([vector]):
            maker = maker_of(tape.number_of(column), tape.calls, _rescales)
            if isinstance(maker, Call) and maker.training is not None:
                _note_shapes(step, "a subtraction", column, vector)


def _rescales(call: Call) -> bool:
    """As when an output is taken back to the targets' units."""
    return len(call.operands) == 1 and call.name in ("mul", "add", "div", "sub")


def _note_shapes(step: LiveStep, what: str, output: Tensor, target: Tensor) -> None:
    if output.requires_grad and not is_nested(output) and output.shape != target.shape:
        step.note_oddity(LossShapes(what, tuple(output.shape), tuple(target.shape), sites.here()))
