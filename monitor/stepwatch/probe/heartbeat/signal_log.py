"""Has signals leave a trace in the status directory, and leaves what they then do as it was.

No Python handler is installed: it would not run while the main thread is stuck in C, and frameworks look for one.
Whatever the script uses itself, before or after, is left to it.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import threading
import weakref
from pathlib import Path

from stepwatch.probe.runtime.patches import Patches
from stepwatch.watchdog.status_dir import StatusDir

# Written in advance, so that a full disk cannot make Python complain at a signal.
_HANDLED_BYTES = 4096


class _Target:
    """A file for faulthandler, which holds the only reference to it and drops that when it is given another."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor

    def flush(self) -> None:
        pass


class SignalLog:
    def __init__(self, directory: StatusDir) -> None:
        self._directory = directory
        self._files: dict[Path, int] = {}
        self._crash: weakref.ref[_Target] | None = None
        self._signals: dict[int, tuple[weakref.ref[_Target], int]] = {}
        self._wakeup: int | None = None
        self._patches = Patches()

    @property
    def dumps_on_request(self) -> bool:
        return sys.platform != "win32" and self._is_ours(signal.SIGURG)

    def install(self) -> None:
        if not faulthandler.is_enabled():
            target = self._target(self._directory.crash_file)
            faulthandler.enable(target)
            self._crash = weakref.ref(target)
        if sys.platform != "win32":
            self._listen_to_handlers()
            self.renew()
            # What `signal.signal` calls, by whichever name the script has imported it.
            self._patches.after(sys.modules["_signal"], "signal", self._handler_set)

    def _handler_set(self, *args: object) -> None:
        with contextlib.suppress(OSError):
            self.renew()

    def renew(self) -> None:
        """A framework puts the default action back when it has done with a signal.

        Only the main thread can install a handler, so only there can none appear between the look and the change.
        """
        if sys.platform == "win32" or (self._signals and threading.current_thread() is not threading.main_thread()):
            return
        directory = self._directory
        files = {
            signal.SIGTERM: directory.sigterm_file,
            signal.SIGHUP: directory.sighup_file,
            signal.SIGURG: directory.dump_file,
        }
        for number, path in files.items():
            if _handler(number) == signal.SIG_DFL:
                target, is_request = self._target(path), number == signal.SIGURG
                if number in self._signals:
                    faulthandler.unregister(number)
                # Chained to the default action, the process dies of the signal as it would have.
                faulthandler.register(number, target, all_threads=is_request, chain=not is_request)
                self._signals[number] = (weakref.ref(target), _handler(number))

    def remove(self) -> None:
        self._patches.remove()
        if self._crash and self._crash():
            faulthandler.disable()
        if sys.platform != "win32":
            for number in filter(self._is_ours, self._signals):
                faulthandler.unregister(number)
        # A handler that has been covered by another may be uncovered again, and needs its file then.
        in_use = {target.fileno() for reference, _ in self._signals.values() if (target := reference())}
        if self._wakeup is not None and not _replace_wakeup(self._wakeup, -1):
            in_use.add(self._wakeup)
        for descriptor in set(self._files.values()) - in_use:
            with contextlib.suppress(OSError):
                os.close(descriptor)
        self._files, self._signals, self._crash, self._wakeup = {}, {}, None, None

    def _listen_to_handlers(self) -> None:
        """Python writes the number of every signal that has a Python handler to its wakeup file."""
        descriptor = self._open(self._directory.handled_file)
        os.pwrite(descriptor, bytes(_HANDLED_BYTES), 0)
        os.set_blocking(descriptor, False)
        if _replace_wakeup(-1, descriptor):
            self._wakeup = descriptor

    def _is_ours(self, number: int) -> bool:
        target, handler = self._signals.get(number, (None, None))
        return bool(target and target()) and _handler(number) == handler

    def _target(self, path: Path) -> _Target:
        return _Target(self._open(path))

    def _open(self, path: Path) -> int:
        if path not in self._files:
            self._files[path] = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        return self._files[path]


def _replace_wakeup(expected: int, descriptor: int) -> bool:
    """False if this is not the main thread, which alone may. Someone else's file is put back."""
    try:
        if (found := signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)) != expected:
            signal.set_wakeup_fd(found)
    except (ValueError, OSError):
        return False
    return True


def _handler(number: int) -> int:
    """The address that the kernel calls. `signal.getsignal` knows only what Python has installed."""
    return int(_get_handler(number) or 0)


_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
