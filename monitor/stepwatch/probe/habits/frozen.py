"""Parameters that get gradients and are never updated."""

from __future__ import annotations

import gc
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from stepwatch.probe.capture.models import Models, parameters_of
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.habits.warner import Warner
from stepwatch.probe.sampling.autograd_graph import GraphSample
from stepwatch.probe.stats.transfers import Reading, Readings, readable, subsample
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.loop import frozen_parameter
from stepwatch.text.explanation import listed

LOOKS_AT_A_FROZEN_PARAMETER = 4
STEPS_WITHOUT_AN_UPDATE = 100


@dataclass
class _Stillness:
    first: Reading
    looks: int = 0
    parameters: list[int] = field(default_factory=list)


class Frozen:
    def __init__(self, warner: Warner, models: Models, readings: Readings) -> None:
        self._warner, self._models, self._readings = warner, models, readings
        self._stillness: _Stillness | None = None
        self._still_now: Reading | None = None

    def judge(self, graph: GraphSample, step: LiveStep, *, has_updated: bool) -> None:
        optimizers = self._models.optimizers_in_use()
        in_use = {id(p) for optimizer in optimizers for p in parameters_of(optimizer)}
        if not has_updated or any(isinstance(leaf, nn.Parameter) and id(leaf) not in in_use for leaf in graph.leaves):
            optimizers = self._models.optimizers()
        # Steps that a device hands over together are all judged at one moment, and so make only one look.
        is_too_soon = self._still_now is not None and not self._still_now.ready
        if not optimizers or is_too_soon or self._warner.has_warned(frozen_parameter.RULE):
            return
        held = {id(p): p for optimizer in optimizers for p in parameters_of(optimizer)}
        left_out = [leaf for leaf in graph.leaves if isinstance(leaf, nn.Parameter) and id(leaf) not in held]
        suspects = self._left_out_by_mistake(left_out, held) if left_out else []
        # One pass may be an accumulation, or a measurement of the gradients.
        is_never_updated = not has_updated and (step.epoch or 0) > 1 and step.number > STEPS_WITHOUT_AN_UPDATE
        if is_never_updated:
            suspects = [leaf for leaf in graph.leaves if id(leaf) in held]
        values = readable(suspects[0]) if suspects else None
        if values is None:
            self._stillness = None
            return
        # The script may be updating them by hand. A reading from a device is compared at the next look.
        identities, still, previous = [id(p) for p in suspects], self._stillness, self._still_now
        self._still_now = self._readings.take(subsample(values, 256))
        if (
            still is None
            or still.parameters != identities
            or previous is None
            or not np.array_equal(previous.values, still.first.values)
        ):
            self._stillness = _Stillness(self._still_now, parameters=identities)
            return
        still.looks += 1
        if still.looks != self._warner.needed(frozen_parameter.RULE, LOOKS_AT_A_FROZEN_PARAMETER):
            return
        if is_never_updated:
            summary = f"{type(optimizers[0]).__name__} has made no update in {step.number} steps"
            self._warner.warn(Finding(frozen_parameter.RULE, summary, "call optimizer.step() after backward()"), step)
        elif not _held_by_an_idle_optimizer(suspects[0]):
            self._warner.warn(self._about(suspects), step)

    def _about(self, suspects: list[Tensor]) -> Finding:
        known = {id(tensor): name for name, tensor in self._models.named_state().items()}
        names = [known[id(p)] for p in suspects if id(p) in known]
        shapes = [str(list(p.shape)) for p in suspects]
        what = listed("parameter", names) if names else f"unregistered parameters of {listed('shape', shapes)}"
        summary = f"gradients reach {what}, which no optimizer updates"
        module = known.get(id(suspects[0]), "").rpartition(".")[0]
        return Finding(frozen_parameter.RULE, summary, module=module or None)

    def _left_out_by_mistake(self, left_out: list[nn.Parameter], held: dict[int, Tensor]) -> list[Tensor]:
        """Giving the optimizer only a head, or only one of two networks, is a usual way to freeze the rest."""
        registered = {id(p) for model in self._models for p in model.parameters}
        has_orphans = any(
            key not in registered and p.grad is None and isinstance(p, nn.Parameter) for key, p in held.items()
        )
        missing = {id(p) for p in left_out}
        suspects: list[Tensor] = [p for p in left_out if id(p) not in registered]
        holds_no_model = not registered & held.keys()
        for model in self._models.in_use():
            own = [p for p in model.parameters if id(p) in missing]
            updated = sum(id(p) in held for p in model.parameters)
            is_its_head = bool(own) and own[-1] is model.parameters[-1] and len(own) <= updated
            if is_its_head or (has_orphans and (updated or holds_no_model)):
                suspects += own
            elif updated:
                # No one unfreezes a layer only to leave it out.
                suspects += [p for p in own if id(p) in model.frozen_at_first]
        return suspects


def _held_by_an_idle_optimizer(parameter: Tensor) -> bool:
    """One that has been built for a later stage, and so has not been seen yet."""
    optimizers = (found for found in gc.get_objects() if issubclass(type(found), torch.optim.Optimizer))
    return any(
        p is parameter
        for optimizer in optimizers
        if "param_groups" in vars(optimizer)
        for p in parameters_of(optimizer)
    )
