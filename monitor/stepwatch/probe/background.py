"""Threads of our own inside the training process."""

from __future__ import annotations

import threading
from collections.abc import Callable


def own_thread(purpose: str, work: Callable[..., object], *args: object) -> threading.Thread:
    """Not started yet. It never keeps the process alive, and is left out of the stacks of a stall."""
    thread = threading.Thread(target=work, args=args, name=f"stepwatch-{purpose}", daemon=True)
    # PyCharm and VS Code would otherwise freeze it at a breakpoint, and the run would look dead.
    vars(thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
    return thread
