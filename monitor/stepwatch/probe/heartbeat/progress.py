"""Notes what a training thread is about to do, and with which samples, in case it never comes back."""

from __future__ import annotations

import io
from array import array
from collections.abc import Callable
from threading import get_ident
from time import time
from typing import Any

import numpy as np
from torch import Tensor

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.capture.datasets import Reference
from stepwatch.probe.loop.tracker import Progress, Tracker
from stepwatch.schema.vitals import MOST_SAMPLES
from stepwatch.watchdog.progress_format import COMPUTING, HEADER, LOADING, NO_EPOCH
from stepwatch.watchdog.status_dir import overwrite

REPEAT_SECONDS = 0.25
LOOK_SECONDS = 2
_WHOLE, _SEQUENCES = (int, np.integer), (list, tuple, np.ndarray)
_pack = HEADER.pack


class ProgressMarker:
    """It does nothing until it is given somewhere to write. Of several training threads it shows the latest."""

    def __init__(self) -> None:
        self.mark = b""
        self.thread = get_ident()
        self._file: io.FileIO | None = None
        self._look_around: Callable[[], None] = lambda: None
        self._shows_samples = True
        self._memory = self._backwards = self._look_at = 0
        self._written_at = self._looked_at = 0.0
        self._packed: tuple[object, bytes] = (None, b"")
        self._computing: tuple[int, bool, object] | None = None

    def attach(self, file: io.FileIO, look_around: Callable[[], None]) -> None:
        """`look_around` is called now and then, on the training thread, as a backward pass begins."""
        self._file, self._look_around, self.mark = file, look_around, b""
        self._backwards = self._look_at = 0

    def detach(self) -> None:
        self._file, self._look_around = None, lambda: None

    def show_samples(self, shows: bool) -> None:
        self._shows_samples, self._packed = shows, (None, b"")

    def note_memory(self, nbytes: int | None) -> None:
        self._memory = nbytes or 0

    def computing(self, tracker: Tracker[Any, Any], step: Progress[Batch], trains: bool, is_backward: bool) -> None:
        batch = step.batches[0] if step.batches else None
        what = (tracker.steps + (trains and not step.phase), trains, batch and batch.serial)
        if what != self._computing or not 0 <= time() - self._written_at <= REPEAT_SECONDS:
            self.note(COMPUTING, tracker, batch.origin.dataset if batch else None, batch and batch.keys, step, trains)
            self._computing = what
        if is_backward and self._file:
            self._backwards += 1
            if self._backwards > self._look_at or not 0 <= self._written_at - self._looked_at <= LOOK_SECONDS:
                self._look_at, self._looked_at, self.thread = 2 * self._backwards - 1, self._written_at, get_ident()
                self._look_around()

    def note(
        self,
        stage: int,
        tracker: Tracker[Any, Any],
        dataset: Reference | None = None,
        keys: Any = None,
        step: Progress[Batch] | None = None,
        trains: bool = True,
    ) -> None:
        self._computing = None
        if (file := self._file) is None:
            return
        if keys is not self._packed[0] or stage == LOADING:
            self._packed = keys, _indices(dataset, keys) if self._shows_samples else b""
        number, update, mid_pass = tracker.steps, tracker.updates, stage == LOADING
        if step:
            # A step is counted once its phase is settled.
            number, update = (number, step.update or 0) if step.phase else (number + trains, update + trains)
            mid_pass = bool(step.batches and step.batches[0].batches_left)
        now = self._written_at = time()
        update, epoch = update if tracker.sees_updates else 0, NO_EPOCH if tracker.epoch is None else tracker.epoch
        samples = self._packed[1]
        self.mark = _pack(now, number, update, epoch, self._memory, stage, not trains, mid_pass, len(samples)) + samples
        try:  # noqa: SIM105 - this runs on every step
            overwrite(file.fileno(), self.mark, 0)
        except (OSError, ValueError):
            pass


def _indices(dataset: Reference | None, keys: Any) -> bytes:
    """The indices beneath any Subsets. Unlike `Batch.indices` it runs no Python for each sample, and gives up early."""
    if type(keys) is not list:
        keys = [keys] if isinstance(keys, _WHOLE) else keys if isinstance(keys, _SEQUENCES) else ()
    try:
        keys = keys[:MOST_SAMPLES]
        # Tensors would pass for integers too, at a price.
        if not isinstance(keys[0], _WHOLE):
            return b""
        for chosen in dataset.subsets if dataset else ():
            chosen = chosen.numpy() if isinstance(chosen, Tensor) else chosen
            keys = chosen[list(keys)].tolist() if isinstance(chosen, np.ndarray) else [*map(chosen.__getitem__, keys)]
        return array("q", keys).tobytes()
    except (TypeError, LookupError, OverflowError):
        return b""
