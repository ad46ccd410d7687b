"""Recent copies of the weights, the buffers and the state of the optimizers and the scaler, kept on the host."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from stepwatch.probe.capture.budget import size_of
from stepwatch.probe.capture.models import Models, parameters_of
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.stats.transfers import is_spoilt, readable

FEW_BYTES = 2**20
COPIES = 2
LEAST_UPDATES_APART = 10
TIME_BUDGET = 0.015
MOST_EARLY_COPIES = 3
"""The first calls may be dry runs, after which the script sets the weights up."""
STEPS_TO_PROVE_GOOD = 4
"""Harm shows a few steps after it is done, so a copy from just before it showed may hold it already."""


class GoodState:
    """It refers to no live tensor, so a model that the script drops is still freed."""

    def __init__(self, step: int, models: Models, scaler: Any, frozen: list[Tensor]) -> None:
        self.step = step
        self._frozen = {id(tensor): _copied(tensor) for tensor in frozen}
        self._tensors = {key: _copied(tensor) for key, tensor in _weights_and_buffers(models)}
        self._optimizers = {
            (id(optimizer), id(parameter)): {n: _copied(v) for n, v in optimizer.state.get(parameter, {}).items()}
            for optimizer in models.optimizers()
            for parameter in parameters_of(optimizer)
        }
        self._scaler = scaler.state_dict() if scaler else None

    def add_new_tensors(self, models: Models) -> None:
        self._tensors |= {key: _copied(each) for key, each in _weights_and_buffers(models) if key not in self._tensors}

    def restore(self, models: Models, scaler: Any) -> None:
        """The learning rate stays as it is, since a schedule has gone on."""
        for key, tensor in _weights_and_buffers(models):
            _overwrite(tensor, self._tensors.get(key))
        # The script may have loaded a sound one on purpose.
        for tensor in (each for each in _frozen_weights(models) if id(each) in self._frozen and is_spoilt(each)):
            _overwrite(tensor, self._frozen[id(tensor)])
        for optimizer in models.optimizers():
            for parameter in parameters_of(optimizer):
                saved = self._optimizers.get((id(optimizer), id(parameter)))
                if saved:
                    state = optimizer.state[parameter]
                    for name, value in saved.items():
                        if isinstance(state.get(name), Tensor) and isinstance(value, Tensor):
                            _overwrite(state[name], value)
                        elif value is not None and not isinstance(value, Tensor):
                            state[name] = copy.deepcopy(value)
                elif saved is not None:
                    # It had not been updated yet, and its optimizer will begin afresh.
                    optimizer.state.pop(parameter, None)
        if scaler and self._scaler:
            scaler.load_state_dict(self._scaler)


class GoodStates:
    def __init__(self, models: Models) -> None:
        self._models, self._job = models, models.job
        self._copies: list[GoodState] = []
        self._copy_seconds, self._latest = math.inf, (0, time.perf_counter())
        self._early_copies = 0
        self._early_step: int | None = None
        """Until the first update's copy takes the early one's place."""
        self.bytes_needed = 0

    def take_early(self, step: int, most_bytes: float) -> None:
        """Before the first backward pass. It replaces any copy before it."""
        self._copies, self._early_copies = [], self._early_copies + 1
        if self._early_copies <= MOST_EARLY_COPIES:
            self.take(1, 0, None, most_bytes)
        self._early_step = step

    def was_taken_early_in(self, step: int) -> bool:
        return step == self._early_step

    def take(self, step: int, update: int, scaler: Any, most_bytes: float) -> int:
        """Returns how many updates must pass before the next copy, for copying to stay within its share of the time."""
        models, started = self._models, time.perf_counter()
        optimizers_state = (v for each in models.optimizers() for state in each.state.values() for v in state.values())
        tensors = [*dict(_weights_and_buffers(models)).values(), *optimizers_state]
        self.bytes_needed = COPIES * _bytes_of(tensors)
        # The state of an optimizer that is not torch's cannot be copied.
        fits = self.bytes_needed <= most_bytes and bool(models.optimizers())
        keeps_some = fits and self._job == models.job and self._early_step is None
        self._copies = self._copies[1 - COPIES :] if keeps_some else []
        self._job, self._early_step = models.job, None
        if fits:
            # A large backbone would space the copies out.
            room = min((most_bytes - self.bytes_needed) / COPIES, max(FEW_BYTES, self.bytes_needed / COPIES / 2))
            frozen = _frozen_weights(models)
            self._copies.append(GoodState(step, models, scaler, frozen if _bytes_of(frozen) <= room else []))
        (then, since), now = self._latest, time.perf_counter()
        # One slow copy on a busy machine must not space out the next ones.
        self._copy_seconds = min(now - started, 1.5 * self._copy_seconds)
        self._latest = update, now
        update_seconds = (started - since) / max(update - then, 1)
        apart = self._copy_seconds / (TIME_BUDGET * max(update_seconds, 1e-6)) if then else 0
        return max(LEAST_UPDATES_APART, math.ceil(apart))

    def extend_newest(self, most_bytes: float) -> None:
        """By a model that was not known yet."""
        if self._copies and _bytes_of(dict(_weights_and_buffers(self._models)).values()) <= most_bytes:
            self._copies[-1].add_new_tensors(self._models)

    def clear(self) -> None:
        self._copies = []

    def age_of_best(self, harm_seen_at: int) -> int | None:
        """How many newer copies there are than the best one to go back to. None if there is none."""
        steps = [each.step for each in reversed(self._copies)] if self._job == self._models.job else []
        proved = (age for age, step in enumerate(steps) if step <= harm_seen_at - STEPS_TO_PROVE_GOOD)
        return next(proved, len(steps) - 1 if steps and steps[-1] <= harm_seen_at else None)

    def restore(self, age: int, scaler: Any) -> int:
        """Returns the step at whose beginning the weights were like this."""
        del self._copies[len(self._copies) - age :]
        self._copies[-1].restore(self._models, scaler)
        return self._copies[-1].step


def _weights_and_buffers(models: Models) -> Iterator[tuple[object, Tensor]]:
    for optimizer in models.optimizers():
        yield from ((id(each), each) for each in parameters_of(optimizer) if each.requires_grad)
    for model in models.in_use():
        if (module := model.module()) is not None:
            yield from (((model.key, path), buffer) for path, buffer in module.named_buffers())


def _frozen_weights(models: Models) -> list[Tensor]:
    """No update harms them, but one may be a running average, as a codebook or a teacher is."""
    return [each for model in models.in_use() for each in model.parameters if not each.requires_grad]


def _bytes_of(values: Iterable[object]) -> int:
    tensors = (each for each in values if isinstance(each, Tensor) and not nn.parameter.is_lazy(each))
    return sum(size_of(torch_compat.dense_part(each)) for each in tensors)


def _copied(value: object) -> object:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    values = None if value.is_sparse else readable(value)
    return None if values is None else values.to("cpu", copy=True)


def _overwrite(tensor: Tensor, saved: object) -> None:
    values = readable(tensor)
    if values is not None and isinstance(saved, Tensor) and values.shape == saved.shape:
        # `.data` has a version counter of its own, so a graph that has yet to be differentiated stays valid.
        values.data.copy_(saved)
