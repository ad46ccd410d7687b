"""Gives each training thread a probe of its own, so that none reads another's tensors."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from stepwatch.probe.core.probe import Probe
from stepwatch.probe.core.shared import Shared
from stepwatch.probe.guards.kernels import KERNELS
from stepwatch.probe.hooks.function_mode import FunctionMode
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.containment import contained
from stepwatch.settings import Settings


class _Here(threading.local):
    probe: Probe | None = None


@dataclass
class _Seat:
    probe: Probe
    thread: threading.Thread


class Threads:
    def __init__(self, shared: Shared, steps: int = 0, job: int = 0) -> None:
        """The first thread counts on from `steps`."""
        self.shared, self.here = shared, _Here()
        self._seats: list[_Seat] = []
        self._lock, self._job, self.is_closed = threading.RLock(), job, True
        self._admits = True
        self._first = self._new_probe(0, job)
        self._first.tracker.resume(steps)

    def start(self) -> None:
        """The calling thread is watched from now. Others are once they train."""
        self.is_closed = False
        self._seat(self._first)

    @property
    def probes(self) -> list[Probe]:
        return [seat.probe for seat in self._seats] or [self._first]

    @property
    def steps(self) -> int:
        return max(probe.tracker.steps for probe in self.probes)

    def adjust(self, settings: Settings) -> None:
        self.shared.adjust(settings)
        for probe in self.probes:
            probe.adjust(settings)

    def claim(self) -> Probe | None:
        """For a thread that shows that it trains."""
        if self.here.probe is None and not torch_compat.in_backward():
            with contained("following another thread"), self._lock:
                if self._admits and not self.is_closed:
                    self._take_a_seat()
        return self.here.probe

    def claim_for(self, module: nn.Module) -> Probe | None:
        """A thread may call modules only to transform data, or as one of DataParallel's."""
        with contained("following another thread"):
            if not self.is_closed and (first := next(module.parameters(), None)) is not None:
                if torch.is_grad_enabled() and module.training and first.requires_grad:
                    return self.claim()
                self.shared.loaders.this_thread.fetcher.note_training()
        return None

    def main(self) -> Probe:
        """The calling thread's, unless only others have trained: then that of the one that got furthest."""
        own = self.here.probe
        if own and (own.tracker.steps or own.tracker.current or own.exceptions.failure):
            return own
        return max([own or self._first, *self.probes], key=lambda probe: probe.tracker.steps)

    def that_met(self, error: BaseException) -> Probe | None:
        return next((probe for probe in self.probes if probe.exceptions.known(error)), None)

    def aside(self, activity: str, work: Callable[..., object], *args: object) -> None:
        """Our own work, on a thread that may have no probe."""
        if own := self.here.probe:
            own.aside(activity, work, *args)
        else:
            with contained(activity):
                work(*args)

    def consumer(self) -> Probe | None:
        """The one for which a thread without a probe may be fetching."""
        living = [seat.probe for seat in self._seats if seat.thread.is_alive()]
        busy = [probe for probe in living if probe.tracker.steps or probe.tracker.current] or living[-1:]
        return busy[0] if len(busy) == 1 else None

    def is_idle(self, probe: Probe) -> bool:
        """Whether the calling thread may work with it."""
        return probe is self.here.probe or not any(s.probe is probe and s.thread.is_alive() for s in self._seats)

    def others_train(self) -> bool:
        return any(seat.probe.tracker.current and not self.is_idle(seat.probe) for seat in self._seats)

    def begin_job(self) -> None:
        """For the calling thread alone, while others train on."""
        if old := self.here.probe:
            old.aside("ending a job", lambda: old.finish(interrupted=False, may_touch_models=True))
            old.state.close()
            self.shared.reports.buffer.forget(old.thread)
            with self._lock:
                self._seats = [seat for seat in self._seats if seat.probe is not old]
                new = self._seat(self._new_probe(old.thread, old.models.job + 1))
                new.tracker.resume(old.tracker.steps, old.tracker.updates)

    def work_with(self, probe: Probe, activity: str, work: Callable[[], object]) -> None:
        """At the end of a job. If the probe is another thread's, no thread but the calling one is watched from now."""
        self.aside(activity, work if probe is self.here.probe else lambda: self._take_over(probe, work))

    def close(self) -> None:
        """It takes no lock, since a forked child calls it too."""
        self.is_closed, self.here = True, _Here()
        for probe in self.probes:
            probe.state.close()

    def _take_over(self, probe: Probe, work: Callable[[], object]) -> None:
        own, self._admits, self.here = self.here.probe, False, _Here()
        KERNELS.use_nowhere()
        probe.state.close()
        self._use(probe)
        try:
            work()
        finally:
            self._use(own or probe)

    def _take_a_seat(self) -> None:
        """A thread carries on from one that has ended, as where each epoch gets a new one."""
        loaders = self.shared.loaders
        fetcher = loaders.this_thread.fetcher
        fetcher.note_training()
        if seat := next((s for s in self._seats if not s.thread.is_alive() and not s.probe.exceptions.failure), None):
            self._seats.remove(seat)
            probe = seat.probe
            probe.state.move_to_this_thread()
            probe.aside("following another thread", probe.tracker.close)
            probe.steps.queue.move_to(fetcher)
            # Its models may have gone to yet another thread.
            probe.models.set_all_aside()
        else:
            probe = self._new_probe(len(self._seats), self._job)
            if not self.others_train():
                probe.tracker.resume(self.steps, max(each.tracker.updates for each in self.probes))
        self._seat(probe)
        for source in loaders.passes_of(fetcher):
            if source.waiting:
                probe.tracker.fetched(source)

    def _new_probe(self, number: int, job: int) -> Probe:
        return FunctionMode(self.shared, number, job).probe

    def _seat(self, probe: Probe) -> Probe:
        self._seats = [*self._seats, _Seat(probe, threading.current_thread())]
        self._use(probe)
        return probe

    def _use(self, probe: Probe) -> None:
        self.here.probe = probe
        KERNELS.use_on_this_thread(probe.guards)
