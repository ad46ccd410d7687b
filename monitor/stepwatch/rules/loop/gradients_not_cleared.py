"""Update after update has used gradients that still hold the earlier ones. Accumulation does not count."""

from stepwatch.rules import Rule

RULE = Rule("gradients-not-cleared", "warning", "call optimizer.zero_grad() after each optimizer.step()")
