"""Whether an earlier warning was about a fault, and did not merely come before it."""

from __future__ import annotations

import re

from stepwatch.rules.process import killed
from stepwatch.rules.registry import rule_named
from stepwatch.schema.records import Incident


def was_about(warning: Incident, fault: Incident) -> bool:
    rule = rule_named(fault.rule)
    had_ended = warning.resolved_at is not None and warning.resolved_at < fault.step
    if had_ended or fault.rule not in rule_named(warning.rule).foretells:
        return False
    if rule.about_memory:
        return not rule.halts or fault.fix in (killed.OUT_OF_MEMORY, killed.RULE.advice)
    if warning.field:
        return warning.field == fault.field
    if (warning.module and warning.module == fault.module) or fault.op in re.findall(r"\w+", warning.summary):
        return True
    # Large values may break a later module. One sample's own fault has nothing to do with a trend elsewhere.
    return rule.spreads and not fault.samples
