"""Lets the script run up to its training loop, judges the replayed step, and leaves."""

from __future__ import annotations

import sys
import traceback
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, NoReturn

import msgspec

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.core.shared import Shared
from stepwatch.probe.hooks.threads import Threads
from stepwatch.probe.output.incidents import Report
from stepwatch.probe.replay.debugger import Breakpoint, interact
from stepwatch.probe.replay.inject import SnapshotInjector
from stepwatch.probe.replay.single_rank import run_as_the_only_rank
from stepwatch.probe.replay.stand_in import StandInReporter, leave
from stepwatch.probe.replay.verdicts import Verdicts
from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.call_state import UNRECORDED
from stepwatch.probe.snapshot.reading import Contents
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.rules.registry import rule_named
from stepwatch.schema.records import Incident, ReplayOrder, ReplayResult, to_json
from stepwatch.settings import Settings

MOST_DRY_RUNS = 4
"""A script may try the model on a batch before its loop. After so many, it must be passing over the batch."""
MOST_ROUNDS = 256
"""Of updates on the batch, as for the chunks of a long sequence. After so many, the script is fitting it for good."""


def start_replay(order: str) -> None:
    decoded = msgspec.json.decode(order, type=ReplayOrder)
    if Path(decoded.result_file).exists():
        # A shell script has gone on to its next program.
        leave()
    Replay(decoded).install()


class Replay(StandInReporter):
    """The first fault in the replayed step, or that step's end, is the verdict."""

    def __init__(self, order: ReplayOrder) -> None:
        super().__init__()
        contents = Contents(Path(order.snapshot), mends=True)
        self._order, self._manifest = order, contents.manifest
        if self._manifest.incident.ranks:
            run_as_the_only_rank()
        self._verdicts = Verdicts(self._manifest, order.refetch)
        self._injector = SnapshotInjector(self, contents, order, self._verdicts.doubts.append)
        # "stop" has a bad gradient judged before a hand-written update can spread it.
        defect = self._manifest.defect if rule_named(self._manifest.incident.rule).needs_declared_range else None
        valid = {defect.field: (defect.low, defect.high)} if defect else {}
        self.threads = Threads(Shared(Settings(on_fault="stop", valid=valid), self, self._injector))
        self._breakpoint: Breakpoint | None = None
        self._dry_runs = self._rounds = 0
        self.is_live = False

    def go_live(self) -> None:
        if self.is_live:
            return
        self.is_live = True
        probe = self.threads.claim() or self.probe
        if self._order.pdb:
            self._breakpoint = Breakpoint(self._manifest.incident, probe)
            self._breakpoint.set()
        # An error is judged as it reaches the loop, before any `except` or `finally` of the script's can run.
        sys.settrace(lambda frame, event, argument: None)
        frame: FrameType | None = sys._getframe()
        while frame:
            if not sites.is_ours(frame.f_code.co_filename):
                frame.f_trace, frame.f_trace_lines = self._trace, False
            frame = frame.f_back

    def give_up(self, reason: str) -> NoReturn:
        self._conclude(self._verdicts.failed(reason))

    def batch_is_dropped(self) -> None:
        if result := self._verdicts.batch_is_dropped():
            self._conclude(result)

    def excepthook(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        sites.hide_our_frames(error)
        traceback.print_exception(error)
        if self.is_live and isinstance(error, Exception):
            self._judge(error)
        self.give_up(f"the script ended with {kind.__name__} before it reached the step")

    def script_ended(self) -> None:
        if not self.is_live:
            # It may only have prepared the data, for a program that the same shell script starts next.
            return
        probe = self.threads.main()
        self.threads.work_with(
            probe, "judging the step", lambda: probe.finish(interrupted=False, may_touch_models=True)
        )
        self._passed()

    def step(self, step: LiveStep, batch: Batch | None) -> None:
        if self._injector.is_replayed(step, batch) and not self.probe.exceptions.failure:
            is_a_dry_run = self._manifest.incident.phase == "train" and not (step.backwards or self._rounds)
            if is_a_dry_run and self._dry_runs < MOST_DRY_RUNS:
                self._dry_runs += 1
                return
            self.probe.gate.nonfinite.confirm_suspect()
            if spiked := self._verdicts.spiked(step):
                self._conclude(spiked)
            self._rounds += 1
            if not step.is_continued or self._rounds >= MOST_ROUNDS:
                self._passed()

    def fault(self, report: Report) -> Incident:
        if report.finding.rule.severity == "fault":
            if not self.is_live:
                self.give_up(f"the script failed before it reached the step: {report.finding.summary}")
            self._conclude(self._verdicts.found(report.finding, report.symptom))
        return self._manifest.incident

    def _passed(self) -> NoReturn:
        if self._injector.other_inputs.unused:
            self._verdicts.doubts.append("with no DataLoader, not all of the step's targets could be swapped in")
        self._conclude(self._verdicts.passed())

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        error = argument[1] if event == "exception" else None
        if isinstance(error, Exception) and (self.probe.exceptions.known(error) or self._verdicts.is_expected(error)):
            error.__traceback__ = argument[2]
            if self._breakpoint and not self._breakpoint.was_hit:
                self._breakpoint.was_hit = True
                interact(next((f for f, _ in sites.frames_of(error) if sites.is_users(f.f_code.co_filename)), frame))
            self._judge(error)
        return self._trace

    def _judge(self, error: Exception) -> None:
        probe = self.threads.that_met(error) or self.probe
        self.threads.work_with(probe, "judging the error", lambda: probe.escaped(error))

    def _conclude(self, result: ReplayResult) -> NoReturn:
        self.threads.shared.inject(None)
        self.probe.state.enter(UNRECORDED)
        result.had_other_rows = self._injector.had_other_rows
        Path(self._order.result_file).write_bytes(to_json(result))
        leave()
