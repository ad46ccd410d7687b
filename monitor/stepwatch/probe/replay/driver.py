"""Runs the script up to its training loop, swaps the snapshot in, judges that one step, and leaves."""

from __future__ import annotations

import atexit
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, NoReturn

import msgspec
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.explanation import say
from stepwatch.probe import internals, sites, trees
from stepwatch.probe.batches import Batch
from stepwatch.probe.containment import contained
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.hooks import Hooks
from stepwatch.probe.models import Model
from stepwatch.probe.probe import Args, Kwargs, Probe
from stepwatch.probe.replay import scan
from stepwatch.probe.replay.debugger import Breakpoint, interact
from stepwatch.probe.replay.serving import Waiter
from stepwatch.probe.replay.verdicts import Verdicts
from stepwatch.probe.reporter import Report
from stepwatch.probe.snapshot import nodes
from stepwatch.probe.snapshot.reading import Contents, overwrite
from stepwatch.probe.step import LiveStep
from stepwatch.records import Incident, ReplayOrder, ReplayResult, Step, to_json
from stepwatch.settings import Settings


def start_replay(order: str) -> None:
    probe = ReplayProbe(msgspec.json.decode(order, type=ReplayOrder))
    hooks = Hooks(probe, lambda: None)
    hooks.install()
    sys.excepthook = probe.excepthook
    atexit.register(probe.script_ended)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=hooks.remove)


class ReplayProbe(Probe):
    """It is its own reporter: the first fault in the replayed step, or that step's end, is the verdict."""

    def __init__(self, order: ReplayOrder) -> None:
        # "stop" has a bad gradient judged before a hand-written update can spread it.
        super().__init__(Settings(on_fault="stop"), self)
        self._order, self._contents = order, Contents(Path(order.snapshot))
        self._manifest = self._contents.manifest
        self._verdicts, self._waiter = Verdicts(self._manifest, order.refetch), Waiter(self._contents, order.refetch)
        self._breakpoint = Breakpoint(self._manifest.incident, self.models, self.recorder) if order.pdb else None
        self._served: list[Batch] = []
        self._iterator: Any = None
        self._served_keys: tuple[object] | None = None
        self._is_live = self._is_concluding = self._needs_random_state = False
        self._restored_step: LiveStep | None = None
        self._restored: set[int] = set()
        self._models_taken: set[int] = set()
        self._optimizers_taken: set[int] = set()
        self._loose_taken = 0

    # Swapping the snapshot in

    def fetch(self, next_batch: Callable[[Any], Any], iterator: Any) -> Any:
        if self._is_concluding:
            return next_batch(iterator)
        waiter, saved = self._waiter, self._waiter.saved_for(iterator)
        if saved is None:
            if self._manifest.incident.phase == "eval" and self.loaders.pass_of(iterator).feed.trains:
                # One training batch has shown what this loader is for. The fault lies after its epoch.
                raise StopIteration
            return super().fetch(next_batch, iterator)
        if waiter.must_load(saved) and not waiter.can_load(iterator, saved):
            self._conclude(self._verdicts.failed("the batch has to be loaded afresh, but its loader has no indices"))

        def serve(iterator: Any) -> Any:
            self._go_live()
            self._iterator = iterator if saved is self._manifest.batch else self._iterator
            value = (
                waiter.load(iterator, saved) if waiter.must_load(saved) else waiter.decode(saved, next_batch(iterator))
            )
            self._served_keys, self._needs_random_state = (waiter.keys(iterator, saved),), True
            return value

        return super().fetch(serve, iterator)

    def keep(self, iterator: Any, value: Any, keys: object) -> None:
        served, self._served_keys = self._served_keys, None
        batch = self.loaders.delivered(iterator, value, served[0] if served else keys)
        if served:
            self._served.append(batch)

    def after_fetch(self, seconds: float) -> None:
        if self._needs_random_state:
            self._needs_random_state = False
            self._contents.restore_random_state()
        super().after_fetch(seconds)

    def arguments_for(self, callee: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """With no loader, the snapshot holds what the model was called with."""
        manifest = self._manifest
        if manifest.from_loader or self._is_live or not isinstance(callee, nn.Module) or not manifest.batch.content:
            return args, kwargs
        given = [*args, *kwargs.values()]
        saved = nodes.decode(manifest.batch.content, self._contents.batches, self.as_one_value(args, kwargs))
        values = (
            list(saved.values())
            if kwargs and isinstance(saved, dict)
            else list(saved)
            if type(saved) is tuple
            else [saved]
        )
        fits = [(t.dim(), t.dtype) for t in trees.tensors_in(values)] == [
            (t.dim(), t.dtype) for t in trees.tensors_in(given)
        ]
        in_phase = torch.is_grad_enabled() == (manifest.incident.phase == "train")
        if not (fits and in_phase and len(values) == len(given) and next(callee.parameters(), None) is not None):
            return args, kwargs
        self._go_live()
        self._contents.restore_random_state()
        return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))

    def before_model(self, model: Model, step: LiveStep) -> None:
        module = model.module()
        if (
            module is not None
            and self._is_due(module, step)
            and not self._contents.restore_model(module, self._models_taken)
        ):
            self._verdicts.doubts.append(f"the snapshot has no weights that fit {model.name}")

    def before_loose_call(self, tensors: list[Tensor]) -> None:
        super().before_loose_call(tensors)
        owned = {id(parameter) for model in self.models for parameter in model.parameters}
        for tensor in (t for t in tensors if t.requires_grad and t.is_leaf and id(t) not in owned):
            if self.steps.current and self._is_due(tensor, self.steps.current):
                saved = self._contents.state.get(f"loose.{self._loose_taken}")
                if saved is not None and saved.shape == tensor.shape:
                    overwrite(tensor, saved)
                    self._loose_taken += 1

    def before_update(self, optimizer: Optimizer) -> None:
        if self.steps.trained_last and self._is_due(optimizer, self.steps.trained_last):
            self._contents.restore_optimizer(optimizer, self._optimizers_taken)
        super().before_update(optimizer)

    def _is_due(self, owner: object, step: LiveStep) -> bool:
        """Once for each owner of state in a step. A prefetcher runs a step on real data before the one that counts."""
        if not self._is_live or self._manifest.weights == "left-out":
            return False
        if step is not self._restored_step:
            self._restored_step, self._loose_taken = step, 0
            for done in (self._restored, self._models_taken, self._optimizers_taken):
                done.clear()
        is_new = id(owner) not in self._restored
        self._restored.add(id(owner))
        return is_new

    def _go_live(self) -> None:
        if self._is_live:
            return
        self._is_live = True
        if self._breakpoint:
            self._breakpoint.__enter__()
        # An error is judged as it reaches the loop, before any `except` or `finally` of the script's can run.
        sys.settrace(lambda frame, event, argument: None)
        frame: FrameType | None = sys._getframe()
        while frame:
            if not sites.is_ours(frame.f_code.co_filename):
                frame.f_trace, frame.f_trace_lines = self._trace, False
            frame = frame.f_back

    # Reaching a verdict

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        error = argument[1] if event == "exception" else None
        if isinstance(error, Exception) and (self.steps.errors.known(error) or self._verdicts.is_expected(error)):
            error.__traceback__ = argument[2]
            if self._breakpoint and not self._breakpoint.was_hit:
                self._breakpoint.was_hit = True
                interact(next((f for f, _ in sites.frames_of(error) if sites.is_users(f.f_code.co_filename)), frame))
            self.aside("judging the error", self.escaped, error)
        return self._trace

    def excepthook(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        sites.hide_our_frames(error)
        traceback.print_exception(error)
        if self._is_live and isinstance(error, Exception):
            self.aside("judging the error", self.escaped, error)
        self._conclude(self._verdicts.failed(f"the script ended with {kind.__name__} before it reached the step"))

    def script_ended(self) -> None:
        if self._is_live:
            self.aside("judging the step", lambda: self.finish(interrupted=False))
        self._conclude(
            self._verdicts.passed()
            if self._is_live
            else self._verdicts.failed("the script ended without reaching the step")
        )

    def step(self, record: Step, batch: Batch | None) -> None:
        is_replayed = batch in self._served if self._manifest.from_loader else self._is_live
        if is_replayed and not self.steps.errors.has_failure:
            self.steps.values.confirm_suspect()
            self._conclude(self._verdicts.passed())

    def fault(self, report: Report) -> Incident:
        if not self._is_live:
            self._conclude(
                self._verdicts.failed(f"the script failed before it reached the step: {report.finding.summary}")
            )
        self._conclude(self._verdicts.found(report.finding, report.symptom), report.finding)

    def repeat(self, incident: Incident) -> None:
        """The first fault ends a replay."""

    def _conclude(self, result: ReplayResult, finding: Finding | None = None) -> NoReturn:
        self._is_concluding = True
        self.recorder.enter()
        if self._order.scan:
            with contained("scanning the dataset"), internals.without_dispatch_modes():
                self._scan(result, finding)
        Path(self._order.result_file).write_bytes(to_json(result))
        for child in multiprocessing.active_children():
            child.kill()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(0)

    def _scan(self, result: ReplayResult, finding: Finding | None) -> None:
        saved = self._manifest.batch
        if self._iterator is None or not self._waiter.can_load(self._iterator, saved):
            say("stepwatch: cannot scan: the step has no loader with indices")
        elif self._manifest.defect:
            result.scan = scan.scan(self._iterator, saved.size or 1, scan.by_values(self._manifest.defect))
        elif finding and finding.trial and finding.batch:
            result.scan = scan.scan(self._iterator, saved.size or 1, scan.by_running(finding.trial, finding.batch))
        else:
            say("stepwatch: cannot scan: the step did not fail in a way that a sample explains")
