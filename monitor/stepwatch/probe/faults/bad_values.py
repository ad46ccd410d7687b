"""The values that guards have checked or repaired, until their flags are read."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.diagnosis.explain import out_of_range
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.tracing.rerun import Goal
from stepwatch.probe.faults.context import FaultContext
from stepwatch.probe.faults.nonfinite.detector import NonfiniteDetector
from stepwatch.probe.guards.checks import Note
from stepwatch.probe.guards.violations import Violation
from stepwatch.probe.output.incidents import Report
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.stats.transfers import Reading, any_set
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.faults import index_out_of_range, probability_out_of_range

MOST_EVIDENCE_BYTES = 16 * 2**20
"""Of a device's memory, for all unread guards together. Values that are let go come from running the step again."""
FOLLOWS_FROM_EARLIER = "fix the earlier fault; this error follows from it"


@dataclass
class _Unread:
    note: Note
    found: Reading
    step: LiveStep
    tape: Tape
    goal: Goal
    ticket: int
    nbytes: int
    tick: int


class BadValueDetector:
    def __init__(self, context: FaultContext, nonfinite: NonfiniteDetector) -> None:
        self._context, self._nonfinite = context, nonfinite
        self.pending: list[_Unread] = []
        self._evidence_bytes = 0
        self._reported_at = -1
        """The tick of the latest bad value. Where losses are summed, its backward pass comes in a later step."""

    def add(self, note: Note, step: LiveStep, tape: Tape) -> None:
        readings = self._context.readings
        note, nbytes = (note, 0) if torch_compat.is_cpu(note.flags) else self._within_budget(note)
        found = readings.flag(note.flags)
        self._evidence_bytes += nbytes
        goal, tick = Goal(calls=tape.calls[-1:]), self._context.models.tick
        self.pending.append(_Unread(note, found, step, tape.as_it_is(), goal, readings.ticket, nbytes, tick))

    def _within_budget(self, note: Note) -> tuple[Note, int]:
        """The checked values go first. A mask that does not fit either costs a kernel to shrink."""
        held = self._evidence_bytes
        # Reading the masks joins them in a copy.
        flags = 2 * note.flags.numel()
        values = torch_compat.storage_bytes(note.evidence.tensor) if note.evidence else 0
        if held + flags + values > MOST_EVIDENCE_BYTES // 2:
            note, values = note._replace(evidence=None), 0
        if held + flags > MOST_EVIDENCE_BYTES:
            note, flags = note._replace(flags=note.flags.any()), 0
        return note, flags + values

    def unread_flags(self) -> list[Tensor]:
        """One for each device."""
        masks = [unread.note.flags for unread in self.pending if unread.note.repaired]
        return [any_set([mask for mask in masks if mask.device == place]) for place in {mask.device for mask in masks}]

    def settle(self) -> None:
        context, policy = self._context, self._context.policy
        arrived = [unread for unread in self.pending if unread.ticket <= context.readings.arrived]
        del self.pending[: len(arrived)]
        self._evidence_bytes -= sum(unread.nbytes for unread in arrived)
        # Backward meets a value again that was reported on the way forward.
        suspects = (u for u in arrived if u.found.first and not (u.note.in_backward and self._is_known(u)))
        # One flag stands for many guards, so each one's own mask decides.
        bad = next((suspect for suspect in suspects if suspect.note.flags.any()), None)
        if bad is None:
            return
        step, note, violation = bad.step, bad.note, bad.note.read()
        step.note_bad_index()
        self._reported_at = bad.tick
        context.tracker.cut_short(step)
        self._nonfinite.confirm_if_harmful()
        cause = context.known.cause if violation.has_nonfinite else None
        finding = explain(context, step, bad.tape, bad.goal, violation)
        # Among ranks, it is too late in backward to have the others drop the update too.
        may_skip = step.phase == "train" and note.repaired and not (note.in_backward and policy.agreement.is_unanimous)
        skipped = may_skip and policy.skips and not policy.is_off(finding.rule.name)
        state = context.state(step, bad.tape)
        incident = context.reports.fault(Report(finding, step, state, caused_by=cause, skipped=skipped))
        self._nonfinite.forget(step)
        policy.apply(incident, step, finding, has_update=skipped)
        if not note.repaired:
            context.known.note(incident, lasts=True)
        elif not skipped:
            policy.refuse(incident, step)

    def _is_known(self, unread: _Unread) -> bool:
        return unread.step.has_bad_index or unread.tick == self._reported_at


def explain(context: FaultContext, step: LiveStep, tape: Tape, goal: Goal, violation: Violation) -> Finding:
    rule = index_out_of_range.RULE if violation.is_index else probability_out_of_range.RULE
    finding = Finding(rule, str(violation), op=violation.public_op, module=violation.module, site=violation.site)
    if context.known.cause and violation.has_nonfinite:
        finding.fix = FOLLOWS_FROM_EARLIER
        return finding
    with contained("diagnosing a bad value"), context.reports.claims.board.busy():
        return out_of_range.diagnose(context.scene(step, tape), goal, violation, finding)
    return finding
