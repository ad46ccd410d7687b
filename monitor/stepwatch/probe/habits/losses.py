"""A loss that is given the wrong shapes, or values that have been squashed already."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.torch_compat import is_nested
from stepwatch.probe.sampling.autograd_graph import GraphSample
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.loop import double_softmax, loss_broadcast


def note_broadcast(step: LiveStep, what: str, output: Tensor, target: Tensor) -> None:
    if (
        is_nested(output)
        or output.shape == target.shape
        or output.numel() != target.numel()
        or not output.requires_grad
    ):
        return
    # Equal ranks, as in [N, 1] against [1, N], are how a pairwise loss is written on purpose.
    if output.dim() != target.dim():
        pairs = zip(reversed(output.shape), reversed(target.shape), strict=False)
        if any(a != b for a, b in pairs):
            summary = f"{what} got an output of shape {list(output.shape)} and a target of {list(target.shape)}"
            step.suspected = Finding(
                loss_broadcast.RULE, f"{summary}, so every prediction meets every target", site=sites.here()
            )


def seen_in_the_graph(graph: GraphSample, step: LiveStep) -> Iterator[Finding]:
    if (op := graph.given_probabilities) == "nll_loss":
        summary = "nll_loss expects log-probabilities, and is given what a softmax has just returned"
        yield Finding(double_softmax.RULE, summary, "end the model with log_softmax", site=step.loss_site)
    elif op:
        summary = f"the loss applies a {op} to what a {op} has just returned"
        yield Finding(double_softmax.RULE, summary, site=step.loss_site)
    if graph.broadcast:
        site, rows = graph.broadcast
        summary = f"a loss inside the model got shapes [{rows}, 1] and [{rows}], so every prediction meets every target"
        yield Finding(loss_broadcast.RULE, summary, site=site)
