"""Notices batches that no update learns from: their gradients are cleared unused, or are never computed."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.runtime.torch_compat import node_number, steps_plainly
from stepwatch.probe.sampling.autograd_graph import graph_nodes
from stepwatch.rules.loop.facts import Discarded

MOST_GRAPHS_SEARCHED = 64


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
        self._looks_left = MOST_GRAPHS_SEARCHED

    def passed_over(self, tape: Tape, batches: Sequence[Batch]) -> None:
        place = _place_of(tape, batches) if self._looks_left else None
        before = self.count if place == self._place else 0
        self.count, self._place = before + 1 if place else 0, place

    def backward_begins(
        self, roots: list[Tensor], tape: Tape, batches: Sequence[Batch], update: int
    ) -> Discarded | None:
        count, self.count = self.count, 0
        if self._place != _place_of(tape, batches) or (site := sites.here()) is None or site.in_library:
            return None
        self._looks_left -= 1
        # A script that adds the losses up, or carries a state from batch to batch, has their nodes in this graph.
        if any(node_number(node) < tape.calls[0].first_node for node in graph_nodes(roots)):
            return None
        return Discarded(count, update, site, had_a_backward_pass=False)


def _place_of(tape: Tape, batches: Sequence[Batch]) -> tuple[int, Site] | None:
    """A step's pass over its loader, and the line that has made its loss. None if it takes gradients by itself."""
    if not (batches and batches[0].source) or any(call.callee() is torch.autograd.grad for call in tape.calls):
        return None
    return (batches[0].source.serial, site) if (site := tape.site_of_last_scalar()) else None
