"""A model that is left in eval mode after an evaluation."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

from stepwatch.probe.capture.models import Model, Models, parameters_of
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.habits.warner import Warner
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.loop import eval_mode_training
from stepwatch.text.explanation import listed

STEPS_IN_A_ROW = 10


@dataclass
class _Mode:
    has_trained: bool = False
    was_evaluated: bool = False
    steps_in_eval_mode: int = 0


class EvalMode:
    def __init__(self, warner: Warner, models: Models) -> None:
        self._warner, self._models = warner, models
        self._modes: weakref.WeakKeyDictionary[Model, _Mode] = weakref.WeakKeyDictionary()

    def evaluated(self, model: Model) -> None:
        self._modes.setdefault(model, _Mode()).was_evaluated = True

    def judge(self, model: Model, was_training: bool, step: LiveStep) -> None:
        mode = self._modes.get(model) or self._modes.setdefault(model, _Mode())
        if was_training:
            mode.has_trained, mode.was_evaluated, mode.steps_in_eval_mode = True, False, 0
            return
        module = model.module()
        # An adversarial attack or a saliency map also runs backward in eval mode, but updates nothing.
        mode.steps_in_eval_mode += mode.has_trained and mode.was_evaluated and step.updated
        if module is None or mode.steps_in_eval_mode != self._warner.needed(eval_mode_training.RULE, STEPS_IN_A_ROW):
            return
        names = [
            model.label(p)
            for p, m in module.named_modules()
            if isinstance(m, torch_compat.DEPEND_ON_THE_MODE) and not m.training and vars(m).get("p", 1)
        ]
        updated = {id(p) for optimizer in self._models.optimizers_in_use() for p in parameters_of(optimizer)}
        if names and any(p.requires_grad and id(p) in updated for p in model.parameters):
            summary = f"{model.name} has trained in eval mode since an evaluation; see {listed('layer', names)}"
            self._warner.warn(Finding(eval_mode_training.RULE, summary, module=names[0]), step)
