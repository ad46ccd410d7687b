"""Notes what the training thread is about to do, and with which samples, in case it never comes back."""

from __future__ import annotations

import threading
import time
from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from stepwatch.probe.capture.datasets import Reference
from stepwatch.schema.vitals import MOST_SAMPLES
from stepwatch.watchdog.progress_format import BETWEEN_PASSES, COMPUTING, HEADER, LOADING, NO_EPOCH

if TYPE_CHECKING:
    from stepwatch.probe.step.live_step import LiveStep
    from stepwatch.probe.step.probe import Probe

REPEAT_SECONDS = 0.25
LOOK_SECONDS = 2
_WHOLE, _SEQUENCES = (int, np.integer), (list, tuple, np.ndarray)


class Whereabouts:
    """Does nothing until it is given somewhere to write."""

    def __init__(self) -> None:
        self._probe: Probe | None = None
        self._write: Callable[[bytes], None] = lambda mark: None
        self._look_around: Callable[[], None] = lambda: None
        self._backwards = self._look_at = 0
        self._looked_at = 0.0
        self._keys: object = None
        self._samples = b""
        self._computing: tuple[int, bool, object] | None = None
        self._written_at = 0.0

    def attach(self, probe: Probe, write: Callable[[bytes], None], look_around: Callable[[], None]) -> None:
        self._probe, self._write, self._look_around = probe, write, look_around
        self._backwards = self._look_at = 0

    def detach(self) -> None:
        self._probe = None

    def loading(self, dataset: Reference | None, keys: object) -> None:
        if (probe := self._probe) and threading.get_ident() == probe.thread.ident:
            self._mark(probe, LOADING, probe.steps.boundaries.steps, False, True, self._packed(probe, dataset, keys))

    def between_passes(self) -> None:
        if (probe := self._probe) and threading.get_ident() == probe.thread.ident:
            self._mark(probe, BETWEEN_PASSES, probe.steps.boundaries.steps, False, False, b"")

    def computing(self, step: LiveStep) -> None:
        if not (probe := self._probe):
            return
        boundaries, batch = probe.steps.boundaries, step.batches[0] if step.batches else None
        trains = boundaries.looks_like_training(step)
        number = step.number if step.phase else boundaries.steps + trains
        what = (number, trains, batch and batch.serial)
        if what != self._computing or abs(time.time() - self._written_at) > REPEAT_SECONDS:
            samples = self._packed(probe, batch.source.dataset, batch.keys) if batch and batch.source else b""
            self._mark(probe, COMPUTING, number, not trains, bool(batch and batch.batches_left), samples)
            self._computing = what
        if step.phase == "train" and not step.backwards:
            self._backwards += 1
            if self._backwards > self._look_at or abs(self._written_at - self._looked_at) > LOOK_SECONDS:
                self._look_at, self._looked_at = 2 * self._backwards - 1, self._written_at
                self._look_around()

    def _mark(self, probe: Probe, stage: int, number: int, evaluating: bool, mid_pass: bool, samples: bytes) -> None:
        now = self._written_at = time.time()
        epoch, trained = probe.steps.boundaries.epoch, probe.steps.trained_last
        memory = (trained.memory.host or 0) if trained and trained.memory else 0
        header = HEADER.pack(
            now, number, NO_EPOCH if epoch is None else epoch, memory, stage, evaluating, mid_pass, len(samples)
        )
        self._computing = None
        self._write(header + samples)

    def _packed(self, probe: Probe, dataset: Reference | None, keys: object) -> bytes:
        if probe.policy.settings.capture == "none":
            return b""
        if keys is not self._keys:
            self._keys, self._samples = keys, _indices(dataset, keys)
        return self._samples


def _indices(dataset: Reference | None, keys: Any) -> bytes:
    """The indices beneath any Subsets. Unlike `Batch.indices` it runs no Python for each sample, and gives up early."""
    if isinstance(keys, _WHOLE):
        keys = [keys]
    if not isinstance(keys, _SEQUENCES):
        return b""
    try:
        keys = keys[:MOST_SAMPLES]
        # Tensors would pass for integers too, at a price.
        if not isinstance(keys[0], _WHOLE):
            return b""
        for chosen in dataset.subsets if dataset else ():
            if isinstance(chosen, Tensor):
                chosen = chosen.numpy()
            keys = chosen[list(keys)].tolist() if isinstance(chosen, np.ndarray) else [*map(chosen.__getitem__, keys)]
        return array("q", keys).tobytes()
    except (TypeError, LookupError, OverflowError):
        return b""
