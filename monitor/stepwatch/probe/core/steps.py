"""A step's life: it gives the step its tape and its random state, measures its batches, and sends it on its way."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.models import Models
from stepwatch.probe.capture.tape import Call, Tape
from stepwatch.probe.core.gate import MOST_UNREAD, Gate
from stepwatch.probe.core.logged_metrics import LoggedMetrics
from stepwatch.probe.core.shared import Shared
from stepwatch.probe.diagnosis.tracing.rerun import Goal
from stepwatch.probe.faults.context import FaultContext
from stepwatch.probe.faults.loop_rules import LoopRules
from stepwatch.probe.faults.on_fault import Policy
from stepwatch.probe.faults.recovery import Recovery
from stepwatch.probe.loop.batch_queue import BatchQueue
from stepwatch.probe.loop.passes import Pass
from stepwatch.probe.loop.tracker import Tracker
from stepwatch.probe.pipeline.audit import Audit
from stepwatch.probe.runtime import randomness
from stepwatch.probe.runtime.call_state import CallState
from stepwatch.probe.runtime.torch_compat import is_cpu
from stepwatch.probe.sampling.discards import UnusedLosses
from stepwatch.probe.sampling.sample import Sample, Schedule
from stepwatch.probe.stats.baseline import Outline
from stepwatch.probe.stats.labels import LabelSample
from stepwatch.probe.stats.memory import MemoryGauge
from stepwatch.probe.stats.tensors import Measure
from stepwatch.probe.stats.transfers import Reading, Readings, same_values
from stepwatch.probe.step.live_step import LiveStep, prefix_at
from stepwatch.rules.loop.data_leak import says_held_out
from stepwatch.schema.records import Memory

STEPS_TO_LEARN_A_LOOP = 20


class _Ending(NamedTuple):
    time: float
    seconds: float
    memory: Memory | None
    job: int


class Steps:
    def __init__(
        self, shared: Shared, thread: int, models: Models, state: CallState, readings: Readings, policy: Policy
    ) -> None:
        self._shared, self._thread, self._models, self._readings = shared, thread, models, readings
        self._policy, self._marks, self._reports = policy, shared.loaders.marks, shared.reports
        self.queue: BatchQueue[Batch] = BatchQueue(shared.loaders.this_thread.fetcher)
        self.tracker: Tracker[Batch, LiveStep] = Tracker(self, self.queue, torch.is_grad_enabled)
        self.context = FaultContext(self.tracker, models, state, readings, shared.reports, policy)
        self.gate, self.loop_rules = Gate(self.context, self._pass_on), LoopRules(self.context)
        self.recovery = Recovery(self.context, self.gate.spikes, shared.exclusions, shared.weight_loads)
        self.audit = Audit(
            models, self._marks, readings, state, shared.reports.claims.board, policy, self.loop_rules.observe_pipeline
        )
        self.tape, self.schedule, self.unused_losses = Tape(), Schedule(), UnusedLosses()
        self.plain_steps = 0
        """How many in a row have had one backward pass for one batch; -1 once any has not."""
        self.latest_seconds = 1.0
        self.random, self._gauge = randomness.StateOfEachStep(), MemoryGauge()
        self._memory: Memory | None = None
        self._outline: Outline | None = None
        self.logged = LoggedMetrics(self.tracker, self.queue, self._validates, self._send_metrics, thread)
        self._job = models.job
        self._unscored_at = -1
        """The count of steps when a call last ended with no loader and no loss. A later loss may be of its result."""

    def new_step(self) -> LiveStep:
        return LiveStep(tape=self.tape, thread=self._thread, started=time.perf_counter())

    def fetched(self, source: Pass[Batch], waited: float) -> None:
        step, new = self.tracker.current, None
        # A tape reaches only one back, which would lose the first loader's part of a step that reads three.
        is_a_third = step and len(step.batches) > 1 and all(batch.source is not source for batch in step.batches)
        if self.tape.calls and not is_a_third:
            is_ahead = source.lookahead or len(source.waiting) > 1
            self.tape = self.tape.continued() if is_ahead or (step and step.built_graph) else Tape()
        if step is None:
            started, random = time.perf_counter() - waited, self.random.take()
            new = LiveStep(tape=self.tape, thread=self._thread, started=started, data_seconds=waited, random=random)
        elif not step.batches:
            step.begin_with_batch(self.tape, self.random.take(), waited)
        self.tracker.fetched(source, new)

    def arrive(self, callee: object, tensors: Sequence[Tensor], in_eval_mode: bool = False) -> LiveStep:
        """The step that a top-level call belongs to."""
        tracker, tape = self.tracker, self.tape
        # Forward passes with gradients on and no backward pass make one step that never ends.
        if len(self._readings.waiting) > MOST_UNREAD:
            self.gate.settle()
        previous = tracker.current
        is_evaluating = previous and previous.called and not (previous.built_graph or previous.batches)
        if previous and is_evaluating and self._validates(previous):
            tracker.close()
        continues = bool(previous and previous.batches) and any(
            tensor.grad_fn and tape.number_of(tensor) is not None for tensor in tensors
        )
        marked = self._marks.of(tensors) or self._recognise(tensors)
        step = tracker.call_begins(id(callee), marked, continues, in_eval_mode)
        if self._job != self._models.job:
            self._job = self._models.job
            tracker.model_is_fresh(step)
        if tape.is_full:
            self.tape = Tape()
        elif (
            previous
            and step is not previous
            and previous.tape is tape
            and tape.calls
            and (previous.batches or not previous.backwards)
        ):
            self.tape = tape.continued() if previous.built_graph else Tape()
        if step.tape is not self.tape:
            step.use_tape(self.tape)
        if not step.built_graph and torch.is_grad_enabled():
            if self._policy.intervenes:
                self._policy.agreement.count_heads(self._policy.settings.on_fault)
                self._models.look_for_optimizers()
            if step.random is None or (not step.batches and step.data_seconds is None):
                step.note_random(self.random.take())
            if tracker.steps >= self.schedule.layers_due_at:
                self.schedule.claim_layers(tracker.steps)
                self.sample_of(step).take_layers()
        self._shared.progress.computing(tracker, step, tracker.looks_like_training(step), False)
        return step

    def turn_to(self, batch: Batch) -> Tape:
        """The script begins on a batch that it has fetched together with the last. Returns the new step's tape."""
        self.tracker.close()
        self.next_tape()
        self.tracker.open()
        self.tracker.touched(batch)
        return self.tape

    def sample_of(self, step: LiveStep) -> Sample:
        return step.sample or step.begin_sample(Sample(self._models, self._readings))

    def take_as_batch(self, step: LiveStep, value: object, call: Call | None) -> None:
        """In a loop with no loader."""
        step.take_as_batch(batch := self._shared.loaders.inputs_as_batch(value), call)
        if call is None or call.grad_enabled:
            step.measure_fields(batch, "", self._readings, valid := self._policy.settings.valid)
            if valid:
                self.gate.ranges.add(step)

    def next_tape(self) -> None:
        self.tape = self.tape.continued()

    def batches_joined(self, step: LiveStep, batches: Sequence[Batch]) -> None:
        valid = self._policy.settings.valid
        if step.inputs:
            step.take_as_batch(None)
        for position, batch in enumerate(step.batches):
            if batch in batches:
                step.measure_fields(batch, prefix_at(position) if position else "", self._readings, valid)
        if valid:
            self.gate.ranges.add(step)

    def may_have_to_skip(self) -> bool:
        return self.context.policy.outlasts_a_bad_index and bool(self.gate.bad_values.pending)

    def step_ended(self, step: LiveStep) -> None:
        if self._readings.postponed:
            self._readings.do_postponed()
        if step.was_undone:
            # The script may have run the bad batch through the model again.
            step.mend_state(is_over=True)
        now, batches = time.perf_counter(), step.batches
        seconds = now - step.started
        if (seen_at := self._models.newcomer_at) is not None and step.backwards and self._models.tick > seen_at:
            self._models.forget_newcomers()
            self._shared.describe(step, self._models)
        if self._shared.budget.is_in_use:
            self._shared.budget.step_ended()
        if step.backwards:
            self.latest_seconds = seconds
            self.plain_steps = self.plain_steps + 1 if step.backwards == 1 and batches and self.plain_steps >= 0 else -1
        else:
            self._check_without_backward(step)
            if step.in_training_mode:
                self.unused_losses.passed_over(step.tape, batches)
            if step.built_graph and not step.in_training_mode and _is_of_an_evaluations_loader(step):
                self._models.note_evaluation_with_gradients(step.called)
            if step.late_loss is not None:
                self._read_late_loss(step)
            elif not (batches or step.losses):
                self._unscored_at = self.tracker.steps
        # The first of several may be an old one, whose pass is no longer followed.
        is_audited = self.audit.is_listening or (len(batches) > 1 and self.audit.stale.looks_left)
        if is_audited or (batches and (source := batches[0].source) and source.setup):
            self.audit.step_ended(step)
        if (batches or step.backwards or self._validates(step)) and (step.is_counted or step.phase != "train"):
            if step.labels is None and batches and (target := batches[0].labels()) is not None:
                step.note_labels(LabelSample.of(target, self._readings))
            if self.logged.is_waiting:
                self.logged.step_ended(step)
            if now >= self._gauge.stale_at:
                self._memory = self._gauge.read()
                self._shared.progress.note_memory(self._memory.host)
            self.gate.add_ended(step, tuple.__new__(_Ending, (time.time(), seconds, self._memory, self._models.job)))
        else:
            self.gate.settle()
        for batch in batches:
            # On a device it may be judged some steps later.
            if batch.copied_bytes < batch.nbytes and batch.is_in_shared_memory:
                batch.leave_shared_memory()

    def _send_metrics(self, record: LiveStep, logged_at: float) -> None:
        self.gate.add_ended(record, _Ending(logged_at, 0, None, self._models.job))

    def _pass_on(self, step: LiveStep, ending: _Ending) -> None:
        batch, outline = step.batches[0] if step.batches else step.inputs, self._outline
        # Sharing one leaves nothing for the garbage collector to follow.
        if batch and outline != (batch.names, batch.shapes, batch.nbytes):
            outline = self._outline = Outline(batch.names, batch.shapes, batch.nbytes)
        row = step.row(*ending, outline if batch else None)
        if batch and type(batch.keys) is list and len(batch.keys) == 1:
            self.context.note_step_of_one(step, batch, row.record)
        self._reports.buffer.add(row, batch.copied_bytes if batch else 0)
        if step.sample or step.oddities:
            if step.backwards and step.sample and step.sample.layers:
                self.schedule.note_layers(step.number, ending.seconds, step.sample.layers.seconds)
            self.loop_rules.observe(step)
        self._reports.step(step, batch)
        suspect = self.gate.nonfinite.suspect
        if not (step.failed or (suspect and suspect.check.step is step)):
            for each in step.batches or step.all_batches():
                if each.holds_more_than_copies:
                    each.retire()

    def _validates(self, step: LiveStep) -> bool:
        """With no loader, only its line tells a validation from a rollout or from a look at the training data."""
        has_a_loss = step.losses or step.late_loss is not None
        site = step.output_call.site if step.output_call and has_a_loss and not step.built_graph else None
        return site is not None and self._unscored_at != self.tracker.steps and says_held_out(site.text)

    def _recognise(self, tensors: Sequence[Tensor]) -> list[Batch]:
        """By value, where several batches are waiting and a copy has lost its mark. Only on the host is that free."""
        waiting = self.queue.ambiguous() if tensors and is_cpu(tensors[0]) else []
        return [b for b in waiting if any(is_cpu(t) and same_values(tensors[0], t) for t in b.tensors)][:1]

    def _read_late_loss(self, step: LiveStep) -> None:
        """The step is judged first. On a device its loss then comes along with the next step's wait."""
        if step.losses:
            step.note_late_loss(None)
        else:
            self.gate.settle()
            step.note_loss(loss := self._readings.scalar(step.late_loss))
            if loss and not (loss.ready and loss.finite) and (call := step.output_call):
                self._check_later(step, call, loss)

    def _check_without_backward(self, step: LiveStep) -> None:
        """An evaluation, or a batch that the script has chosen to skip."""
        tape = step.tape
        if step.phase == "train" and tape.last_scalar:
            (number, value), site = tape.last_scalar, tape.site_of_last_scalar()
            self.gate.add_check(step, tape, Goal([number]), lambda: site, step.unpin(), self._readings.scalar(value))
        elif step.phase == "train":
            self.gate.add_check(step, tape, Goal(calls=tape.calls[-1:]), lambda: None, step.unpin())
        elif step.output_call:
            calls = [step.output_call, *filter(None, [step.loss_call])]
            loss = step.losses[0] if step.losses else None
            self.gate.add_check(
                step, tape, Goal(calls=calls), lambda: calls[-1].site, step.unpin(), loss, output=step.output
            )
            for output, call in step.later_outputs:
                self._check_later(step, call, output=output)

    def _check_later(
        self, step: LiveStep, call: Call, loss: Reading | None = None, output: Measure | None = None
    ) -> None:
        self.gate.add_check(
            step,
            step.tape,
            Goal(calls=[call]),
            lambda: call.site,
            (),
            loss,
            output=output,
            is_of_a_late_loss=loss is not None,
        )


def _is_of_an_evaluations_loader(step: LiveStep) -> bool:
    source = step.batches[0].source if step.batches else None
    return step.phase == "eval" and source is not None and not source.feed.training_passes
