"""What becomes of the things that a framework's adapter tells. The interfaces are in `frameworks/base.py`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, SupportsFloat

from torch import nn
from torch.optim import Optimizer

from stepwatch.home import identity
from stepwatch.probe.diagnosis.explain.allocation import is_out_of_memory
from stepwatch.probe.frameworks.base import Host
from stepwatch.probe.lifecycle.run_owner import RunOwner
from stepwatch.probe.lifecycle.watched_run import WatchedRun
from stepwatch.probe.runtime.patches import Function, Patches
from stepwatch.schema.records import Incident, Phase


def new_host(run: WatchedRun, owner: RunOwner) -> Host:
    patches = Patches(lambda: run.probe.claim_thread())
    return Host(_Training(run, owner), _Checkpoints(run), _Tasks(run, owner), patches)


class _Training:
    def __init__(self, run: WatchedRun, owner: RunOwner) -> None:
        self._run, self._owner = run, owner
        self._model: weakref.ref[nn.Module] | None = None

    def will_train(self, model: nn.Module) -> None:
        # After an error, the script is trying again.
        if self._model and self._model() is not model and not self._run.probe.has_failure:
            self._run.next_job()
        self._model = weakref.ref(model)

    def register(self, part: nn.Module | Optimizer) -> None:
        self._run.probe.register(part)

    def describe(self, group: str, settings: object) -> None:
        self._run.recorder.script.note(group, settings)

    def set_phase(self, phase: Phase | None, epoch: int | None) -> None:
        self._run.probe.set_phase(phase, epoch)

    def set_updates(self, updates: int) -> None:
        self._run.probe.set_updates(updates)

    def set_loss_divisor(self, divisor: int) -> None:
        self._run.probe.set_loss_divisor(divisor)

    def set_loss_scale(self, loss: object, scale: SupportsFloat | None) -> None:
        self._run.probe.set_loss_scale(loss, scale)

    def set_learning_rate(self, rate: SupportsFloat | None) -> None:
        self._run.probe.set_learning_rate(rate)

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        self._run.log(metrics, complain=False)

    def log_findings_with(self, logger: Callable[[Incident], None]) -> None:
        self._run.log_findings_with(logger)

    def failed(self, trainer: object, error: BaseException, *, in_a_batch: bool) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._run.escaped(error)
        elif in_a_batch and isinstance(error, Exception) and type(error).__name__ != "TrialPruned":
            self._run.probe.note_error(error)
        # The run stays open to see whether the error escapes, and for another try with smaller batches.
        if self._owner.is_trainer(trainer) and not is_out_of_memory(error):
            self._run.mark_spent()

    def ended(self, trainer: object) -> None:
        self.set_phase(None, None)
        self.set_loss_divisor(1)
        if self._owner.is_trainer(trainer):
            self._owner.end_run()

    def paused(self) -> AbstractContextManager[None]:
        return self._run.paused()

    def unrecorded(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        return self._run.probe.unrecorded(function, *args, **kwargs)


class _Checkpoints:
    def __init__(self, run: WatchedRun) -> None:
        self._run = run

    def saved(self, path: object, position: int) -> None:
        identity.note_checkpoint(self._run.home, str(path), position, self._run.checkpoint())
        self._run.checkpoint_saved(path)

    def resumed(self, path: object | None, position: int, batches: int) -> None:
        known = None if path is None else identity.checkpoint_at(self._run.home, str(path), position)
        self._run.resume(known, known.steps if known else batches)


class _Tasks:
    def __init__(self, run: WatchedRun, owner: RunOwner) -> None:
        self._run, self._owner = run, owner
        self._steps_before_the_cell = 0

    def next_task(self, *, is_new_run: bool) -> None:
        if is_new_run:
            self._run.next_run()
        else:
            self._run.next_job()

    def task_ended(self, error: BaseException | None) -> None:
        if error is not None:
            self._run.escaped(error, as_note=False)
        self._owner.end_run()

    def cell_ended(self, error: BaseException | None) -> None:
        run = self._run
        has_trained = run.probe.steps > self._steps_before_the_cell
        # A typing mistake in a cell that draws a plot is nothing to report.
        if error and (has_trained or run.probe.has_seen(error)):
            self.task_ended(error)
            if not self._owner.is_a_trainer:
                run.next_run()
        else:
            run.probe.end_step()
            if has_trained:
                run.mark_spent()
        self._steps_before_the_cell = run.probe.steps
