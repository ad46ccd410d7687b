"""Sets up the allocator and the collector of a process that makes and drops steps for months."""

from __future__ import annotations

import ctypes
import functools
import gc
import sys

_M_ARENA_MAX = -8


def share_one_arena() -> None:
    """Call it before any thread starts. Otherwise glibc keeps, for each thread, the most that it has ever needed."""
    if glibc := _glibc():
        glibc.mallopt(_M_ARENA_MAX, 1)


def give_back() -> None:
    """By itself, glibc returns only what lies free at the heap's end."""
    if glibc := _glibc():
        glibc.malloc_trim(ctypes.c_size_t(0))


def collect_rarely() -> None:
    """Steps hold no cycles, and are made in such numbers that looking for some would take a tenth of the time."""
    gc.freeze()
    gc.set_threshold(50_000)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    return library if hasattr(library, "malloc_trim") else None
