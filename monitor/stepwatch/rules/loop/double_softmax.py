"""A loss that expects logits or log-probabilities was given probabilities, so it cannot get close to 0."""

from __future__ import annotations

from collections.abc import Iterator

from stepwatch.rules import Rule
from stepwatch.rules.loop.facts import LoopFacts, LoopWarning, needed

RULE = Rule(
    "double-softmax",
    "warning",
    "remove the model's last softmax or sigmoid, and give the loss the logits",
    shows_in_a_check="always",
)

# What must not feed an op, how near the root the op is part of the loss, and its name. A focal loss uses nll_loss,
# further in, to pick probabilities.
_GIVEN_PROBABILITIES = {
    "LogSoftmaxBackward0": ("SoftmaxBackward0", 16, "softmax"),
    "BinaryCrossEntropyWithLogitsBackward0": ("SigmoidBackward0", 16, "sigmoid"),
    "NllLossBackward0": ("SoftmaxBackward0", 2, "nll_loss"),
    "NllLoss2DBackward0": ("SoftmaxBackward0", 2, "nll_loss"),
}


class DoubleSoftmax:
    def __init__(self, patience: float) -> None:
        self._sights_left = needed(1, patience)

    def observe(self, facts: LoopFacts) -> Iterator[LoopWarning]:
        op = None
        for link in facts.graph.links if facts.graph else ():
            source, deepest, name = _GIVEN_PROBABILITIES.get(link.op, (None, 0, None))
            # A softmax over another dimension, such as the spatial ones, is part of the model.
            if link.source == source and link.depth < deepest and link.along_same_dimension:
                op = name
        self._sights_left -= op is not None
        if facts.graph is None or op is None or self._sights_left > 0:
            return
        if op == "nll_loss":
            summary = "nll_loss expects log-probabilities, and is given what a softmax has just returned"
            yield LoopWarning(summary, "end the model with log_softmax", site=facts.graph.loss_site)
        else:
            yield LoopWarning(f"the loss applies a {op} to what a {op} has just returned", site=facts.graph.loss_site)


DETECTOR = DoubleSoftmax
