"""The ways in which a Python process ends, and the error with which it does."""

from __future__ import annotations

import atexit
import functools
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any

from stepwatch.probe.lifecycle.watched_run import WatchedRun
from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.patches import Function, Patches

# They print a worker's error themselves, and never call sys.excepthook.
_PRINTERS_OF_ERRORS = ("multiprocessing.process", "torch.multiprocessing.spawn")


def install(patches: Patches, run: WatchedRun, close: Callable[[], None]) -> None:
    """`close` may be kept until the process ends, so it must not hold the run."""
    previous = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if run.is_watched:
            run.escaped(error)
            sites.hide_our_frames(error)
            if previous is sys.__excepthook__ and sys.version_info >= (3, 11):
                run.note_will_be_printed()
        previous(kind, error, trace)

    def thread_excepthook(original: Function, failure: threading.ExceptHookArgs, /) -> None:
        if error := failure.exc_value:
            sites.hide_our_frames(error)
        original(failure)
        if error:
            run.ended_a_thread(error)

    def at_exit() -> None:
        # Someone else's excepthook may have replaced ours. At a prompt, an old error did not end anything.
        error = getattr(sys, "last_value", None)
        if isinstance(error, BaseException) and not hasattr(sys, "ps1") and "pytest" not in sys.modules:
            run.escaped(error)
        close()

    patches.replace(sys, "excepthook", excepthook)
    patches.around(threading, "excepthook", thread_excepthook)
    atexit.register(at_exit)
    patches.on_removal(lambda: atexit.unregister(at_exit))
    if multiprocessing.parent_process() is not None:
        _install_in_a_child(patches, run, close)


def _install_in_a_child(patches: Patches, run: WatchedRun, close: Callable[[], None]) -> None:
    """A forked child of `multiprocessing` runs no atexit function either."""

    def printing(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(2).f_globals.get("__name__") in _PRINTERS_OF_ERRORS and (error := sys.exc_info()[1]):
            run.escaped(error, as_note=False)
        return original(*args, **kwargs)

    patches.around(traceback, "print_exc", printing)
    patches.around(traceback, "format_exc", printing)
    _call_at_exit(close, os.getpid())


@functools.cache
def _call_at_exit(close: Callable[[], None], pid: int) -> None:
    """Once in a process, since it cannot be taken back."""
    vars(threading)["_register_atexit"](close)
