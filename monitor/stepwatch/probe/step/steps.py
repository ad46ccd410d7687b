"""The step in progress: opens it, measures it, closes it, and has the judges look at it."""

from __future__ import annotations

import itertools
import time
from collections import deque

import torch
from torch import Tensor

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.budget import Budget
from stepwatch.probe.capture.loaders import Loaders
from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.diagnosis.finding import Workshop
from stepwatch.probe.diagnosis.rerun import Goal
from stepwatch.probe.distributed.replicas import Replicas
from stepwatch.probe.faults import Court
from stepwatch.probe.faults.declared_ranges import RangeJudge, prefix_at
from stepwatch.probe.faults.exceptions import ErrorJudge
from stepwatch.probe.faults.nonfinite import Check, ValueJudge
from stepwatch.probe.faults.on_fault import Policy
from stepwatch.probe.faults.weights import StateJudge
from stepwatch.probe.habits import Habits
from stepwatch.probe.loop.tracker import Arrival, Boundaries
from stepwatch.probe.output.reporter import Reports
from stepwatch.probe.runtime import randomness
from stepwatch.probe.runtime.copies import Copy
from stepwatch.probe.sampling.autograd_graph import inspect_graph
from stepwatch.probe.sampling.layers import LayerSample, Schedule
from stepwatch.probe.stats.labels import LabelSample, label_field
from stepwatch.probe.stats.memory import MemoryGauge
from stepwatch.probe.stats.tensors import OfCopy, measure
from stepwatch.probe.stats.transfers import Reading, Readings
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.schema.records import Phase

MOST_MEASURED_FIELDS = 32
INSPECTIONS_PER_THOROUGH_ONE = 6
TINY_STEP_SECONDS = 0.005
EARLY_STEPS = 500
"""Most silent bugs show within these. After them, tiny steps are looked at thoroughly less often."""
STEPS_TO_LEARN_A_LOOP = 20
# A loop that never updates must not queue checks without end.
MOST_UNSETTLED_STEPS = 256
MOST_UNREAD = 4096


class Steps:
    def __init__(
        self, workshop: Workshop, readings: Readings, loaders: Loaders, reports: Reports, policy: Policy, budget: Budget
    ) -> None:
        self._budget = budget
        self._workshop, self._readings, self._loaders, self._reports = workshop, readings, loaders, reports
        self._recorder = workshop.recorder
        self.boundaries = Boundaries(loaders)
        court = Court(workshop, readings, reports, policy, self.settle_phase)
        self.values = ValueJudge(court)
        self.state = StateJudge(court, self.values)
        self.errors = ErrorJudge(court, self.values, self.state)
        self.ranges, self.habits = RangeJudge(court), Habits(court)
        self._judges = (self.state, self.ranges, self.errors, self.values)
        self.replicas = Replicas(reports.claims.board, workshop.models, readings)
        self._policy, self._random = policy, randomness.StateOfEachStep()
        self._graph_due_at = self._inspections = 0
        self._trained = 0
        self._is_plain_loop = True
        """So far there has been one backward pass for each batch."""
        self.current: LiveStep | None = None
        self.trained_last: LiveStep | None = None
        self.metrics: dict[str, Reading | float] = {}
        self._unsent: deque[LiveStep] = deque()
        self._sequence = itertools.count()
        self._schedule, self._memory = Schedule(), MemoryGauge()

    def open(self) -> LiveStep:
        if self.current is None:
            self.current = LiveStep(self._recorder.tape)
            self.current.graph_is_due = self.boundaries.steps >= self._graph_due_at
        return self.current

    def told(self, phase: Phase | None, epoch: int | None) -> None:
        """A framework says what comes next. The step in progress still belongs to what came before."""
        step = self.current
        if step and step.failed:
            self.settle_phase(step)
        elif step and self.boundaries.ends_at_fetch(step):
            self.close()
        self.boundaries.framework_phase, self.boundaries.framework_epoch = phase, epoch

    def before_fetch(self) -> None:
        if self._policy.settings.on_fault != "report":
            self._policy.agreement.join(self._policy.settings.on_fault)
        self.errors.loop_went_on()
        if self.current and self.boundaries.ends_at_fetch(self.current):
            self.values.loop_went_on()
            self.close()
        self.values.loop_went_on()

    def after_fetch(self, seconds: float) -> None:
        step, tape = self.open(), self._recorder.tape
        if tape.calls:
            self._recorder.tape = Tape(tape if step.built_graph else None)
        if step.batches:
            step.fetched_since = True
            return
        step.tape, step.touched, step.random = self._recorder.tape, None, self._random.take()
        step.data_seconds = (step.data_seconds or 0) + seconds
        step.started = time.perf_counter() - step.data_seconds

    def arrive(self, callee: object, tensors: list[Tensor]) -> LiveStep:
        """The step that a top-level call belongs to."""
        # Forward passes with gradients on and no backward pass make one step that never ends.
        if len(self._readings.waiting) > MOST_UNREAD:
            self.settle()
        tape = self._recorder.tape
        marked = self._loaders.origins.of(tensors) or self._loaders.recognise(tensors)
        if (previous := self.current) and (previous.batches or previous.called or previous.backwards):
            continues = any(tensor.grad_fn is not None and tape.number_of(tensor) is not None for tensor in tensors)
            if self.boundaries.ends_at(previous, Arrival(id(callee), marked, continues)):
                self.close()
                if previous.tape is tape and tape.calls and (previous.batches or not previous.backwards):
                    self._recorder.tape = Tape(tape if previous.built_graph else None)
        if self._recorder.tape.is_full:
            self._recorder.tape = Tape()
        step = self.open()
        step.tape = self._recorder.tape
        self.bind(step, marked)
        if torch.is_grad_enabled() and not step.built_graph:
            if self._policy.settings.on_fault != "report":
                self._policy.agreement.count_heads(self._policy.settings.on_fault)
            if step.random is None or (not step.batches and step.data_seconds is None):
                step.random = self._random.take()
            if step.layers is None and self._schedule.claim():
                step.layers = LayerSample(self._workshop.models, self._readings)
        self._loaders.whereabouts.computing(step)
        return step

    def bind(self, step: LiveStep, marked: list[Batch]) -> None:
        if new := self.boundaries.bind(step, marked):
            step.inputs = None
            for position, batch in enumerate(step.batches):
                if batch in new:
                    self.measure(step, batch, prefix_at(position))

    def measure(self, step: LiveStep, batch: Batch, prefix: str = "") -> None:
        valid = self._policy.settings.valid
        for position, (name, kept) in enumerate(zip(batch.names, batch.kept, strict=False)):
            if position >= MOST_MEASURED_FIELDS and prefix + name not in valid:
                continue
            if isinstance(kept, Copy):
                step.fields[prefix + name] = OfCopy(kept.data, kept.dtype)
            elif taken := measure(batch.tensor(position), self._readings):
                step.fields[prefix + name] = taken
        if valid:
            self.ranges.add(step)

    def inspect(self, step: LiveStep, roots: list[Tensor]) -> None:
        is_tiny = self.trained_last is not None and self.trained_last.seconds < TINY_STEP_SECONDS
        period = INSPECTIONS_PER_THOROUGH_ONE * (4 if is_tiny and step.number > EARLY_STEPS else 1)
        thorough = self._inspections == 0
        step.graph = inspect_graph(roots, step.tape, self._readings, thorough=thorough)
        if step.loss_input:
            step.graph.edges["the input of the loss"] = (step.loss_input, "float16", False)
        # With no exp, log or the like to follow, only the thorough ones are worth their time.
        skipped = 1 if step.graph.edges or not thorough else period
        self._inspections = self._inspections + skipped if self._inspections + skipped < period else 0
        self._graph_due_at = step.number - 1 + skipped * step.graph.interval

    def needs_no_more_tape(self, step: LiveStep) -> bool:
        """Asked after a backward pass. In a plain loop, what follows is no part of any loss."""
        is_known = self._is_plain_loop and self._trained >= STEPS_TO_LEARN_A_LOOP
        return is_known and step.backwards == 1 and not step.layers

    def settle_phase(self, step: LiveStep) -> None:
        """For a step that a fault cuts short."""
        if step is self.current and not step.batches and not step.backwards:
            self.bind(step, [step.touched] if step.touched else [])
        began = bool(step.batches or step.called or step.built_graph)
        self.boundaries.settle(step, "train" if self.boundaries.looks_like_training(step) else "eval", counts=began)

    def abandon(self) -> None:
        """The step under way is another thread's."""
        self.errors.abandon()
        self.current, self._recorder.tape = None, Tape()

    def close(self) -> None:
        step, self.current = self.current, None
        if step is None or not (step.called or step.backwards or step.built_graph):
            return
        self._budget.step_ended()
        step.seconds, step.ended_at = time.perf_counter() - step.started, time.time()
        if step.backwards:
            self._trained += 1
            self._is_plain_loop &= step.backwards == 1 and bool(step.batches)
        else:
            self._check_without_backward(step)
        for batch in step.batches:
            if batch.source and batch.modified:
                batch.source.feed.edited_in_place = True
        is_dry_run = step.phase == "train" and not step.is_counted
        if (step.batches or step.backwards) and not is_dry_run:
            if step.labels is None and step.batches and (target := label_field(step.batches[0])) is not None:
                step.labels = LabelSample.of(target, self._readings)
            step.memory, step.job = self._memory.read(), self._workshop.models.job
            if self.metrics:
                step.metrics, self.metrics = self.metrics | step.metrics, {}
            step.ticket = self._readings.ticket
            self._unsent.append(step)
        if not step.backwards or not self._readings.waiting or len(self._unsent) > MOST_UNSETTLED_STEPS:
            self.settle()
        for batch in step.batches:
            # On a device it may be judged some steps later.
            if batch.is_in_shared_memory:
                batch.leave_shared_memory()

    def settle_if_free(self) -> None:
        if not self._readings.waiting or len(self._readings.waiting) > MOST_UNREAD:
            self.settle()

    def settle(self, *, wait: bool = False) -> None:
        """Read what is waiting on the device, judge it, and send the steps that have ended.

        With `sync` off, and unless told to wait, that goes only as far as the device has got.
        """
        readings = self._readings
        if readings.waiting or readings.in_flight:
            readings.resolve(wait=wait)
        for judge in self._judges:
            if judge.pending:
                judge.settle()
        while self._unsent and readings.has_arrived(self._unsent[0].ticket):
            step = self._unsent.popleft()
            if step.backwards:
                self._schedule.note(step.seconds, step.layers.seconds if step.layers else None)
            self._workshop.ledger.add(step.draft(next(self._sequence)), step.batch)
            if not self.values.cause:
                self.habits.step_ended(step)
            # It holds the parameters, which must be free to go.
            step.graph, step.modes = None, {}
            self._reports.step(step.phase or "eval", step.batch)
            if not (step.failed or self.values.suspects(step)):
                for batch in step.all_batches():
                    batch.retire()

    def send_late_metrics(self) -> None:
        """What was logged after the last step, such as a final score."""
        if self.metrics:
            step = LiveStep(Tape())
            step.ended_at, step.metrics, step.ticket = time.time(), self.metrics, self._readings.ticket
            self.boundaries.settle(step, "eval")
            self._unsent.append(step)
            self.metrics = {}
            self.settle(wait=True)

    def _check_without_backward(self, step: LiveStep) -> None:
        """An evaluation, or a batch that the script has chosen to skip."""
        source = step.batches[0].source if step.batches else None
        trains = self.boundaries.looks_like_training(step)
        # A dry run before the training, to see the shapes, is not its first step.
        counts = bool(source and source.feed.trains) or self.boundaries.framework_phase == "train"
        self.boundaries.settle(step, "train" if trains else "eval", counts=counts)
        tape = step.tape
        if step.phase == "train":
            if tape.last_scalar:
                number, value = tape.last_scalar
                site = next((call.site for call in reversed(tape.calls) if number in (call.results or ())), None)
                self.values.add(Check(step, tape, Goal([number]), site, loss=self._readings.scalar(value)))
            else:
                self.values.add(Check(step, tape, Goal(calls=tape.calls[-1:]), None))
        elif step.output_call:
            calls = [step.output_call, *filter(None, [step.loss_call])]
            loss = step.losses[0] if step.losses else None
            self.values.add(Check(step, tape, Goal(calls=calls), calls[-1].site, loss, output=step.output))
