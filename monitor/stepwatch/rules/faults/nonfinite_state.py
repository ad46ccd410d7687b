"""A weight, a buffer or the optimizer's state became NaN or Inf."""

from stepwatch.rules import Rule

RULE = Rule(
    "nonfinite-state",
    "fault",
    "go back to the last good checkpoint, and try a lower learning rate",
    spreads=True,
    harms_weights=True,
)
