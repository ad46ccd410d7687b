"""A parameter gets gradients, but no optimizer holds it. A backbone that is left out on purpose does not count."""

from stepwatch.rules import Rule

RULE = Rule(
    "frozen-parameter",
    "warning",
    "build the optimizer after the model is final, and keep layers in nn.ModuleList, not in a list",
)
