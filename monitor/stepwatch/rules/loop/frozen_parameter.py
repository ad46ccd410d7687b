"""A parameter gets gradients and is not updated: no optimizer holds it, `step` is never called, `zero_grad` comes just
before it, or the learning rate has decayed to nothing. A backbone that is left out on purpose does not count."""

from stepwatch.rules import Rule

RULE = Rule(
    "frozen-parameter",
    "warning",
    "build the optimizer after the model is final, and keep layers in nn.ModuleList, not in a list",
)
