"""Silent bugs in the shape of the loop. They need the live objects, so they are judged here and not in the daemon."""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.explanation import listed
from stepwatch.probe import internals, sites
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.graph import GraphSample
from stepwatch.probe.internals import is_nested
from stepwatch.probe.judges import Court
from stepwatch.probe.models import Model, parameters_of
from stepwatch.probe.readings import Norms, Reading, readable, subsample
from stepwatch.probe.reporter import Report
from stepwatch.probe.snapshot.writing import State
from stepwatch.probe.step import LiveStep
from stepwatch.rules import (
    Rule,
    dead_units,
    double_softmax,
    eval_mode_training,
    frozen_parameter,
    gradients_not_cleared,
    loss_broadcast,
)

STEPS_IN_A_ROW = 10
LOOKS_AT_A_FROZEN_PARAMETER = 4
DEAD_SHARE = 0.9
LOOKS_AT_DEAD_UNITS = 6
LEAST_ROWS = 128


@dataclass
class _Leftover:
    """A gradient that an update has used, and that nothing is known to have cleared since."""

    parameter: weakref.ref[Tensor]
    gradient: weakref.ref[Tensor]
    streak: int = 0
    before_backward: Norms | None = None


@dataclass
class _Units:
    most_active: float = 0
    fired: NDArray[np.bool_] | None = None
    looks: int = 0
    rows: int = 0


@dataclass
class _Mode:
    has_trained: bool = False
    was_evaluated: bool = False
    steps_in_eval_mode: int = 0


@dataclass
class _Stillness:
    first: Reading
    looks: int = 0
    parameters: list[int] = field(default_factory=list)


class HabitJudge:
    def __init__(self, court: Court) -> None:
        self._court, self._models = court, court.workshop.models
        self._warned: set[str] = set()
        self.leftovers: dict[int, _Leftover] = {}
        self._just_cleared: set[int | None] = set()
        """The optimizers whose zero_grad has run since their last update. None stands for a module's."""
        self._modes: weakref.WeakKeyDictionary[Model, _Mode] = weakref.WeakKeyDictionary()
        self._units: dict[str, _Units] = {}
        self._stillness: _Stillness | None = None
        self._still_now: Reading | None = None
        self._seen: Counter[str] = Counter()

    def saw_loss(self, step: LiveStep, output: Tensor, target: Tensor) -> None:
        if (
            is_nested(output)
            or output.shape == target.shape
            or output.numel() != target.numel()
            or not output.requires_grad
        ):
            return
        # Equal ranks, as in [N, 1] against [1, N], are how a pairwise loss is written on purpose.
        if output.dim() != target.dim() and target.is_floating_point():
            pairs = zip(reversed(output.shape), reversed(target.shape), strict=False)
            if any(a != b for a, b in pairs):
                summary = f"the loss got an output of shape {list(output.shape)} and a target of {list(target.shape)}"
                step.suspected = Finding(
                    loss_broadcast.RULE, f"{summary}, so every prediction meets every target", site=sites.here()
                )

    def cleared(self, owner: object) -> None:
        self._just_cleared.add(id(owner) if isinstance(owner, Optimizer) else None)
        if self.leftovers:
            for key in [id(owner)] if isinstance(owner, Optimizer) else list(self.leftovers):
                self.leftovers.pop(key, None)

    def before_backward(self) -> None:
        for optimizer, leftover in list(self.leftovers.items()):
            parameter, gradient = leftover.parameter(), leftover.gradient()
            if parameter is None or gradient is None or parameter.grad is not gradient:
                del self.leftovers[optimizer]
            elif leftover.before_backward is None or (
                leftover.before_backward.ready and leftover.before_backward.total()
            ):
                # `grad.data.zero_()` leaves no trace but the values.
                leftover.before_backward = self._court.readings.norms([gradient])

    def after_update(self, optimizer: Optimizer, step: LiveStep) -> None:
        if id(optimizer) in self._just_cleared or None in self._just_cleared:
            self._just_cleared -= {id(optimizer), None}
            return
        parameter = next((p for p in reversed(optimizer.param_groups[-1]["params"]) if p.grad is not None), None)
        before = self.leftovers.pop(id(optimizer), None)
        if parameter is None or parameter.grad is None or gradients_not_cleared.RULE.name in self._warned:
            return
        norms = before.before_backward if before else None
        streak = before.streak + 1 if before and norms and norms.ready and norms.total() > 0 else 0
        self.leftovers[id(optimizer)] = _Leftover(weakref.ref(parameter), weakref.ref(parameter.grad), streak)
        if streak >= self._needed(gradients_not_cleared.RULE, STEPS_IN_A_ROW):
            summary = (
                f"the last {streak} updates by {type(optimizer).__name__} each used the sum of all gradients so far"
            )
            self.warn(Finding(gradients_not_cleared.RULE, summary, site=sites.here()), step)

    def step_ended(self, step: LiveStep) -> None:
        """Called once the step's readings are on the host."""
        if not step.backwards:
            return
        if step.suspected:
            self._warn_if_habitual(step.suspected, step)
        for model, was_training in step.modes.items():
            self._judge_mode(model, was_training, step)
        if step.graph and step.graph.leaves:
            if op := step.graph.squashed_twice:
                summary = f"the loss applies a {op} to what a {op} has just returned"
                self._warn_if_habitual(Finding(double_softmax.RULE, summary, site=step.loss_site), step)
            self._judge_units(step.graph, step)
            self._judge_frozen(step.graph, step)

    def evaluated(self, model: Model) -> None:
        self._modes.setdefault(model, _Mode()).was_evaluated = True

    def _judge_mode(self, model: Model, was_training: bool, step: LiveStep) -> None:
        mode = self._modes.get(model) or self._modes.setdefault(model, _Mode())
        if was_training:
            mode.has_trained, mode.was_evaluated, mode.steps_in_eval_mode = True, False, 0
            return
        module = model.module()
        # An adversarial attack or a saliency map also runs backward in eval mode, but updates nothing.
        mode.steps_in_eval_mode += mode.has_trained and mode.was_evaluated and step.updated
        if module is None or mode.steps_in_eval_mode != self._needed(eval_mode_training.RULE, STEPS_IN_A_ROW):
            return
        names = [
            model.label(p)
            for p, m in module.named_modules()
            if isinstance(m, internals.DEPEND_ON_THE_MODE) and not m.training and vars(m).get("p", 1)
        ]
        updated = {id(p) for optimizer in self._models.optimizers_in_use() for p in parameters_of(optimizer)}
        if names and any(p.requires_grad and id(p) in updated for p in model.parameters):
            summary = f"{model.name} has trained in eval mode since an evaluation; see {listed('layer', names)}"
            self.warn(Finding(eval_mode_training.RULE, summary, module=names[0]), step)

    def _judge_units(self, graph: GraphSample, step: LiveStep) -> None:
        owners = (
            {id(t): name.rpartition(".")[0] for name, t in self._models.named_state().items()} if graph.relus else {}
        )
        firing: dict[str, tuple[NDArray[np.bool_], int]] = {}
        for weight, reading, rows in graph.relus:
            if (name := owners.get(id(weight))) and reading.ready and reading.finite and len(reading.values) >= 8:
                fired, seen = firing.get(name, (np.zeros(len(reading.values), bool), 0))
                firing[name] = (
                    (fired | (reading.values > 0), seen + rows) if len(fired) == len(reading.values) else (fired, seen)
                )
        for name, (fired, rows) in firing.items():
            units = self._units.setdefault(f"{step.job} {name} {len(fired)}", _Units())
            units.most_active = max(units.most_active, float(fired.mean()))
            units.fired = fired if units.fired is None else units.fired | fired
            units.looks, units.rows = units.looks + 1, units.rows + rows
            alive = float(units.fired.mean())
            if alive > 1 - DEAD_SHARE:
                units.fired, units.looks, units.rows = None, 0, 0
            elif (
                units.looks >= self._needed(dead_units.RULE, LOOKS_AT_DEAD_UNITS)
                and units.rows >= LEAST_ROWS
                and units.most_active > 2.5 * alive
            ):
                summary = f"{1 - alive:.0%} of the ReLU units after {name} were 0 for the last {units.rows:,} rows"
                self.warn(Finding(dead_units.RULE, summary, module=name), step)

    def _judge_frozen(self, graph: GraphSample, step: LiveStep) -> None:
        optimizers = self._models.optimizers()
        if not optimizers or frozen_parameter.RULE.name in self._warned:
            return
        held = {id(p): p for optimizer in optimizers for p in parameters_of(optimizer)}
        left_out = [leaf for leaf in graph.leaves if isinstance(leaf, nn.Parameter) and id(leaf) not in held]
        suspects = self._left_out_by_mistake(left_out, held) if left_out else []
        values = readable(suspects[0]) if suspects else None
        if values is None:
            self._stillness = None
            return
        # The script may be updating them by hand. A reading from a device is compared at the next look.
        identities, still, previous = [id(p) for p in suspects], self._stillness, self._still_now
        self._still_now = self._court.readings.take(subsample(values, 256))
        if (
            still is None
            or still.parameters != identities
            or previous is None
            or not np.array_equal(previous.values, still.first.values)
        ):
            self._stillness = _Stillness(self._still_now, parameters=identities)
            return
        still.looks += 1
        if still.looks == self._needed(
            frozen_parameter.RULE, LOOKS_AT_A_FROZEN_PARAMETER
        ) and not _held_by_an_idle_optimizer(suspects[0]):
            known = {id(tensor): name for name, tensor in self._models.named_state().items()}
            names = [
                known.get(id(p), f"of shape {list(p.shape)} that is not registered in the model") for p in suspects
            ]
            summary = f"gradients reach {listed('parameter', names)}, which no optimizer updates"
            self.warn(
                Finding(
                    frozen_parameter.RULE, summary, module=known.get(id(suspects[0]), "").rpartition(".")[0] or None
                ),
                step,
            )

    def _left_out_by_mistake(self, left_out: list[nn.Parameter], held: dict[int, Tensor]) -> list[Tensor]:
        """Giving the optimizer only a head, or only one of two networks, is a usual way to freeze the rest."""
        registered = {id(p) for model in self._models for p in model.parameters}
        has_orphans = any(
            key not in registered and p.grad is None and isinstance(p, nn.Parameter) for key, p in held.items()
        )
        missing = {id(p) for p in left_out}
        suspects: list[Tensor] = [p for p in left_out if id(p) not in registered]
        for model in self._models.in_use():
            own = [p for p in model.parameters if id(p) in missing]
            updated = sum(id(p) in held for p in model.parameters)
            is_its_head = bool(own) and own[-1] is model.parameters[-1] and len(own) <= updated
            if is_its_head or (has_orphans and (updated or not registered & held.keys())):
                suspects += own
        return suspects

    def _needed(self, rule: Rule, usual: int) -> int:
        patience = self._court.policy.settings.rules.get(rule.name, 1.0)
        return usual if patience == "off" else max(1, round(usual * patience))

    def _warn_if_habitual(self, finding: Finding, step: LiveStep) -> None:
        self._seen[finding.rule.name] += 1
        if self._seen[finding.rule.name] >= self._needed(finding.rule, 1):
            self.warn(finding, step)

    def warn(self, finding: Finding, step: LiveStep) -> None:
        if finding.rule.name not in self._warned:
            self._warned.add(finding.rule.name)
            self._court.reports.fault(Report(finding, step, State.for_a_warning()))


def _held_by_an_idle_optimizer(parameter: Tensor) -> bool:
    """One that has been built for a later stage, and so has not been seen yet."""
    optimizers = (found for found in gc.get_objects() if issubclass(type(found), torch.optim.Optimizer))
    return any(
        p is parameter
        for optimizer in optimizers
        if "param_groups" in vars(optimizer)
        for p in parameters_of(optimizer)
    )
