"""An op turned finite values into NaN or Inf, and it reached the loss, the model's output or a buffer."""

from stepwatch.rules import Rule

RULE = Rule(
    "nonfinite-forward", "fault", "check the values that enter the loss, and try a lower learning rate", spreads=True
)
