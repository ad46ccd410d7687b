"""One training thread's parts, assembled, and what can be asked of them from outside the loop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import SupportsFloat

import torch
from torch import Tensor

from stepwatch.errors import StoppedOnRequest
from stepwatch.probe.capture.models import Models
from stepwatch.probe.core.backward_passes import BackwardPasses
from stepwatch.probe.core.fetches import Fetches
from stepwatch.probe.core.forward_passes import ForwardPasses
from stepwatch.probe.core.guarded_ops import GuardedOps
from stepwatch.probe.core.loose_calls import LooseCalls
from stepwatch.probe.core.losses import Losses
from stepwatch.probe.core.shared import Shared
from stepwatch.probe.core.steps import Steps
from stepwatch.probe.core.updates import Updates
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.distributed.agreement import Agreement
from stepwatch.probe.distributed.replicas import Replicas
from stepwatch.probe.faults.exceptions import ExceptionDetector
from stepwatch.probe.faults.loop_body import arose_in_the_loop_over
from stepwatch.probe.faults.on_fault import Policy
from stepwatch.probe.guards.checks import Guards
from stepwatch.probe.guards.kernels import KERNELS
from stepwatch.probe.output.incidents import Report
from stepwatch.probe.runtime.call_state import UNRECORDED, CallState
from stepwatch.probe.runtime.containment import contained, device
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.sampling.updates import UpdateWatch
from stepwatch.probe.snapshot.writing import State
from stepwatch.probe.stats.transfers import Readings
from stepwatch.probe.step.live_step import LiveStep, Metrics
from stepwatch.rules.loop import alert
from stepwatch.schema.records import Incident
from stepwatch.settings import Settings


class Probe:
    def __init__(self, shared: Shared, state: CallState, thread: int, job: int) -> None:
        """`thread` tells its steps from those of threads that train at the same time."""
        self.thread, self.state, self._reports = thread, state, shared.reports
        readings = self._readings = Readings()
        self.models = Models(readings, shared.named_models, job)
        self.policy = Policy(shared.settings, self.models, Agreement(shared.reports.claims.board, readings))
        steps = self.steps = Steps(shared, thread, self.models, self.state, readings, self.policy)
        self.tracker, self.gate, self.bad_values = steps.tracker, steps.gate, steps.gate.bad_values
        exceptions = self.exceptions = ExceptionDetector(steps.context, steps.gate.nonfinite, steps.gate.weights)
        losses, watch = Losses(steps, shared.loaders.marks), UpdateWatch(readings)
        replicas = Replicas(shared.reports.claims.board, self.models, readings)
        self.fetches = Fetches(shared, steps, exceptions, thread)
        self.forward = ForwardPasses(shared, steps, losses, exceptions, replicas)
        self.loose = LooseCalls(shared, steps, losses, exceptions)
        self.backward = BackwardPasses(shared, steps, exceptions, watch, replicas)
        self.updates = Updates(shared, steps, watch, replicas)
        self.guards = Guards(
            GuardedOps(steps, self.forward, losses, exceptions), self.state, KERNELS.guard_backward_too
        )
        self._explained: tuple[tuple[int, str], Incident | None] | None = None
        self.adjust(shared.settings)

    def adjust(self, settings: Settings) -> None:
        self.policy.adjust(settings)
        self._readings.allow_lag(not settings.sync and settings.on_fault == "report")

    def aside(self, activity: str, work: Callable[..., object], *args: object) -> None:
        """Our own work, from a hook that may be anywhere."""
        with contained(activity):
            before = self.state.enter(UNRECORDED)
            try:
                work(*args)
            finally:
                self.state.leave(before, self.bad_values.pending or self.policy.interruption)

    def ask_to_stop(self) -> None:
        """From any thread. Where no update passes our hooks, the next hook of any kind raises."""
        self.updates.stop_request.note()
        if self.tracker.trained_last and (self.policy.sees_updates is False or not self.models.newest_optimizer()):
            self.policy.interrupt(StoppedOnRequest())

    def note_error(self, error: BaseException) -> None:
        step, batch = self.tracker.current, self.steps.queue.in_hand()
        if step and not (step.batches or step.touched) and batch and arose_in_the_loop_over(batch, error):
            self.tracker.touched(batch)
        self.exceptions.note(error, step, self.steps.tape)

    def log(self, metrics: Mapping[str, SupportsFloat], *, is_idle: bool) -> list[str]:
        """Returns the names of those that are not a single number. Unless it `is_idle`, another thread is using it."""
        numbers: Metrics = {}
        for name, value in metrics.items():
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                if (reading := self._readings.scalar(value) if isinstance(value, Tensor) else float(value)) is not None:
                    numbers[str(name)] = reading
        self.steps.logged.add(numbers, may_send=is_idle and not self.state.rerunning)
        return [name for name in metrics if str(name) not in numbers]

    def alert(self, text: str, site: Site | None, *, with_batch: bool) -> None:
        current, queue = self.tracker.current, self.steps.queue
        step = LiveStep(tape=self.steps.tape, thread=self.thread)
        is_early = with_batch and not (current and current.batch) and queue.has_a_batch_in_hand
        if is_early and (batch := queue.in_hand() or next(iter(queue.guess_unfetched()), None)) and batch.source:
            step.take_as_batch(batch)
            feed = batch.source.feed
            evaluates = (
                feed.evaluates
                or not (feed.training_passes or torch.is_grad_enabled())
                or self.fetches.are_for_evaluation()
            )
            self.tracker.place_next(step, "eval" if evaluates and not batch.source.is_counted else "train", batch)
        else:
            latest = current if current and current.batch else self.tracker.trained_last
            step.take_as_batch(latest.batch if latest and with_batch else None)
            self.tracker.place(step)
        self._reports.fault(Report(Finding(alert.RULE, text, site=site), step, State.for_a_warning()))

    def escaped(self, error: BaseException) -> Incident | None:
        """An exception has ended the run. Returns the incident that explains it, if one is still to be shown."""
        if self._explained and self._explained[0] == (id(error), str(error)):
            return self._explained[1]
        if self.exceptions.known(error) is None:
            self.note_error(error)
        if error is self.policy.raised or (failure := self.exceptions.known(error)) is None:
            return None
        self.tracker.cut_short(failure.step)
        self.tracker.close()
        self.gate.settle(wait=True)
        incident = self.exceptions.escaped(failure)
        self._explained = (id(error), str(error)), None if self.policy.is_off(incident.rule) else incident
        return self._explained[1]

    def finish(self, *, interrupted: bool, may_touch_models: bool) -> None:
        """Another thread may be training them by now, and may free their gradients at any moment."""
        tracker, gate = self.tracker, self.gate
        self.state.record_loose_code(False)
        tracker.close()
        gate.settle(wait=True)
        if not interrupted:
            self.steps.audit.finish(tracker.trained_last)
        if may_touch_models:
            gate.nonfinite.confirm_if_harmful()
        if not interrupted:
            self.exceptions.run_ended(has_trained=tracker.trained_last is not None)
        if may_touch_models and not interrupted:
            gate.nonfinite.confirm_as_final()
        is_explained = self.steps.context.known.explains_the_weights(tracker.steps)
        if may_touch_models and tracker.trained_last and not (device.lost or is_explained):
            gate.weights.scan_everything(tracker.trained_last)
            gate.settle(wait=True)
        self.steps.logged.flush()
        gate.settle(wait=True)
