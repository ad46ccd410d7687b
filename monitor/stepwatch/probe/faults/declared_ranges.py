"""Batch fields against the ranges that the user has declared."""

from __future__ import annotations

from stepwatch.probe.diagnosis.experiments import defective, holders_of
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.rerun import Field
from stepwatch.probe.faults.context import FaultContext
from stepwatch.probe.output.reporter import Report
from stepwatch.probe.runtime.containment import device
from stepwatch.probe.step.live_step import LiveStep, prefix_at
from stepwatch.rules.faults import input_out_of_range
from stepwatch.schema.records import Defect
from stepwatch.text.explanation import listed, number, say


class RangeDetector:
    def __init__(self, context: FaultContext) -> None:
        self._context = context
        self.pending: list[LiveStep] = []
        self._has_looked_for_typos = False

    def add(self, step: LiveStep) -> None:
        if step not in self.pending:
            self.pending.append(step)

    def settle(self) -> None:
        steps = [step for step in self.pending if all(measure.ready for measure in step.fields.values())]
        self.pending = [step for step in self.pending if step not in steps and not device.lost]
        for step in steps:
            valid = self._context.policy.settings.valid
            if step.fields and not self._has_looked_for_typos:
                self._has_looked_for_typos = True
                if unknown := [name for name in valid if name not in step.fields]:
                    say(f"stepwatch: `valid` names {unknown[0]}, but the batch has {listed('field', [*step.fields])}")
            for name, (low, high) in valid.items():
                stats = step.fields[name].stats() if name in step.fields else None
                if stats and (stats.nan or stats.inf or stats.min < low or stats.max > high):
                    self._judge(
                        step, Defect(field=name, low=low, high=high, ignore=step.labels.ignore if step.labels else None)
                    )

    def _judge(self, step: LiveStep, defect: Defect) -> None:
        context, name = self._context, defect.field
        batches = enumerate(step.batches or step.all_batches())
        field = next((Field(b, own) for at, b in batches for own in b.fields if prefix_at(at) + own == name), None)
        if field is None or field.tensor.is_meta or context.policy.is_off(input_out_of_range.RULE.name):
            return
        values = field.tensor.cpu()
        # What the loss ignores is valid for a label.
        defect.ignore = None if values.is_floating_point() else defect.ignore
        bad = defective(values, defect)
        if not bad.any():
            return
        context.tracker.cut_short(step)
        declared = f"{number(defect.low)}..{number(defect.high)}"
        summary = f"batch field {name} holds {number(float(values[bad][0]))}, outside its declared range {declared}"
        finding = Finding(
            input_out_of_range.RULE,
            summary,
            batch=field.batch,
            blame=holders_of(field, lambda tensor: defective(tensor, defect)),
            field_name=field.name,
            defect=defect,
        )
        skipped = context.policy.skips and step.phase == "train"
        incident = context.reports.fault(Report(finding, step, context.state(step, step.tape), skipped=skipped))
        context.policy.apply(incident, step, finding, has_update=skipped)
