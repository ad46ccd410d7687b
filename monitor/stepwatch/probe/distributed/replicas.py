"""Compares the copies of a DistributedDataParallel model."""

from __future__ import annotations

import gc
import weakref
from typing import NamedTuple

import numpy as np
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from stepwatch.probe.capture.models import Models, parameters_of
from stepwatch.probe.distributed.kv_store import Board
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.stats.transfers import Norms, Readings, Values
from stepwatch.rules.loop.facts import Replica

FIRST_LOOK = 4
LONGEST_INTERVAL = 256
LOOKS_KEPT = 16


class _Look(NamedTuple):
    updates: int
    names: list[str]
    norms: Norms
    is_half_precision: bool


class Replicas:
    """At the same updates each rank takes its weights' norms. Two post them, and all compare a look later."""

    def __init__(self, board: Board, models: Models, readings: Readings) -> None:
        self._board, self._models, self._readings = board, models, readings
        self._job: int | None = None
        self._start_over()

    def _start_over(self) -> None:
        self._wrapper: weakref.ref[DistributedDataParallel] | None = None
        self._updates = self._updated_at = 0
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._due_at = FIRST_LOOK
        self._look: _Look | None = None
        self._is_posted = self._is_deliberate = self._is_local = False

    def called(self, module: nn.Module) -> None:
        if isinstance(module, DistributedDataParallel):
            self._is_local = not module.require_backward_grad_sync

    def after_update(self, optimizer: Optimizer, step: int) -> None:
        if self._job != self._models.job:
            self._job = self._models.job
            self._start_over()
            # The commonest cause is that the wrapper is never called, so no hook would come across it.
            # Not issubclass, which is slow for an abstract base class.
            wrappers = [
                found for found in gc.get_objects() if type.__subclasscheck__(DistributedDataParallel, type(found))
            ]
            self._wrapper = next((weakref.ref(w) for w in wrappers if _trains(optimizer, w)), None)
        wrapper = self._wrapper() if self._wrapper and step != self._updated_at else None
        if wrapper and self._is_its_own(optimizer, wrapper):
            self._updates, self._updated_at = self._updates + 1, step
            # An update from gradients that were kept local on purpose is local SGD.
            self._is_deliberate |= self._is_local or "LocalSGD" in type(optimizer).__name__

    def before_backward(self) -> Replica | None:
        """Not right after the update: a sharded optimizer shares its weights only once our hook has run."""
        wrapper = self._wrapper() if self._wrapper else None
        if wrapper is None or self._is_deliberate or torch_compat.lets_replicas_differ(wrapper):
            return None
        if self._look and not self._is_posted and self._look.norms.ready:
            self._is_posted = True
            if dist.get_rank() in _references(wrapper):
                look = self._look
                self._board.put(self._key(dist.get_rank(), look), np.append(look.norms.each(), look.updates).tobytes())
        if self._updates < self._due_at:
            return None
        other = next((rank for rank in _references(wrapper) if rank != dist.get_rank()), None)
        comparison = self._compare(self._look, other) if self._look and other is not None else None
        self._due_at += min(self._due_at, LONGEST_INTERVAL)
        shared = {n: p for n, p in wrapper.module.named_parameters() if n not in wrapper.parameters_to_ignore}
        is_half = any(p.element_size() < 4 for p in shared.values())
        self._look = _Look(self._updates, list(shared), self._readings.norms(list(shared.values())), is_half)
        self._is_posted = False
        return comparison

    def _is_its_own(self, optimizer: Optimizer, wrapper: DistributedDataParallel) -> bool:
        if optimizer not in self._optimizers:
            self._optimizers[optimizer] = _trains(optimizer, wrapper)
        return self._optimizers[optimizer]

    def _compare(self, look: _Look, other: int) -> Replica | None:
        posted = self._board.get(self._key(other, look))
        theirs: Values = np.frombuffer(posted or b"")
        if len(theirs) != len(look.names) + 1 or theirs[-1] != look.updates or not look.norms.ready:
            return None
        with np.errstate(all="ignore"):
            gaps = np.abs(look.norms.each() - theirs[:-1]) / np.maximum(theirs[:-1], 1e-6)
        by_name = dict(zip(look.names, gaps.tolist(), strict=True))
        return Replica(look.updates, dist.get_rank(), other, by_name, look.is_half_precision)

    def _key(self, rank: int, look: _Look) -> str:
        return f"weights/{self._job}/{rank}/{look.updates % (LOOKS_KEPT * LONGEST_INTERVAL)}"


def _trains(optimizer: Optimizer, wrapper: DistributedDataParallel) -> bool:
    return not {*map(id, wrapper.parameters())}.isdisjoint(map(id, parameters_of(optimizer)))


def _references(wrapper: DistributedDataParallel) -> list[int]:
    """Two, because ranks that have stopped talking also drift apart in time, and only the later one can compare."""
    return torch_compat.ranks_of(wrapper.process_group)[:2]
