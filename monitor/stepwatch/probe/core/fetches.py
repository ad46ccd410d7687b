"""A training thread asks a loader for a batch."""

from __future__ import annotations

import time
from typing import Any

import torch

from stepwatch.probe.capture.batches import FetchPlace
from stepwatch.probe.capture.tape import Tape
from stepwatch.probe.core.shared import Shared
from stepwatch.probe.core.steps import Steps
from stepwatch.probe.faults.exceptions import ExceptionDetector
from stepwatch.probe.runtime import sites, torch_compat
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.watchdog.progress_format import BETWEEN_PASSES, LOADING


class Fetches:
    def __init__(self, shared: Shared, steps: Steps, exceptions: ExceptionDetector, thread: int) -> None:
        self._shared, self._loaders, self._steps, self._tracker = shared, shared.loaders, steps, steps.tracker
        self._policy = steps.context.policy
        self._exceptions, self._thread = exceptions, thread

    def begin(self, iterator: Any) -> float:
        """Returns when the wait began."""
        tracker, loaders = self._tracker, self._loaders
        if self._policy.intervenes:
            self._policy.agreement.join(self._policy.settings.on_fault)
        tracker.fetch_begins()
        if loaders.in_shared_memory:
            loaders.free_shared_memory()
        if isinstance(iterator, torch_compat.WorkersIterator):
            iteration = loaders.follow(iterator)
            keys = iteration.requests.get(torch_compat.awaited_task(iterator))
            self._shared.progress.note(LOADING, tracker, iteration.dataset, keys)
        return time.perf_counter()

    def end(self, iterator: Any, value: object, site: Site | None, began: float) -> bool:
        """Returns whether the loose code that follows is to be recorded."""
        waited, injector, grad_enabled = time.perf_counter() - began, self._shared.injector, torch.is_grad_enabled()
        keys = injector.served_keys() if injector else None
        source = self._loaders.delivered(iterator, value, site, grad_enabled, self._tracker.steps, keys).source
        assert source
        if injector:
            injector.after_fetch()
        self._steps.fetched(source, waited)
        return grad_enabled and (source.feed.training_passes > 0 or not source.feed.evaluates)

    def are_for_evaluation(self) -> bool:
        """A guess, from what the trainer has said or from the models' mode."""
        if phase := self._tracker.told_phase:
            return phase == "eval"
        modules = [module for model in self._steps.context.models.in_use() if (module := model.module()) is not None]
        return bool(modules) and not any(module.training for module in modules)

    def exhausted(self) -> None:
        self._shared.progress.note(BETWEEN_PASSES, self._tracker)

    def failed(self, error: Exception, iterator: Any, site: Site | None, *, in_a_prefetcher: bool) -> None:
        if in_a_prefetcher and sites.is_of_the_workers(error, torch_compat.Loading.of(iterator).workers):
            # They have been ended under it, as at exit or by Ctrl-C.
            return
        batch = self._loaders.undelivered(iterator, FetchPlace(site, torch.is_grad_enabled()), self._tracker.steps)
        step = LiveStep(tape=Tape(), thread=self._thread, batches=[batch])
        if in_a_prefetcher:
            self._exceptions.note_in_a_prefetcher(error, step)
        else:
            self._exceptions.note(error, step, step.tape)
