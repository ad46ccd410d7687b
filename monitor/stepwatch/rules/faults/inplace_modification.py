"""A tensor that backward needs was changed in place after the forward pass used it."""

from stepwatch.rules import Rule

RULE = Rule(
    "inplace-modification",
    "fault",
    "write the op out of place, or run every backward() before the first optimizer.step()",
    recognised_by="line",
)
