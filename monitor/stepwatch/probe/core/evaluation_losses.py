"""The loss of an evaluation, where a function computes it. Loose code is not followed there, so only kernels see it."""

from __future__ import annotations

import ast
import functools
import itertools
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwatch.probe.capture.tape import Call, Tape, calls_behind
from stepwatch.probe.core.steps import Steps
from stepwatch.probe.guards.catalogue import ELEMENTWISE_LOSSES
from stepwatch.probe.guards.kernels import KERNELS
from stepwatch.probe.pipeline import call_search
from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.step.live_step import LiveStep

NONE, MEAN = 0, 1
"""Reductions, as a kernel is given them."""
_SCALINGS = {"mul", "rmul", "div", "truediv", "itruediv", "mean"}
_BENDS = {"sqrt", "pow", "log", "log10", "log1p"}
_SUMS = {"add", "add_", "sub", "sub_", "__radd__", "__rsub__"}
_ADDS_TO_A_CALL = re.compile(r"\) *[-+] *[\w(.]")
_SEARCHED_CALLERS = 10
_CROSS_ENTROPY = torch.nn.functional.cross_entropy.__code__


class EvaluationLosses:
    def __init__(self, steps: Steps) -> None:
        self._tracker = steps.tracker
        self._trained_with: str | None = None
        self._returned_loss: tuple[int, int, int] | None = None
        """Where a model itself returned the training loss: its id, the count of its results, and the loss's place."""
        self.ignores_models_loss = False
        """The training does, as when it passes labels only to get the scores of their tokens."""

    def evaluation_begins(self) -> None:
        """Watching a kernel costs time in training too, so it waits until the script shows that it evaluates."""
        trained = self._tracker.trained_last
        call, place, _ = _loss_call(trained.tape) if trained else (None, 0, 0)
        self._trained_with = call.name if call else None
        is_of_a_module = call and call.training is not None
        self._returned_loss = (id(call.callee()), len(call.results or ()), place) if call and is_of_a_module else None
        self.ignores_models_loss = trained is not None and _has_ignored_models_loss(trained)
        if self._trained_with in ELEMENTWISE_LOSSES:
            KERNELS.watch_loss(self._trained_with)

    def model_returned(self, step: LiveStep, model: object, results: Sequence[Tensor]) -> None:
        """Without a graph."""
        if (known := self._returned_loss) and known[:2] == (id(model), len(results)) and not results[known[2]].dim():
            step.note_late_loss(results[known[2]].detach().clone())

    def is_the_loss(self, module: object, is_a_model: bool) -> bool:
        """By its name, or because it has given the training's loss."""
        has_given_it = self._returned_loss is not None and self._returned_loss[0] == id(module)
        return _is_named_a_loss(module) or (has_given_it and not is_a_model)

    @property
    def trains_on_several_modules(self) -> bool:
        """Then the first that an evaluation calls gives only one term. Otherwise a second one is a metric."""
        calls = trained.tape.calls if (trained := self._tracker.trained_last) else ()
        return sum(call.grad_enabled and _is_named_a_loss(call.callee()) for call in calls) > 1

    def is_one_term(self, locate: Callable[[], Site | None]) -> bool:
        """Where the training's loss is a sum, a validation that shares its code, or adds on this line, has one too."""
        whole = _loss_call(trained.tape)[0] if (trained := self._tracker.trained_last) else None
        if not (trained and whole and whole.name in _SUMS | _BENDS and (site := locate())):
            return False
        if _ADDS_TO_A_CALL.search(site.text):
            return True
        # A sum under `if training:` is not shared.
        is_shared = any(call.site == site for call in trained.tape.calls)
        return is_shared and _conditions_around(whole.site or site) <= _conditions_around(site)

    def is_on_another_scale(self, module: object) -> bool:
        """The training takes the root of its result, or divides its sum. The evaluation may do so too."""
        if (trained := self._tracker.trained_last) is None:
            return False
        call, _, scalings = _loss_call(trained.tape)
        if call and call.name.strip("_") in _BENDS:
            return any(
                each.callee() is module and call.operands[0] in (each.results or ()) for each in trained.tape.calls
            )
        if getattr(module, "reduction", None) != "sum":
            return False
        # One of them is a GradScaler's.
        return call is not None and call.callee() is module and scalings > bool(trained.loss_scale)

    def saw_elementwise_loss(self, name: str, args: Sequence[Any], result: Tensor) -> None:
        step, at = self._tracker.current, ELEMENTWISE_LOSSES[name]
        if step and name == self._trained_with and self.evaluates(step) and args[0].numel():
            # A sum would not be on the scale of the training's mean, if that is one.
            step.note_computed_loss(result.detach().clone() if len(args) <= at or args[at] == MEAN else None)

    def saw_class_loss(self, step: LiveStep, args: Sequence[Any], loss: Tensor, total_weight: Tensor) -> None:
        reduction, trained = args[3], self._tracker.trained_last
        if reduction == NONE or self.is_one_term(sites.here):
            step.note_computed_loss(None)
            return
        loss = loss.detach().clone()
        if smoothing := _label_smoothing():
            uniform = _against_uniform_targets(args[0].detach(), args[1], args[2], args[4])
            loss = torch.lerp(loss, uniform / total_weight if reduction == MEAN else uniform, smoothing)
        # A sum that the script will divide later is put on the scale of the training's mean.
        divides = reduction != MEAN and trained and trained.target_weights
        step.note_computed_loss(loss / total_weight if divides else loss)

    def evaluates(self, step: LiveStep) -> bool:
        return bool(step.called) and not step.in_training_mode and not self._tracker.looks_like_training(step)


def _is_named_a_loss(callee: object) -> bool:
    return "loss" in type(callee).__name__.lower()


@functools.lru_cache(maxsize=64)
def _conditions_around(site: Site) -> int:
    return sum(isinstance(node, ast.If | ast.IfExp) for node in call_search.nodes_around(site))


def _loss_call(tape: Tape) -> tuple[Call | None, int, int]:
    """The call whose result was the whole loss, that result's place among the call's, and how often it was scaled."""
    made: Any = tape.last_scalar and tape.last_scalar[0]
    scalings = 0
    for call in reversed(tape.calls):
        if call.results and made in call.results:
            if call.name.strip("_") not in _SCALINGS:
                return call, call.results.index(made), scalings
            made, scalings = call.operands[0], scalings + (call.name != "mean")
    return None, 0, 0


def _has_ignored_models_loss(step: LiveStep) -> bool:
    calls = calls_behind(step.tape.all_calls(), step.differentiated)
    used = {*step.differentiated, *(operand for call in calls for operand in call.operands)}
    # None stands for a loss whose making was not recorded.
    return bool(used) and used.isdisjoint((None, step.models_loss))


def _label_smoothing() -> float:
    """It is applied after the kernel, so only the caller's frame has it."""
    callers = (frame for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), _SEARCHED_CALLERS))
    return next((float(frame.f_locals["label_smoothing"]) for frame in callers if frame.f_code is _CROSS_ENTROPY), 0)


def _against_uniform_targets(log_scores: Tensor, targets: Tensor, weights: Tensor | None, ignored: int) -> Tensor:
    classes = min(1, log_scores.dim() - 1)
    if weights is not None:
        log_scores = log_scores * weights.view(-1, *[1] * (log_scores.dim() - classes - 1))
    return -log_scores.mean(classes).masked_fill_(targets == ignored, 0).sum()
