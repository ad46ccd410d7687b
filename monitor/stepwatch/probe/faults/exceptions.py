"""Exceptions, and the bad values that guards found.

An error that the script catches and trains on from is no incident. One after which training never resumes is, even
if something swallows it. So an error is noted where it happens, and reported when it escapes or the run ends.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.diagnosis import allocation, crashes, in_place, nonfinite, out_of_range, reload_samples
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.rerun import Goal, Observed, Rerun, graph_leaves
from stepwatch.probe.faults import Court, take_arrived
from stepwatch.probe.faults.nonfinite import ValueJudge
from stepwatch.probe.faults.weights import StateJudge
from stepwatch.probe.guards.kernels import Note, Rejected
from stepwatch.probe.guards.violations import Violation
from stepwatch.probe.output.reporter import Report
from stepwatch.probe.runtime import sites, torch_compat
from stepwatch.probe.runtime.containment import contained, device, kills_the_device
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.stats.transfers import Reading
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.faults import crash, index_out_of_range, probability_out_of_range
from stepwatch.schema.records import Incident
from stepwatch.text.explanation import listed

MOST_EVIDENCE_BYTES = 16 * 2**20
"""Of a device's memory, for all unread guards together. Beyond it, the values come from running the step again."""
_SPEAKS_OF_NAN = re.compile(r"\bnans?\b|\binf\b|non-?finite|not finite|satisfy the constraint|within the support", re.I)
_SPEAKS_OF_A_RANGE = re.compile(r"out of (bounds|range)|between 0 and 1")
_SPEAKS_OF_A_LOST_RANK = re.compile(
    r"^Dist\w*Error|Connection (closed|reset) by peer|gloo/transport|NCCL (error|communicator was aborted)"
)


@dataclass(eq=False)
class Failure:
    """All that is kept of an exception. The exception itself would keep the failed step's memory alive."""

    error_id: int
    message: str
    site: Site | None
    module: str | None
    step: LiveStep
    tape: Tape
    goal: Goal
    in_training: bool
    is_out_of_memory: bool
    violation: Violation | None = None
    leaves: list[Tensor] = field(default_factory=list)
    pinned: list[object] = field(default_factory=list)
    loop_went_on: bool = False
    is_repeat: bool = False


@dataclass
class _Noted:
    note: Note
    found: Reading
    step: LiveStep
    tape: Tape
    goal: Goal
    ticket: int


class ErrorJudge:
    def __init__(self, court: Court, values: ValueJudge, state: StateJudge) -> None:
        self._court, self._values, self._state = court, values, state
        self._failure: Failure | None = None
        self._survived: set[Site | None] = set()
        self.pending: list[_Noted] = []
        self._evidence_bytes = 0
        self.ended_the_run = False

    @property
    def has_failure(self) -> bool:
        return self._failure is not None

    def noted(self, note: Note, step: LiveStep, tape: Tape) -> None:
        found = self._court.readings.take(note.any_broken.reshape(1))
        self._evidence_bytes = self._evidence_bytes if self.pending else 0
        if note.evidence and not found.ready:
            self._evidence_bytes += sum(map(torch_compat.storage_bytes, note.evidence))
            note.evidence = note.evidence if self._evidence_bytes <= MOST_EVIDENCE_BYTES else None
        self._court.workshop.recorder.has_unread_repairs |= not found.ready
        self.pending.append(_Noted(note, found, step, tape, Goal(calls=tape.calls[-1:]), self._court.readings.ticket))

    def abandon(self) -> None:
        self._failure = None

    def unread_flags(self) -> list[Tensor]:
        return [noted.note.any_broken for noted in self.pending if noted.note.repaired]

    def settle(self) -> None:
        notes = take_arrived(self.pending, self._court.readings)
        # Backward meets a value again that was reported on the way forward.
        notes = [noted for noted in notes if not (noted.note.in_backward and noted.step.has_bad_index)]
        noted = next((noted for noted in notes if noted.found.first), None)
        if noted is None:
            self._court.workshop.recorder.has_unread_repairs &= bool(self.pending or self._court.policy.interruption)
            return
        court, step, violation = self._court, noted.step, noted.note.read()
        step.has_bad_index = True
        court.settle_phase(step)
        self._values.confirm_if_harmful()
        cause = self._values.cause if violation.has_nonfinite else None
        finding = self._of_violation(step, noted.tape, noted.goal, violation, explained=cause is not None)
        # Among ranks, it is too late by then to have the others drop the update too.
        is_too_late = noted.note.in_backward and court.policy.agreement.is_unanimous
        may_skip = step.phase == "train" and noted.note.repaired and not is_too_late
        skipped = may_skip and court.policy.skips and not court.policy.is_off(finding.rule.name)
        incident = court.reports.fault(
            Report(finding, step, court.state(step, noted.tape), caused_by=cause, skipped=skipped)
        )
        self._values.forget(step)
        court.policy.apply(incident, step, has_update=skipped)
        if not noted.note.repaired:
            self._values.cause = incident
        elif not skipped:
            court.policy.refuse(incident, step)
        court.workshop.recorder.has_unread_repairs &= bool(self.pending or court.policy.interruption)

    def failed(self, error: BaseException, step: LiveStep, tape: Tape, in_training: bool) -> Failure:
        """Called at each of our hooks that the error passes on its way out."""
        if failure := self._known(error):
            failure.module = failure.module or self._module_in(error)
            return failure
        step.failed, step.pinned = True, []
        step.hold_datasets()
        device.lost |= kills_the_device(error)
        is_out_of_memory = allocation.is_out_of_memory(error)
        # A script that runs out of memory frees what it can and tries again, so nothing of that step may be held.
        tape = Tape() if is_out_of_memory else tape
        unfinished = [call for call in tape.calls[-1:] if call.results is None]
        failure = Failure(
            id(error),
            _message(error),
            sites.site_of(error) or sites.here(),
            self._module_in(error),
            step,
            tape,
            Goal(calls=unfinished),
            in_training,
            is_out_of_memory,
            is_repeat=self._failure is not None and self._failure.step is not step,
        )
        if not is_out_of_memory:
            # A wrapper that swallows the error also lets the script's locals go.
            models = self._court.workshop.models
            failure.pinned = [*(model.module() for model in models), *models.optimizers()]
        self._failure = failure
        return failure

    def backward_failed(self, failure: Failure, goal: Goal, roots: list[Tensor]) -> None:
        if not failure.is_out_of_memory:
            failure.goal = goal
        if in_place.PHRASE in failure.message:
            failure.leaves = graph_leaves(roots)

    def loop_went_on(self) -> None:
        if self._failure:
            self._failure.loop_went_on = True

    def resumed(self, *, training: bool) -> None:
        failure = self._failure
        if failure and (training or not failure.in_training):
            self._survived.add(failure.site)
            self._failure = None

    def known(self, error: BaseException) -> Failure | None:
        """The failure noted for this error, or for one that it was raised from."""
        return next(filter(None, map(self._known, _chain(error))), None)

    def escaped(self, failure: Failure) -> Incident:
        return self._report(failure, show=False)

    def run_ended(self, has_trained: bool) -> None:
        failure = self._failure
        if (
            failure
            and failure.site not in self._survived
            and not (has_trained and failure.loop_went_on and not failure.is_repeat)
        ):
            self._report(failure, show=True)

    def _known(self, error: BaseException) -> Failure | None:
        failure = self._failure
        # Built-in exceptions take no weak reference, and an id is reused once its owner is gone.
        is_same = failure and failure.error_id == id(error) and failure.message == _message(error)
        return failure if failure and is_same and not failure.loop_went_on else None

    def _report(self, failure: Failure, show: bool) -> Incident:
        court, values, step = self._court, self._values, failure.step
        self._failure, self.ended_the_run = None, True
        court.settle_phase(step)
        lost_a_rank = court.reports.claims.board.has_company and bool(_SPEAKS_OF_A_LOST_RANK.search(failure.message))
        if lost_a_rank and (incident := court.reports.fault_of_another_rank()):
            return incident
        values.confirm_if_harmful()
        incident = None if values.cause else values.confirm_as_final(failure.message, show)
        if incident and not court.policy.is_off(incident.rule):
            return incident
        finding = Finding(crash.RULE, failure.message, module=failure.module, site=failure.site)
        if lost_a_rank:
            finding.fix = "another rank has ended, or did not reach this point; read its output first"
        with contained("diagnosing an error"), court.reports.claims.board.busy():
            finding = self._diagnose(failure, finding)
        if step.updated:
            finding.weights = "as-found"
        state = court.state(step, failure.tape)
        return court.reports.fault(Report(finding, step, state, failure.message, caused_by=values.cause, show=show))

    def _diagnose(self, failure: Failure, plain: Finding) -> Finding:
        scene, explained = self._court.workshop.scene(failure.step, failure.tape), self._values.cause is not None
        if failure.violation is None and failure.goal.calls and _SPEAKS_OF_A_RANGE.search(failure.message):
            # Inductor's kernels pass no guard, nor do an old torch's, but the same call does when it is run again.
            error = Rerun(scene, failure.goal).run(observed := Observed(scene)).error
            if isinstance(error, Rejected):
                failure.violation, failure.module = error.violation, observed.module
        if failure.violation:
            failure.violation.module = failure.module
            return self._of_violation(failure.step, failure.tape, failure.goal, failure.violation, explained)
        if failure.is_out_of_memory:
            finding = allocation.diagnose(scene, failure.message)
            finding.site, finding.module = failure.site, failure.module
            return finding
        if in_place.PHRASE in failure.message:
            return in_place.diagnose(
                scene, failure.goal, failure.message, failure.site, failure.leaves, self._state.updated_at
            )
        batch = failure.step.batch
        if batch and batch.skeleton is None and (indices := batch.indices()):
            plain.rows = reload_samples.failing_positions(batch)
            if not plain.rows and self._court.policy.settings.capture != "none":
                plain.evidence.append(f"the loader was making a batch of {listed('sample', indices)}")
        if device.lost:
            plain.evidence.append(
                "a kernel with no guard ruined the device's context, so the cause may be an earlier line"
            )
            plain.fix = "replay the step with CUDA_LAUNCH_BLOCKING=1, which makes the error appear at the guilty line"
        elif not explained:
            speaks_of_nan = _SPEAKS_OF_NAN.search(failure.message)
            if speaks_of_nan and (born := nonfinite.diagnose_error(scene, failure.goal, failure.site)):
                return born
            if not plain.fix and not failure.goal.backward:
                crashes.blame_rows(plain, scene, failure.goal)
        plain.fix = plain.fix or crash.advice_for(failure.message)
        if explained:
            plain.fix = "fix the earlier fault; this error follows from it"
        return plain

    def _of_violation(self, step: LiveStep, tape: Tape, goal: Goal, violation: Violation, explained: bool) -> Finding:
        rule = index_out_of_range.RULE if violation.is_index else probability_out_of_range.RULE
        finding = Finding(rule, str(violation), op=violation.op, module=violation.module, site=violation.site)
        if explained and violation.has_nonfinite:
            finding.fix = "fix the earlier fault; this error follows from it"
            return finding
        with contained("diagnosing a bad value"), self._court.reports.claims.board.busy():
            return out_of_range.diagnose(self._court.workshop.scene(step, tape), goal, violation, finding)
        return finding

    def _module_in(self, error: BaseException) -> str | None:
        for frame, _ in sites.frames_of(error):
            if frame.f_code.co_name == "_call_impl" and isinstance(module := frame.f_locals.get("self"), nn.Module):
                return self._court.workshop.models.name_of(module)
        return None


def _message(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).strip().splitlines()] or [""]
    # A loader worker's error carries its traceback as text, with the cause on the last line.
    text = lines[-1] if "Original Traceback" in str(error) else lines[0].partition(" Hint:")[0]
    name, text = type(error).__name__, text.removesuffix(":")
    return text if text.startswith(f"{name}:") else f"{name}: {text}".removesuffix(": ")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
