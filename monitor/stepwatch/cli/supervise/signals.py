"""Passes signals on to the script, so that it gets each one once, whether or not it was sent to the script as well."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType

# Any other that ended this process would have the script killed, though it may have a handler.
_FORWARDED = (
    *("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK"),
    *("SIGALRM", "SIGVTALRM", "SIGPROF", "SIGXCPU", "SIGABRT", "SIGPOLL", "SIGPWR"),
)
_ANSWER_SECONDS = 1


@contextlib.contextmanager
def forwarded(
    child: subprocess.Popen[bytes], command: Sequence[str], on_sigterm: Callable[[], None], is_tied: bool
) -> Iterator[None]:
    """`is_tied` says that the kernel ends the child with this process."""
    numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
    if sys.platform == "linux":
        numbers += range(signal.SIGRTMIN, signal.SIGRTMAX + 1)
    numbers = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]

    def forward(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTERM:
            on_sigterm()
        # A second one would cut the script's clean-up short, or have it save its checkpoint twice.
        with _blocked(numbers):
            if not _has_reached(child, sentinel, number):
                child.send_signal(number)

    with _blocked(numbers):
        sentinel = _start_sentinel(command, 0 if is_tied else child.pid)
        before = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if sentinel:
            # Before its input is closed, which it would take for this process's death.
            with sentinel:
                sentinel.kill()


@contextlib.contextmanager
def _blocked(numbers: Sequence[int]) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_sentinel(command: Sequence[str], to_kill: int) -> subprocess.Popen[bytes] | None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            # By a relative path, or `pkill -f stepwatch` would find it though it misses the script.
            return subprocess.Popen(
                [sys.executable, "-I", "-S", "signal_sentinel.py", str(to_kill), *command],
                cwd=Path(__file__).parent,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
    return None


def _has_reached(child: subprocess.Popen[bytes], sentinel: subprocess.Popen[bytes] | None, number: int) -> bool:
    """In doubt it has not: a signal that comes twice does less harm than one that never comes."""
    if sys.platform == "win32":
        # A console tells every process that is attached to it.
        return number != signal.SIGTERM
    with contextlib.suppress(OSError):
        answers = sentinel and sentinel.stdout
        if sentinel and sentinel.stdin and answers and not answers.closed and os.getpgid(child.pid) == os.getpgrp():
            sentinel.stdin.write(bytes([number]))
            if select.select([answers], [], [], _ANSWER_SECONDS)[0]:
                return answers.read(1) == b"\1"
            # Its late answer would be taken for that to the next question.
            answers.close()
    return False
