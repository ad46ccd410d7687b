"""Batch fields against the ranges that the user has declared."""

from __future__ import annotations

from stepwatch.probe.capture.field_names import names_for
from stepwatch.probe.diagnosis.experiments import defective, holders_of
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.tracing.rerun import Field
from stepwatch.probe.faults.context import FaultContext
from stepwatch.probe.output.incidents import Report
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
                if unknown := [name for name in valid if not _fields_named(name, step)]:
                    say(f"stepwatch: `valid` names {unknown[0]}, but the batch has {listed('field', [*step.fields])}")
            for name, (low, high) in valid.items():
                for field in _fields_named(name, step):
                    stats, ignore = step.fields[field].stats(), step.labels.ignore if step.labels else None
                    is_outside = stats and (stats.nan or stats.inf or stats.min < low or stats.max > high)
                    if is_outside:
                        self._judge(step, Defect(field=field, low=low, high=high, ignore=ignore), name)

    def _judge(self, step: LiveStep, defect: Defect, declared_as: str) -> None:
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
        incident = context.reports.fault(
            Report(finding, step, context.state(step, step.tape), skipped=skipped, cause=declared_as)
        )
        context.policy.apply(incident, step, finding, has_update=skipped)


def _fields_named(name: str, step: LiveStep) -> list[str]:
    """The field itself, or else each tensor in the list of that name."""
    if name in step.fields:
        return [name]
    # In a batch of pairs, `1.0` is in the list `1`, and has nothing to do with `0`.
    found = [field for field in step.fields if name in names_for(field)]
    return [field for field in found if field.startswith(f"{name.partition('.')[0]}.")] or found
