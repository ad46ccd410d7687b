"""The probe's parts, assembled, and the few things that every event of the training loop needs."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stepwatch.probe.capture.budget import Budget
from stepwatch.probe.capture.field_names import Naming
from stepwatch.probe.capture.host_reads import Exposure
from stepwatch.probe.capture.loaders import Loaders
from stepwatch.probe.capture.models import Model, Models
from stepwatch.probe.diagnosis.finding import Workshop
from stepwatch.probe.diagnosis.reachable import Abort
from stepwatch.probe.distributed.agreement import Agreement
from stepwatch.probe.faults.exceptions import Failure
from stepwatch.probe.faults.on_fault import Policy
from stepwatch.probe.guards.kernels import Guards
from stepwatch.probe.hooks.ops import OpEvents
from stepwatch.probe.output.reporter import Reports
from stepwatch.probe.runtime.containment import contained, device
from stepwatch.probe.stats.transfers import Readings
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.probe.step.recorder import Recorder
from stepwatch.probe.step.steps import Steps
from stepwatch.probe.step.training_thread import Claim, TrainingThread
from stepwatch.schema.records import Incident
from stepwatch.settings import Settings

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
NextBatch = Callable[[Any], Any]


class Director:
    """The moments at which a replay swaps its snapshot in. In an ordinary run nothing happens at them."""

    def source_of_batches(self, next_batch: NextBatch, iterator: Any) -> NextBatch:
        return next_batch

    def keys_of_batch(self, keys: object) -> object:
        return keys

    def after_fetch(self) -> None:
        pass

    def arguments_for(self, callee: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return args, kwargs

    def before_model(self, model: Model, step: LiveStep) -> None:
        pass

    def before_loose_call(self, tensors: list[Tensor]) -> None:
        pass

    def before_update(self, optimizer: Optimizer) -> None:
        pass


class Probe:
    def __init__(self, settings: Settings, reports: Reports, director: Director | None = None) -> None:
        self.director = director or Director()
        self.readings = Readings()
        self.models = Models(self.readings)
        self.budget, self.thread = Budget(settings.batch_memory_mb * 1e6), TrainingThread()
        self.loaders = Loaders(self.budget)
        self.ops = OpEvents(self)
        self.recorder = Recorder(self.loaders.origins, self.ops, self.budget, self.thread)
        self.guards = Guards(self.ops)
        self.policy = Policy(settings, self.models, Agreement(reports.claims.board, self.readings))
        self.readings.may_lag = lambda: not self.policy.settings.sync and self.policy.settings.on_fault == "report"
        self.workshop = Workshop(self.models, self.recorder, self.guards, reports.ledger, settings.diagnosis_seconds)
        self.steps = Steps(self.workshop, self.readings, self.loaders, reports, self.policy, self.budget)
        self._explained: tuple[tuple[int, str], Incident | None] | None = None
        self.in_backward = self.in_update = self.in_compiled_call = False
        self.exposure = Exposure.NONE
        """Of the top-level call that is under way."""
        self.in_line_search = False
        """An optimizer is trying points that it may then reject."""
        self.adjust(settings)

    def adjust(self, settings: Settings) -> None:
        self.policy.settings = settings
        self.loaders.name_fields(None if settings.capture == "full" else Naming(settings.valid))

    @property
    def on_training_thread(self) -> bool:
        return get_ident() == self.thread.ident

    def claim_thread(self, claim: Claim) -> bool:
        """Whether the calling thread is watched, or is from now on. Only one is at a time."""
        thread = self.thread
        if get_ident() == thread.ident:
            thread.confirm(claim)
            return True
        with thread.lock:
            was_alive = thread.is_busy_elsewhere
            is_taken = thread.may_pass_on(claim) and not self.recorder.inside
            self.loaders.thread_computes(not is_taken and not self.recorder.inside)
            if is_taken:
                thread.take(claim)
        if is_taken and was_alive:
            with contained("following another thread"):
                self.steps.abandon()
                self.models.set_all_aside()
        return is_taken

    def refuse_repairs(self) -> None:
        """Wait for the guards' flags, and raise if a value had to be replaced."""
        with contained("checking the guards"):
            if self.steps.errors.pending:
                self.steps.settle(wait=True)
        self.raise_if_asked()

    def raise_if_asked(self) -> None:
        if self.policy.interruption and (error := self.policy.take_interruption()):
            self.recorder.has_unread_repairs = bool(self.steps.errors.pending)
            raise error

    def refuse_in_rerun(self, deed: str) -> None:
        if self.recorder.rerunning and self.on_training_thread:
            raise Abort(f"the step {deed} inside a module")

    def unrecorded(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        recorder = self.recorder
        if recorder.inside or get_ident() != self.thread.ident:
            return function(*args, **kwargs)
        recorder.enter()
        try:
            return function(*args, **kwargs)
        finally:
            recorder.leave()

    def aside(self, activity: str, work: Callable[..., object], *args: object) -> None:
        """Our own work, from a hook that may be anywhere."""
        with contained(activity):
            self.unrecorded(work, args, {})

    def failed(self, error: BaseException, step: LiveStep | None = None) -> Failure | None:
        with contained("noting an error"):
            if error is not self.policy.raised:
                tape = step.tape if step else self.recorder.tape
                step = step or self.steps.current or LiveStep(tape)
                return self.steps.errors.failed(error, step, tape, self.steps.boundaries.looks_like_training(step))
        return None

    def escaped(self, error: BaseException) -> Incident | None:
        """An exception has ended the run. Returns the incident that explains it, if one is still to be shown."""
        steps = self.steps
        if self._explained and self._explained[0] == (id(error), str(error)):
            return self._explained[1]
        failure = None if error is self.policy.raised else steps.errors.known(error) or self.failed(error)
        if failure is None:
            return None
        steps.settle_phase(failure.step)
        steps.close()
        steps.settle(wait=True)
        incident = steps.errors.escaped(failure)
        self._explained = (id(error), str(error)), None if self.policy.is_off(incident.rule) else incident
        return self._explained[1]

    def leaving_the_group(self, error: BaseException | None) -> None:
        """In a `finally`, this makes the other ranks fail, and their launcher then ends this one unheard."""
        if error and self.steps.errors.known(error):
            self.escaped(error)

    def finish(self, interrupted: bool) -> None:
        steps = self.steps
        self.recorder.wanted = False
        steps.close()
        steps.settle(wait=True)
        may_touch = not self.thread.is_busy_elsewhere
        if may_touch:
            steps.values.confirm_if_harmful()
        if not interrupted:
            steps.errors.run_ended(has_trained=steps.trained_last is not None)
        if may_touch and not interrupted:
            steps.values.confirm_as_final()
        if may_touch and steps.trained_last and not device.lost and not steps.values.cause:
            steps.state.scan_everything(steps.trained_last)
            steps.settle(wait=True)
        steps.send_late_metrics()
