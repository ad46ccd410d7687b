"""Runs a step with a spike again, within a share of the run's time, and saves it as an incident."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from stepwatch.probe.diagnosis.explain.spike import Experiments, Leap
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.faults.budget import DiagnosisBudget
from stepwatch.probe.faults.check import Check
from stepwatch.probe.faults.context import FaultContext
from stepwatch.probe.output.incidents import Report
from stepwatch.schema.records import Incident


class SpikeEvidence:
    def __init__(self, context: FaultContext) -> None:
        self._context, self._budget = context, DiagnosisBudget(share=0.01)

    @contextlib.contextmanager
    def experiments(self, check: Check, leap: Leap) -> Iterator[Experiments | None]:
        """None where they have had their share of the run's time, or the weights have since been updated."""
        context = self._context
        if self._is_late(check) or not (context.policy.recovers or self._budget.has_room):
            yield None
            return
        with self._budget.spending(), context.reports.claims.board.busy():
            yield Experiments(context.scene(check.step, check.tape), check.goal, leap, scale_of(check))

    def _is_late(self, check: Check) -> bool:
        """With `sync` off, a device's step is read some updates later."""
        has_gone_on = check.step.updated or self._context.tracker.trained_last is not check.step
        return self._context.readings.may_lag and has_gone_on

    def report(self, finding: Finding, check: Check, cause: str) -> Incident:
        if self._is_late(check):
            finding.weights = "as-found"
        state = self._context.state(check.step, check.tape)
        return self._context.reports.fault(Report(finding, check.step, state, cause=cause))


def scale_of(check: Check) -> float:
    return (check.is_scaled and check.step.loss_scale and check.step.loss_scale.first) or 1.0
