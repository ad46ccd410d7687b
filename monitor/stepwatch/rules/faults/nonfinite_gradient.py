"""The loss was finite, but a gradient held NaN or Inf and was applied to the weights."""

from stepwatch.rules import Rule

RULE = Rule(
    "nonfinite-gradient",
    "fault",
    "look for sqrt, log, pow or a division at 0, also in a branch that a mask discards",
    spreads=True,
)
