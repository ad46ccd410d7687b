"""Finds the step to which a logged metric belongs: the one under way or about to begin, and else the one before."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.loop.batch_queue import BatchQueue
from stepwatch.probe.loop.tracker import Tracker
from stepwatch.probe.step.live_step import MOST_METRICS, LiveStep, Metrics

MOST_SENT_AT_ONCE = 8
"""Between two training steps. A rollout may log thousands of times, so further values share one record."""


class LoggedMetrics:
    def __init__(
        self,
        tracker: Tracker[Batch, LiveStep],
        queue: BatchQueue[Batch],
        validates: Callable[[LiveStep], bool],
        send: Callable[[LiveStep, float], None],
        thread: int,
    ) -> None:
        """`send` takes a record that holds only metrics, and when they were logged."""
        self._tracker, self._queue, self._validates, self._send = tracker, queue, validates, send
        self._thread, self.is_waiting = thread, False
        self._early: Metrics = {}
        self._late: LiveStep | None = None
        self._logged_at, self._sent_after, self._sent = 0.0, -1, 0

    def add(self, metrics: Metrics, *, may_send: bool) -> None:
        step = self._tracker.current
        is_under_way = step and (step.built_graph or (step.has_begun_a_call and not step.called))
        if step and step.called and (step.batches or step.backwards or self._validates(step)):
            for name, value in metrics.items():
                step.note_metric(name, value)
        elif is_under_way or self._queue.has_a_batch_in_hand or not may_send:
            self._early, self.is_waiting = dict(itertools.islice((self._early | metrics).items(), MOST_METRICS)), True
        else:
            self._add_late(metrics)
            steps = self._tracker.steps
            self._sent_after, self._sent = steps, self._sent + 1 if steps == self._sent_after else 1
            if self._sent <= MOST_SENT_AT_ONCE:
                self._send_late()

    def step_ended(self, step: LiveStep) -> None:
        """One that is about to be recorded."""
        self._send_late()
        step.note_metrics(self._early)
        self._early, self.is_waiting = {}, False

    def flush(self) -> None:
        """No further step may come."""
        self._add_late(self._early)
        self._send_late()
        self._early, self.is_waiting = {}, False

    def _add_late(self, metrics: Metrics) -> None:
        for name, value in metrics.items():
            if self._late and len(self._late.metrics or ()) >= MOST_METRICS:
                self._send_late()
            if self._late is None:
                self._late = LiveStep(tape=Tape(), thread=self._thread, phase="eval", is_only_metrics=True)
                self._tracker.place_after_training(self._late)
            self._late.note_metric(name, value)
            self._logged_at, self.is_waiting = time.time(), True

    def _send_late(self) -> None:
        if late := self._late:
            self._late = None
            self._send(late, self._logged_at)
