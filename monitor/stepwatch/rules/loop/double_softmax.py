"""A loss that expects logits or log-probabilities was given probabilities, which puts a floor under it."""

from stepwatch.rules import Rule

RULE = Rule("double-softmax", "warning", "remove the model's last softmax or sigmoid, and give the loss the logits")
