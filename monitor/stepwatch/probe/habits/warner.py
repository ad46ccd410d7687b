"""Raises each silent-bug warning once, when the evidence that the settings ask for is in."""

from __future__ import annotations

from collections import Counter

from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.faults import Court
from stepwatch.probe.output.reporter import Report
from stepwatch.probe.snapshot.writing import State
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules import Rule


class Warner:
    def __init__(self, court: Court) -> None:
        self._court = court
        self._warned: set[str] = set()
        self._seen: Counter[str] = Counter()

    def has_warned(self, rule: Rule) -> bool:
        return rule.name in self._warned

    def needed(self, rule: Rule, usual: int) -> int:
        patience = self._court.policy.settings.rules.get(rule.name, 1.0)
        return usual if patience == "off" else max(1, round(usual * patience))

    def warn_if_habitual(self, finding: Finding, step: LiveStep) -> None:
        self._seen[finding.rule.name] += 1
        if self._seen[finding.rule.name] >= self.needed(finding.rule, 1):
            self.warn(finding, step)

    def warn(self, finding: Finding, step: LiveStep) -> None:
        if finding.rule.name not in self._warned:
            self._warned.add(finding.rule.name)
            self._court.reports.fault(Report(finding, step, State.for_a_warning()))
