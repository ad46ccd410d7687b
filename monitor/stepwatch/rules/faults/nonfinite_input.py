"""A batch held NaN or Inf, and it reached the loss, the gradients or a buffer."""

from stepwatch.rules import Rule

RULE = Rule(
    "nonfinite-input",
    "fault",
    "repair or drop the sample; look in the dataset for missing values and for a division by zero",
    spreads=True,
    recognised_by="field",
)
