"""Tells one process from another, and whether it lives, however the clock is set."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import socket
import sys
from pathlib import Path
from typing import Literal

import psutil


def host() -> str:
    """Tells this machine from others that share a home. A Mac's own name changes with the network that it is on."""
    if sys.platform == "darwin":
        identity, no_time_limit = ctypes.create_string_buffer(16), (ctypes.c_long * 2)()
        if ctypes.CDLL(None).gethostuuid(identity, no_time_limit) == 0:
            return f"mac-{hashlib.sha256(identity.raw).hexdigest()[:12]}"
    return socket.gethostname()


@functools.cache
def place() -> str:
    """The same for processes whose ids mean the same. A container or a reboot changes it, though not the host name."""
    try:
        facts = Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/pid").readlink())
    except OSError:
        facts = host()
    return hashlib.sha256(facts.encode()).hexdigest()[:12]


def birth(pid: int) -> float:
    """Tells a process from a later one with the same id."""
    return _look_up(pid)[0]


def state(pid: int, born: float) -> Literal["running", "stopped", "gone"]:
    try:
        found, status = _look_up(pid)
    except (FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
        return "gone"
    if abs(found - born) > 1 or status in ("Z", "X", psutil.STATUS_ZOMBIE):
        return "gone"
    return "stopped" if status in ("T", "t", psutil.STATUS_STOPPED) else "running"


def _look_up(pid: int) -> tuple[float, str]:
    if sys.platform == "linux":
        # In ticks since boot: psutil's start time moves whenever the clock is set.
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        if not fields:
            raise ProcessLookupError(pid)
        return float(fields[19]), fields[0].decode()
    process = psutil.Process(pid)
    return process.create_time(), process.status()
