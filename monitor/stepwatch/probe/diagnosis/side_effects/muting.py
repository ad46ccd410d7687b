"""Keeps code that we run again from printing, logging or changing files. Other threads carry on as they were."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

from stepwatch.probe.diagnosis.side_effects.file_changes import discarding_writes
from stepwatch.probe.diagnosis.side_effects.swapping import swapped, swapped_here


@contextlib.contextmanager
def muted() -> Iterator[list[str]]:
    """Gives the names of the files whose writing or deletion has been discarded."""
    with (
        warnings.catch_warnings(),
        swapped(sys, "stdout", _MutedHere(sys.stdout)),
        swapped(sys, "stderr", _MutedHere(sys.stderr)),
        swapped_here([(logging.Logger, "handle", lambda *_: None)]),
        discarding_writes() as discarded,
    ):
        warnings.simplefilter("ignore")
        yield discarded


class _MutedHere:
    def __init__(self, stream: TextIO) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
