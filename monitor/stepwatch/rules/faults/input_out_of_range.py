"""A batch field broke a range that you declared with the setting `valid`."""

from stepwatch.rules import Rule

RULE = Rule(
    "input-out-of-range", "fault", "repair or drop the sample, or widen the declared range", needs_declared_range=True
)
