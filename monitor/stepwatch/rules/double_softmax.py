"""A loss that applies its own softmax or sigmoid was given probabilities, which puts a floor under it."""

from stepwatch.rules import Rule

RULE = Rule("double-softmax", "warning", "remove the model's last softmax or sigmoid, and give the loss the logits")
