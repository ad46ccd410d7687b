"""Exceptions that pass through a step.

An error that the script catches and trains on from is no incident. One after which training never resumes is, even
if something swallows it. So an error is noted where it happens, and reported when it escapes or the run ends.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

from torch import Tensor, nn

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.diagnosis.blame.bad_fields import suspect_the_nonfinite
from stepwatch.probe.diagnosis.error_text import SPEAKS_OF_NAN, WAS_UNWATCHED, cause_of, chain, message_of, wrapped_by
from stepwatch.probe.diagnosis.explain import allocation, constant_loss, crashes, in_place, loader_errors
from stepwatch.probe.diagnosis.explain.nonfinite import diagnose_error
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.names import streamed
from stepwatch.probe.diagnosis.scene import Scene
from stepwatch.probe.diagnosis.tracing import innermost
from stepwatch.probe.diagnosis.tracing.rerun import Goal, Observed, Rerun
from stepwatch.probe.faults.bad_values import FOLLOWS_FROM_EARLIER, explain
from stepwatch.probe.faults.context import FaultContext
from stepwatch.probe.faults.nonfinite.detector import NonfiniteDetector
from stepwatch.probe.faults.nonfinite.weights import WeightScanner
from stepwatch.probe.guards.checks import Rejected
from stepwatch.probe.guards.violations import Violation
from stepwatch.probe.output.incidents import Report
from stepwatch.probe.runtime import sites, torch_compat
from stepwatch.probe.runtime.containment import contained, device, note_if_fatal
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.snapshot.writing import State
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.faults import crash
from stepwatch.schema.records import Incident
from stepwatch.text.explanation import listed

_MAY_FOLLOW = "fix the earlier fault first, and see whether this error stays"
_SPEAKS_OF_A_RANGE = re.compile(r"out of (bounds|range)|between 0 and 1")
_SPEAKS_OF_A_FREED_GRAPH = "through the graph a second time"
_SPEAKS_OF_NO_GRAPH = "does not require grad and does not have a grad_fn"
_SPEAKS_OF_A_LOST_RANK = re.compile(
    r"^Dist\w*Error|Connection (closed|reset) by peer|gloo/transport|NCCL (error|communicator was aborted)"
)


@dataclass(eq=False)
class Failure:
    """All that is kept of an exception. The exception itself would keep the failed step's memory alive."""

    error_id: int
    message: str
    site: Site | None
    innermost: Site | None
    module: str | None
    step: LiveStep
    tape: Tape
    goal: Goal
    in_training: bool
    is_out_of_memory: bool
    fetches: float
    """The tracker's count. If it has grown, the loop went on."""
    violation: Violation | None = None
    graph: in_place.FailedGraph = field(default_factory=in_place.FailedGraph)
    pinned: list[object] = field(default_factory=list)
    is_repeat: bool = False
    record: str | None = None
    cause: str | None = None
    """The message of the error that it was raised from."""
    was_unwatched: bool = False
    incident: Incident | None = None
    """Set where it has ended a prefetching thread, which may have handed it on as well."""

    @property
    def is_of_a_loader(self) -> bool:
        return self.step.batch is not None and self.step.batch.skeleton is None


class ExceptionDetector:
    def __init__(self, context: FaultContext, nonfinite: NonfiniteDetector, weights: WeightScanner) -> None:
        self._context, self._nonfinite, self._weights = context, nonfinite, weights
        self.failure: Failure | None = None
        """The latest, until training resumes or it is reported."""
        self.ended_the_run = False
        self._survived: set[Site | None] = set()
        self._of_a_prefetcher: Failure | None = None

    def note(self, error: BaseException, step: LiveStep | None, tape: Tape, violation: Violation | None = None) -> None:
        """Called at each of our hooks that the error passes on its way out."""
        tracker, models = self._context.tracker, self._context.models
        if error is self._context.policy.raised:
            return
        if failure := self._known(error):
            failure.module, failure.violation = failure.module or self._module_in(error), violation or failure.violation
            return
        if cause := next(filter(None, map(self._known, wrapped_by(error))), None):
            # A library has put it in its own words.
            violation = violation or cause.violation
        step = step or LiveStep(tape=tape)
        tracker.failed(step)
        step.unpin()
        step.hold_datasets()
        note_if_fatal(error)
        is_out_of_memory = allocation.is_out_of_memory(error)
        # A script that runs out of memory frees what it can and tries again, so nothing of that step may be held.
        tape = Tape() if is_out_of_memory else tape
        self.failure = Failure(
            id(error),
            message_of(error),
            sites.site_of(error) or sites.here(),
            innermost.of_error(error),
            self._module_in(error),
            step,
            tape,
            Goal(calls=[call for call in tape.calls[-1:] if call.results is None]),
            tracker.looks_like_training(step),
            is_out_of_memory,
            tracker.fetches,
            violation,
            # A wrapper that swallows the error also lets the script's locals go.
            pinned=[] if is_out_of_memory else [*(model.module() for model in models), *models.optimizers()],
            is_repeat=self.failure is not None and self.failure.step is not step,
            record=streamed.record_in(error) if step.batch and step.batch.skeleton is None else None,
            cause=cause_of(error),
            was_unwatched=WAS_UNWATCHED in vars(error),
        )

    def note_in_a_prefetcher(self, error: BaseException, step: LiveStep) -> None:
        """On a thread that only fetches. The training goes on with the batches before this one."""
        for batch in step.batches:
            # The thread may catch the error. If it does not, the traceback keeps the dataset alive.
            batch.retire()
        message, site, inner = message_of(error), sites.site_of(error), innermost.of_error(error)
        failure = Failure(id(error), message, site, inner, None, step, step.tape, Goal(), True, False, math.inf)
        failure.record, self._of_a_prefetcher = streamed.record_in(error), failure

    def ended_a_thread(self, error: BaseException) -> None:
        """On that thread. No sample is loaded again, which would draw from the training's random numbers."""
        failure, context = self._of_a_prefetcher, self._context
        if failure is None or failure is not self.known(error) or (batch := failure.step.batch) is None:
            return
        finding = Finding(crash.RULE, failure.message, site=failure.site, innermost=failure.innermost)
        finding.record, finding.fix = failure.record, "`stepwatch check` names each sample that cannot be loaded"
        finding.evidence.append("this error ended the thread that fetches the batches, so the rest of them never come")
        self._note_batch_in_the_making(finding, batch)
        evaluates = batch.source and batch.source.feed.evaluates
        context.tracker.place_next(failure.step, "eval" if evaluates else "train")
        state = State(left_out="another thread has them")
        failure.incident = context.reports.fault(Report(finding, failure.step, state, failure.message))

    def note_backward(self, error: BaseException, goal: Goal, roots: list[Tensor]) -> None:
        if (failure := self._known(error)) and not failure.is_out_of_memory:
            failure.goal = goal
            if in_place.PHRASE in failure.message:
                failure.graph = in_place.FailedGraph.of(roots)

    def resumed(self, *, training: bool) -> None:
        failure = self.failure
        if failure and (training or not failure.in_training):
            self._survived.add(failure.site)
            self.failure = None

    def known(self, error: BaseException) -> Failure | None:
        """The failure noted for this error, or for one that it was raised from."""
        return next(filter(None, map(self._known, chain(error))), None)

    def escaped(self, failure: Failure) -> Incident:
        return self._report(failure, show=False)

    def run_ended(self, has_trained: bool) -> None:
        if (failure := self.failure) and failure.site not in self._survived:
            was_passed_over = has_trained and self._loop_went_on(failure) and not failure.is_repeat
            if not was_passed_over:
                self._report(failure, show=True)

    def _loop_went_on(self, failure: Failure) -> bool:
        return failure.fetches < self._context.tracker.fetches

    def _known(self, error: BaseException) -> Failure | None:
        for failure in (self.failure, self._of_a_prefetcher):
            # Built-in exceptions take no weak reference, and an id is reused once its owner is gone.
            if failure and failure.error_id == id(error) and failure.message == message_of(error):
                return None if self._loop_went_on(failure) else failure
        return None

    def _report(self, failure: Failure, show: bool) -> Incident:
        context, step = self._context, failure.step
        self.failure, self.ended_the_run = None, True
        if failure.incident:
            return failure.incident
        context.tracker.cut_short(step)
        lost_a_rank = context.reports.claims.board.has_company and bool(_SPEAKS_OF_A_LOST_RANK.search(failure.message))
        if lost_a_rank and (incident := context.reports.fault_of_another_rank()):
            return incident
        self._nonfinite.confirm_if_harmful()
        incident = None if context.known.cause else self._nonfinite.confirm_as_final(failure.message, show)
        if incident and not context.policy.is_off(incident.rule):
            return incident
        finding = Finding(crash.RULE, failure.message, module=failure.module, site=failure.site)
        if lost_a_rank:
            finding.fix = "another rank has ended, or did not reach this point; read its output first"
        with contained("diagnosing an error"), context.reports.claims.board.busy():
            finding = self._diagnose(failure, finding)
        if context.policy.recovers and finding.blame.is_bad and step.batches and not failure.is_of_a_loader:
            # Plain indices are taken for those of the training set.
            which = "" if step.phase == "train" else " and the list that `stepwatch check` writes"
            finding.evidence.append(
                f"recover cannot go on after an error in the step; start again with --exclude{which}"
            )
        if finding.site == failure.site and not failure.goal.backward:
            finding.innermost = finding.innermost or failure.innermost
        if step.updated:
            finding.weights = "as-found"
        state = context.state(step, failure.tape)
        # An earlier fault explains nothing that is wrong with the data itself.
        cause = None if finding.defect or failure.is_of_a_loader else self._earlier_cause(failure)
        return context.reports.fault(Report(finding, step, state, failure.message, caused_by=cause, show=show))

    def _earlier_cause(self, failure: Failure) -> Incident | None:
        """A metric may raise on the NaN that an evaluation has just given."""
        known = self._context.known
        latest = known.latest if not failure.step.batches and SPEAKS_OF_NAN.search(failure.message) else None
        is_of_this_evaluation = latest and latest.phase == "eval" and latest.step == self._context.tracker.steps
        return known.cause or (latest if is_of_this_evaluation else None)

    def _diagnose(self, failure: Failure, plain: Finding) -> Finding:
        scene = self._context.scene(failure.step, failure.tape)
        explained = self._earlier_cause(failure) is not None and not failure.is_of_a_loader
        if failure.violation is None and failure.goal.calls and _SPEAKS_OF_A_RANGE.search(failure.message):
            # Inductor's kernels pass no guard, nor do an old torch's, but the same call does when it is run again.
            error = Rerun(scene, failure.goal).run(observed := Observed(scene)).error
            if isinstance(error, Rejected):
                failure.violation, failure.module = error.violation, observed.module
        if failure.violation:
            failure.violation.module = failure.module
            return explain(self._context, failure.step, failure.tape, failure.goal, failure.violation)
        if failure.is_out_of_memory:
            finding = allocation.diagnose(scene, failure.message)
            finding.site, finding.module = failure.site, failure.module
            return finding
        if in_place.PHRASE in failure.message:
            return in_place.diagnose(
                scene, failure.goal, failure.message, failure.site, failure.graph, self._weights.updated_at
            )
        batch = failure.step.batch
        plain.record = failure.record
        if batch and failure.is_of_a_loader and batch.indices():
            loader_errors.blame_loading(plain, batch)
            if not plain.blame:
                self._note_batch_in_the_making(plain, batch)
        if device.lost:
            plain.evidence.append(
                "a kernel with no guard ruined the device's context, so the cause may be an earlier line"
            )
            plain.fix = "replay the step with CUDA_LAUNCH_BLOCKING=1, which makes the error appear at the right line"
        elif not explained:
            speaks_of_nan = SPEAKS_OF_NAN.search(failure.message)
            if speaks_of_nan and (born := diagnose_error(scene, failure.goal, failure.site)):
                return born
            crashes.blame_optimizer_state(plain, scene)
            if failure.goal.backward:
                self._diagnose_backward(failure, plain, scene)
            elif not plain.fix:
                crashes.blame_samples(plain, scene, failure.goal)
            if not speaks_of_nan and (born := self._nan_of_the_blamed(plain, scene, failure)):
                return born
        # An error's message may quote the data.
        if failure.cause and self._context.policy.settings.capture == "full":
            plain.evidence.append(f"it was raised from {failure.cause}")
        if _SPEAKS_OF_NO_GRAPH in failure.message and failure.step.failed_without_gradients:
            plain.fix = crash.FOR_GRADIENTS_OFF
            # It may be an earlier evaluation that has switched them off.
            plain.can_be_replayed = False
        plain.fix = plain.fix or crash.advice_for(f"{failure.message} {failure.cause or ''}")
        if _SPEAKS_OF_A_FREED_GRAPH in failure.message and failure.step.number > 1:
            # The graph is an earlier step's, which no snapshot holds.
            plain.can_be_replayed = False
        if failure.is_of_a_loader and (plain.blame or plain.record):
            plain.fix = plain.fix or crash.FOR_AN_UNLOADABLE_SAMPLE
        if failure.was_unwatched:
            plain.fix = "\n".join(filter(None, [plain.fix, crash.FOR_A_SEARCH]))
        if explained:
            # A missing file may be a best checkpoint that a NaN loss never saved, or a typing mistake.
            is_certain = SPEAKS_OF_NAN.search(f"{failure.message} {failure.cause or ''}")
            plain.fix = FOLLOWS_FROM_EARLIER if is_certain else "\n".join(filter(None, [_MAY_FOLLOW, plain.fix]))
            plain.can_be_replayed = False
        return plain

    @staticmethod
    def _nan_of_the_blamed(plain: Finding, scene: Scene, failure: Failure) -> Finding | None:
        """Any comparison with NaN is false, so it may fail a test that is meant for something else."""
        if plain.fix or not plain.blame.is_bad or failure.is_of_a_loader:
            return None
        born = diagnose_error(scene, failure.goal, failure.site)
        is_alike = born and born.op and born.batch is plain.batch and born.blame.positions == plain.blame.positions
        return born if is_alike else None

    def _diagnose_backward(self, failure: Failure, finding: Finding, scene: Scene) -> None:
        has_trained = self._context.tracker.trained_last not in (None, failure.step)
        if _SPEAKS_OF_NO_GRAPH in failure.message and has_trained and failure.step.built_graph:
            constant_loss.explain(finding, scene, failure.goal)
        if not finding.blame:
            suspect_the_nonfinite(finding, scene)

    def _note_batch_in_the_making(self, finding: Finding, batch: Batch) -> None:
        if (indices := batch.indices()) and self._context.policy.settings.capture != "none":
            finding.evidence.append(f"the loader was making a batch of {listed('sample', indices)}")

    def _module_in(self, error: BaseException) -> str | None:
        for frame, _ in sites.frames_of(error):
            if frame.f_code.co_name == torch_compat.CALL_IMPL and isinstance(
                module := frame.f_locals.get("self"), nn.Module
            ):
                return self._context.models.name_of(module)
        return None
