"""Lets the script run its own loop with no update, judges each step, and leaves once all the data has been seen."""

from __future__ import annotations

import os
import sys
import time
import traceback
from collections import deque
from pathlib import Path
from types import TracebackType
from typing import NoReturn

import msgspec
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.check.feeder import Feeder
from stepwatch.probe.check.findings import Wording, remark_of
from stepwatch.probe.check.injector import CheckInjector
from stepwatch.probe.check.inspection import Inspection
from stepwatch.probe.check.ledger import Ledger
from stepwatch.probe.check.progress import Bar, Patience
from stepwatch.probe.check.updates import FrozenWeights, disable_own_step, make_state
from stepwatch.probe.check.verdicts import Verdicts
from stepwatch.probe.core.probe import Probe
from stepwatch.probe.core.shared import Shared
from stepwatch.probe.diagnosis.names.streamed import name_records_in_workers
from stepwatch.probe.faults.withheld_gradients import zero_gradients
from stepwatch.probe.hooks.threads import Threads
from stepwatch.probe.output.incidents import Report
from stepwatch.probe.output.reporter import EARLIER_BATCHES
from stepwatch.probe.replay.single_rank import run_as_the_only_rank
from stepwatch.probe.replay.stand_in import StandInReporter, leave
from stepwatch.probe.runtime import sites, torch_compat
from stepwatch.probe.runtime.call_state import UNRECORDED
from stepwatch.probe.runtime.containment import contained, device
from stepwatch.probe.runtime.patches import Patches
from stepwatch.probe.snapshot.reading import Contents
from stepwatch.probe.stats.transfers import has_nonfinite
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.schema.checks import CONCLUDED_FILE, CheckOrder
from stepwatch.schema.records import Incident
from stepwatch.settings import Settings, changed

MOST_STARTS = 24
_PRIVATE = ("indices", "none")
_SECONDS_BETWEEN_SAVES = 2
_MOST_UNEXPLAINED_IN_A_ROW = 12
_MOST_STARTS_TO_FINISH = 20
"""For a script that ends before its first epoch does."""


def start_check(order: str) -> DataCheck:
    decoded = msgspec.json.decode(order, type=CheckOrder)
    if Path(decoded.folder, CONCLUDED_FILE).exists():
        # A shell script has gone on to its next program.
        leave()
    check, patches = DataCheck(decoded), Patches()
    # Beneath the probe's own hook, which then takes these keys for the sampler's.
    patches.around(torch_compat.LoaderIterator, torch_compat.NEXT_INDEX, check.feeder.next_keys)
    patches.after(DataLoader, "__init__", check.feeder.loader_built)
    patches.before(torch_compat.LoaderIterator, "__init__", check.feeder.pass_begins)
    patches.before(Optimizer, "__init__", disable_own_step)
    check.install()
    run_as_the_only_rank()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=patches.remove)
        os.register_at_fork(after_in_child=name_records_in_workers)
    return check


class DataCheck(StandInReporter):
    def __init__(self, order: CheckOrder) -> None:
        super().__init__()
        self._folder, self._most_batches = Path(order.folder), order.batches
        self._ledger = ledger = Ledger.open(self._folder)
        # "skip" gets a step past a bad index, and puts back the buffers that a NaN has reached.
        self._settings = changed(Settings(on_fault="skip", max_skips_in_a_row=sys.maxsize), **order.choices)
        shared, self._wording = Shared(self._settings, self), Wording(self._settings)
        self._inspection = Inspection(ledger, self._wording)
        self.feeder = Feeder(ledger, self._wording, self._inspection, shared.loaders, order.batches)
        self._verdicts = Verdicts(ledger, self._wording, self._inspection, self.feeder)
        weights = Contents(Path(order.snapshot)) if order.snapshot else None
        shared.inject(CheckInjector(self.feeder, self._before_fetch, self._before_update, weights))
        self.threads = Threads(shared)
        self._frozen = FrozenWeights(self._settings.rollback_memory_mb * 1e6, ledger.note)
        self._bar, self._patience = Bar(), Patience()
        self._is_ending = self._has_met_a_fault = False
        self._pid, self._save_due_at = os.getpid(), 0.0
        self._recent: deque[Batch] = deque(maxlen=EARLIER_BATCHES)

    def declare(self, valid: object = None, capture: str | None = None, **others: object) -> None:
        """What the script gives to `watch()` or to a callback. Only these two matter to a check."""
        self._settings = changed(self._settings, valid=valid, capture="indices" if capture in _PRIVATE else None)
        self._wording.adjust(self._settings)
        self.threads.adjust(self._settings)

    def step(self, step: LiveStep, batch: Batch | None) -> None:
        probe = self.probe
        if (suspect := probe.gate.nonfinite.suspect) and suspect.check.step is step:
            if self._is_ending:
                probe.gate.nonfinite.confirm_as_final()
            probe.gate.nonfinite.confirm_suspect()
        if (failure := probe.exceptions.failure) and failure.step is step:
            return
        if batch and batch.source and batch not in self._recent:
            self._recent.append(batch)
        self._patience.note_step(is_news=self._verdicts.step_ended(step))
        if self._is_ending:
            return
        # The first step does not show whether the script uses the optimizer that it has made.
        has_optimizer = probe.models.newest_optimizer() is not None
        is_safe = has_optimizer and probe.policy.skips and (probe.policy.sees_updates or step.number > 1)
        if step.backwards and not is_safe and not device.lost:
            self._frozen.undo_update(probe.models.trainable(step.tape.all_loose_parameters()))
        elif step.backwards:
            self._frozen.release()
        if self._has_met_a_fault:
            self._clean_up_after_a_fault(probe, step)
        if self._bar.is_due and (feeding := self.feeder.feeding_of(batch)):
            coverage, plan = feeding.coverage, feeding.plan
            done, total = (plan.done, plan.size) if plan else (coverage.streamed, None)
            self._bar.show(coverage.number, coverage.kind, done, total)
        has_evaluated, waits = self._ledger.has_evaluated(), bool(self.feeder.unopened())
        if self._patience.has_run_out(has_evaluated=has_evaluated, has_unopened_loaders=waits):
            if self._ledger.datasets and not (has_evaluated or waits):
                self._ledger.note("the script had not evaluated yet, so any data that it loads later was not checked")
            self._conclude(may_start_again=False)
        if not self._ledger.datasets and self._ledger.result.batches == self._most_batches:
            self._conclude(may_start_again=False)

    def recent_batches(self, thread: int) -> list[Batch]:
        return [*self._recent]

    def fault(self, report: Report) -> Incident:
        incident, rule = self._wording.incident(report), report.finding.rule
        if rule.severity == "fault":
            self._has_met_a_fault = True
            self.probe.policy.keep_quiet()
            self._verdicts.fault(report.step, incident, report.finding)
            if time.monotonic() > self._save_due_at:
                # The next sample may take the process down.
                self._ledger.save(self._folder, goes_on=False)
                self._save_due_at = time.monotonic() + _SECONDS_BETWEEN_SAVES
        elif rule.shows_in_a_check == "by-its-samples":
            self._verdicts.spike(incident, report.finding)
        elif rule.shows_in_a_check == "always" or (rule.shows_in_a_check and not self.feeder.has_repeated):
            self._ledger.add_warning(remark_of(incident))
        return incident

    def excepthook(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._ledger.note("the check was interrupted")
            self._conclude(may_start_again=False, loads_the_rest=False)
        if isinstance(error.__cause__ or error, StopIteration) and self.feeder.keep_going_next_time():
            self._conclude(may_start_again=True, must_start_again=True)
        self._is_ending, probe = True, self.threads.that_met(error) or self.threads.main()
        if not self._ledger.has_passed:
            sites.hide_our_frames(error)
            traceback.print_exception(error)
        self.threads.work_with(probe, "judging the error", lambda: probe.escaped(error))
        self._conclude(may_start_again=True, has_died=True)

    def script_ended(self) -> None:
        error = getattr(sys, "last_value", None)
        if isinstance(error, BaseException) and self._pid == os.getpid():
            # Someone else's excepthook has replaced ours.
            self.excepthook(type(error), error, None)
        probe, self._is_ending = self.threads.main(), True
        # It may only have prepared the data, for a program that the same shell script starts next.
        if self._pid == os.getpid() and (self._ledger.datasets or probe.tracker.steps):
            has_died = probe.exceptions.failure is not None
            if not (probe.tracker.steps or has_died or self._ledger.starts > 1):
                self._ledger.note("no training was seen; any in a multiprocessing.Process was not checked")
            self.threads.work_with(probe, "judging the last step", lambda: self._finish(probe))
            self._conclude(may_start_again=True, has_died=has_died)

    def _finish(self, probe: Probe) -> None:
        self._report_a_caught_error(probe)
        probe.finish(interrupted=False, may_touch_models=False)

    def _before_fetch(self) -> None:
        if (probe := self.threads.here.probe) and not self._is_ending:
            with contained("judging a step"):
                probe.gate.settle(wait=True)
                self._report_a_caught_error(probe)
        if self._verdicts.unexplained_in_a_row >= _MOST_UNEXPLAINED_IN_A_ROW and not self._is_ending:
            # Something that the script keeps between steps may have been ruined.
            self._conclude(may_start_again=True, has_died=True)

    def _before_update(self, optimizer: Optimizer) -> None:
        gate = self.probe.gate
        gate.settle(wait=True)
        gate.nonfinite.confirm_suspect()
        make_state(optimizer)
        self.probe.policy.withheld.take([optimizer])

    @staticmethod
    def _report_a_caught_error(probe: Probe) -> None:
        if (failure := probe.exceptions.failure) and failure.step.batches:
            probe.exceptions.escaped(failure)

    def _clean_up_after_a_fault(self, probe: Probe, step: LiveStep) -> None:
        """So that the next step is judged by itself, also where gradients are accumulated."""
        self._has_met_a_fault, known = False, probe.steps.context.known
        parameters = [] if device.lost else probe.models.trainable(step.tape.all_loose_parameters())
        known.forget_mended()
        if device.lost or known.ruined or any(map(has_nonfinite, parameters)):
            self._conclude(may_start_again=True, has_died=True)
        zero_gradients(parameters)
        known.forget()
        probe.policy.update_is_over()

    def _prepare_another_start(self, *, has_died: bool) -> bool:
        """Returns whether one promises anything new."""
        ledger, verdicts, missing = self._ledger, self._verdicts, self.feeder.missing()
        if not ledger.has_passed and (ledger.starts > 3 or verdicts.unexplained_in_a_row > 3):
            return False
        is_worth_it = (
            verdicts.was_cut_short or missing if has_died else 0 < missing <= _MOST_STARTS_TO_FINISH * verdicts.news
        )
        if verdicts.news and is_worth_it:
            return True
        awaits_an_evaluation = self.feeder.unopened() and not ledger.has_evaluated()
        has_more = missing or (has_died and (awaits_an_evaluation or ledger.has_only_loaded_some()))
        if is_lengthened := bool(has_more and self.feeder.lengthen_epochs_next_time()):
            ledger.forget_failures_outside_steps()
        return is_lengthened

    def _conclude(
        self,
        *,
        may_start_again: bool,
        must_start_again: bool = False,
        has_died: bool = False,
        loads_the_rest: bool = True,
    ) -> NoReturn:
        self._is_ending, ledger = True, self._ledger
        self.probe.state.enter(UNRECORDED)
        self._bar.close()
        missing = self.feeder.missing()
        is_promising = may_start_again and (must_start_again or self._prepare_another_start(has_died=has_died))
        goes_on = is_promising and ledger.starts < MOST_STARTS
        with contained("ending the check"), torch_compat.without_dispatch_modes():
            if loads_the_rest and not goes_on:
                self.feeder.load_the_rest()
            self._inspection.list_outliers()
        if not goes_on:
            ledger.settle()
        ledger.save(self._folder, goes_on=goes_on, complete=not missing and self.feeder.has_seen_all())
        (self._folder / CONCLUDED_FILE).touch()
        leave()
