"""Notices batches that no update learns from: their gradients are cleared unused, or are never computed."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.runtime.torch_compat import steps_plainly
from stepwatch.probe.stats.memory import graphs_alive
from stepwatch.rules.loop.facts import Discarded


class Discards:
    def __init__(self) -> None:
        self.count = 0
        """Of such steps since the last update."""
        self._latest, self._optimizer = -1, 0
        self._site: Site | None = None

    def cleared(self, optimizer: Optimizer, step: int) -> None:
        """That step has had a backward pass, and no update so far."""
        if step != self._latest:
            self.count, self._latest, self._optimizer = self.count + 1, step, id(optimizer)
            self._site = sites.here()

    def updated(self, optimizer: Optimizer, step: int, update: int) -> Discarded | None:
        """An attack clears its own step's gradients. A library may keep a sum of them elsewhere, as Opacus does."""
        count, self.count = self.count - 1 if step == self._latest else self.count, 0
        is_the_scripts = self._site is not None and self._site.in_library is None
        if count and is_the_scripts and id(optimizer) == self._optimizer and steps_plainly(optimizer):
            return Discarded(count, update, self._site)
        return None


class UnusedLosses:
    def __init__(self) -> None:
        self.count = 0
        """Of the latest steps in a row that have built a graph in training mode, and had no backward pass."""
        self._place: tuple[int, Site] | None = None

    def passed_over(self, tape: Tape, batches: Sequence[Batch]) -> None:
        place = _place_of(tape, batches)
        self.count, self._place = (self.count + 1 if place == self._place else 1) if place else 0, place

    def backward_begins(self, tape: Tape, batches: Sequence[Batch], update: int) -> Discarded | None:
        """A script that adds the losses up, or carries a state from batch to batch, still has all their graphs."""
        count, self.count = self.count, 0
        are_lost = 0 < graphs_alive() <= count and self._place == _place_of(tape, batches)
        if are_lost and (site := sites.here()) and not site.in_library:
            return Discarded(count, update, site, had_a_backward_pass=False)
        return None


def _place_of(tape: Tape, batches: Sequence[Batch]) -> tuple[int, Site] | None:
    """A step's pass over its loader, and the line that has made its loss. None if it takes gradients by itself."""
    if not (batches and batches[0].source) or any(call.callee() is torch.autograd.grad for call in tape.calls):
        return None
    return (batches[0].source.serial, site) if (site := tape.site_of_last_scalar()) else None
