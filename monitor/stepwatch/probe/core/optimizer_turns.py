"""Optimizers that take turns, as in a GAN or an actor-critic. The loss of each gets a curve of its own."""

from __future__ import annotations

import itertools
import linecache
import re
import sys
import traceback
import weakref

from torch.optim import Optimizer

from stepwatch.probe.capture.models import Models, parameters_of
from stepwatch.probe.runtime.sites import is_ours
from stepwatch.probe.step.live_step import LiveStep

MOST_CURVES = 32
_CALLERS_SEARCHED = 20
_STEPPED = re.compile(r"scaler\.step\((?P<scaled>[\w.]+)[,)]|(?<![\w.\])])(?P<own>[\w.]+)\.step\(")
_SAYS_NOTHING = re.compile(r"_*(self|o|opt|optim|optimi[sz]er)")


class OptimizerTurns:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._names: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
        self._latest: weakref.ref[Optimizer] | None = None
        """The last that had a loss of its own."""
        self._take_turns = False
        self.sole: int | None = None
        """The id of an optimizer that has had no other to take turns with. Its updates need not be told."""

    def updated(self, optimizer: Optimizer, step: LiveStep) -> None:
        """After a backward pass of its own. Optimizers that share one have one loss."""
        latest, is_known, self.sole = self._latest() if self._latest else None, optimizer in self._names, None
        if not is_known and len(self._names) < MOST_CURVES:
            self._names[optimizer] = self._new_name(optimizer)
        if optimizer not in self._names or step.backwards_updated >= len(step.losses):
            return
        if latest is not None and latest is not optimizer:
            # One that merely follows another, as in the next fold, does not take turns with it.
            self._take_turns |= is_known or step.backwards_updated > 0
            if step.backwards_updated == 1 and not step.curves:
                step.note_curve(self._names[latest], 0, 1)
        if self._take_turns:
            step.note_curve(self._names[optimizer], step.backwards_updated, len(step.losses))
        elif len(self._names) == 1:
            self.sole = id(optimizer)
        self._latest = weakref.ref(optimizer)

    def _new_name(self, optimizer: Optimizer) -> str:
        name = _name_in_source() or self._model_of(optimizer) or type(optimizer).__name__
        names = (f"{name} {number}" if number > 1 else name for number in itertools.count(1))
        return next(each for each in names if each not in self._names.values())

    def _model_of(self, optimizer: Optimizer) -> str | None:
        """The smallest part of a model that holds all of its parameters."""
        own = {*map(id, parameters_of(optimizer))}
        for model in self._models:
            if paths := [path.split(".")[:-1] for path, tensor in model.state().items() if id(tensor) in own]:
                shared = itertools.takewhile(lambda parts: len({*parts}) == 1, zip(*paths, strict=False))
                return model.label(".".join(parts[0] for parts in shared))
        return None


def _name_in_source() -> str | None:
    """What the calling code calls it: "critic" for `self.critic.optimizer.step()`."""
    for frame, line in itertools.islice(traceback.walk_stack(sys._getframe()), _CALLERS_SEARCHED):
        file = frame.f_code.co_filename
        if not is_ours(file) and (found := _STEPPED.search(linecache.getline(file, line))):
            words = [word for word in (found["scaled"] or found["own"]).split(".") if not _SAYS_NOTHING.fullmatch(word)]
            # A wrapper's own `step` passes the call on. Any other function is the one that chose the optimizer.
            if words or "step" not in frame.f_code.co_name.split("_")[-1:]:
                return ".".join(words) or None
    return None
