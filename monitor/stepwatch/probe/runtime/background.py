"""Threads of our own inside the training process."""

from __future__ import annotations

import _thread
import contextlib
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator

running: set[int] = set()
"""Their identifiers, by which they are left out of the stacks of a stall."""
wanted_pauses: deque[tuple[threading.Event, threading.Event]] = deque(maxlen=8)
"""For each, that it has begun and that it is over."""
SECONDS_TO_A_PAUSE, LONGEST_PAUSE = 1, 0.1


@contextlib.contextmanager
def training_paused() -> Iterator[None]:
    """A new process holds the script's file locks for a moment, and HDF5 fails on a file that is locked."""
    wanted_pauses.append((begun := threading.Event(), over := threading.Event()))
    begun.wait(SECONDS_TO_A_PAUSE)
    try:
        yield
    finally:
        over.set()


def pause() -> None:
    """On a training thread, between two steps."""
    with contextlib.suppress(IndexError):
        begun, over = wanted_pauses.popleft()
        begun.set()
        over.wait(LONGEST_PAUSE)


class OwnThread:
    """Unknown to `threading`, since a script may join or count every thread there. It never keeps the process alive."""

    def __init__(self, work: Callable[..., object], *args: object) -> None:
        self._work, self._args = work, args
        self._has_started, self._ended = False, threading.Event()
        self.native_id: int | None = None

    def start(self) -> bool:
        """False where no thread is to be had: at a limit, or while Python 3.12 is exiting."""
        try:
            _thread.start_new_thread(self._run, ())
        except RuntimeError:
            return False
        self._has_started = True
        return True

    def is_alive(self) -> bool:
        return self._has_started and not self._ended.is_set()

    def join(self, seconds: float | None = None) -> None:
        if self._has_started:
            self._ended.wait(seconds)

    def _run(self) -> None:
        running.add(ident := threading.get_ident())
        self.native_id = threading.get_native_id()
        if "pydevd" in sys.modules:
            # PyCharm and VS Code would otherwise freeze it at a breakpoint, and the run would look dead.
            vars(threading.current_thread()).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
        try:
            self._work(*self._args)
        finally:
            running.discard(ident)
            self._ended.set()
