"""The one place that waits for the device, and asks of every step: are its loss, gradients and buffers ordinary?

A step that passes costs nothing more. Anything else goes to the detectors.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import structs
from torch import Tensor

from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.diagnosis.tracing.rerun import Goal
from stepwatch.probe.faults.bad_values import BadValueDetector
from stepwatch.probe.faults.check import Check
from stepwatch.probe.faults.context import FaultContext
from stepwatch.probe.faults.declared_ranges import RangeDetector
from stepwatch.probe.faults.nonfinite.detector import NonfiniteDetector
from stepwatch.probe.faults.nonfinite.edited_gradients import EditedGradients
from stepwatch.probe.faults.nonfinite.weights import WeightScanner
from stepwatch.probe.faults.spikes.detector import SpikeDetector
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.stats.memory import graphs_alive
from stepwatch.probe.stats.tensors import Measure
from stepwatch.probe.stats.transfers import Norms, Reading
from stepwatch.probe.step.live_step import LiveStep

# A loop that never updates must not queue checks without end.
MOST_UNSETTLED_STEPS = 256
MOST_UNREAD = 4096
MOST_GATHERED = 64


class Gate:
    def __init__(self, context: FaultContext, on_passed: Callable[..., None]) -> None:
        """`on_passed` gets each step that has ended, once all of its checks have been judged."""
        self._context, self._readings, self._on_passed = context, context.readings, on_passed
        self._agreement = context.policy.agreement
        self.nonfinite = NonfiniteDetector(context)
        self.weights, self.ranges = WeightScanner(context, self.nonfinite), RangeDetector(context)
        self.bad_values = BadValueDetector(context, self.nonfinite)
        self.spikes, self.edits = SpikeDetector(context), EditedGradients(context)
        self.checks: deque[Check] = deque()
        self._ended: deque[tuple[int, LiveStep, Any]] = deque()
        self._gathered: tuple[Check, ...] = ()

    def add_check(
        self,
        step: LiveStep,
        tape: Tape,
        goal: Goal,
        locate: Callable[[], Site | None],
        pinned: Sequence[object],
        loss: Reading | None = None,
        is_scaled: bool = False,
        parameters: Sequence[Tensor] = (),
        gradients: Norms | None = None,
        output: Measure | None = None,
        is_of_a_late_loss: bool = False,
    ) -> Check | None:
        """None if it has passed already, as it can on the host."""
        buffer_norms, tracker = None, self._context.tracker
        gathered, self._gathered = self._gathered, ()
        if step.buffers_before and step.phase == "train":
            buffers: list[Tensor] = []
            for model in step.models_with_buffers():
                buffers += model.buffers().values()
            buffer_norms = self._readings.norms_in_use(buffers)
        total = gradients.known_total if gradients else None
        if total is not None and loss and loss.ready and math.isfinite(total + loss.held[0]):
            is_wanted = self.nonfinite.is_alert or self._context.known.cause or self._agreement.is_open
            is_behind = self.checks or self.weights.pending or self.ranges.pending or self.bad_values.pending
            spikes, value = self.spikes, loss.held[0]
            has_good_buffers = buffer_norms is None or (buffer_norms.known_total or math.nan) < spikes.buffer_bar
            is_ordinary = value <= spikes.loss_bar and total <= spikes.norm_bar and step.number < spikes.due_at
            if is_ordinary and has_good_buffers and not (is_wanted or is_behind or is_scaled):
                spikes.note_ordinary((value, total))
                return None
        check = Check(
            step,
            tape.as_it_is(),
            goal,
            locate(),
            loss,
            is_scaled,
            output,
            parameters,
            gradients,
            buffer_norms,
            pinned,
            tracker.fetches,
            tracker.clearings,
            self._readings.ticket,
            is_of_a_late_loss,
            gathered,
        )
        if gradients is None and step.phase == "train":
            # A step whose graph has gone is no part of a later loss.
            most = min(MOST_GATHERED, graphs_alive() + 1)
            self._gathered = (*gathered, structs.replace(check, pinned=(), gathered=()))[-most:]
        self.checks.append(check)
        return check

    def add_ended(self, step: LiveStep, ending: Any) -> None:
        readings = self._readings
        is_waiting = readings.waiting or readings.in_flight or self.checks or self._ended
        if not (is_waiting or self.weights.pending or self.ranges.pending or self.bad_values.pending):
            self._on_passed(step, ending)
            return
        self._ended.append((readings.ticket, step, ending))
        # A training step's readings wait for the next update, as under accumulation. So do logged metrics.
        may_wait = step.backwards or step.late_loss is not None or step.is_only_metrics
        if not may_wait or not self._readings.waiting or len(self._ended) > MOST_UNSETTLED_STEPS:
            self.settle()

    def settle_if_free(self) -> None:
        if not self._readings.waiting or len(self._readings.waiting) > MOST_UNREAD:
            self.settle()

    def settle(self, *, wait: bool = False) -> None:
        """Read what is waiting on the device, judge it, and pass on the steps that have ended.

        With `sync` off, and unless told to wait, that goes only as far as the device has got.
        """
        readings, checks, ended = self._readings, self.checks, self._ended
        if readings.waiting or readings.in_flight:
            readings.resolve(wait=wait)
        if self.weights.pending:
            self.weights.settle()
        if self.ranges.pending:
            self.ranges.settle()
        if self.bad_values.pending:
            self.bad_values.settle()
        while checks and checks[0].ticket <= readings.arrived:
            check = checks.popleft()
            if check.step.has_bad_index:
                continue
            if not _passes(check):
                self.nonfinite.examine(check)
                continue
            if self.nonfinite.is_alert or self._context.known.cause:
                self.nonfinite.passed(check)
            self.spikes.observe(check)
        while ended and ended[0][0] <= readings.arrived:
            _, step, ending = ended.popleft()
            self._on_passed(step, ending)


def _passes(check: Check) -> bool:
    if (gradients := check.gradients) is None:
        return False
    total = gradients.known_total or gradients.total()
    if check.buffer_norms:
        total += check.buffer_norms.total()
    return math.isfinite(total + check.loss.held[0] if check.loss else total)
