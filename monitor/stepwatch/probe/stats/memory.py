"""Host and GPU memory of this process."""

from __future__ import annotations

import contextlib
import functools
import mmap
import multiprocessing
import os
import sys
import time
import weakref
from typing import Any

import psutil
import torch

from stepwatch.probe.runtime.containment import device
from stepwatch.schema.records import Memory
from stepwatch.watchdog import cgroups

# Asking costs microseconds, and tens of them for a GPU, which shows on steps that take less than a millisecond.
FRESH_SECONDS = 0.02
WORKERS_TIME_BUDGET = 0.002
NO_WORKERS_SECONDS = 0.5


GRAPH_TOKEN = object()
"""It goes into the graph of each forward pass, so its count of references tells how many of those are alive."""
_TOKENS_OWN = sys.getrefcount(GRAPH_TOKEN)


def graphs_alive() -> int:
    return sys.getrefcount(GRAPH_TOKEN) - _TOKENS_OWN


class MemoryGauge:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._host_limit = cgroups.memory_limit(os.getpid())
        self.stale_at = self._workers_due = 0.0
        self._workers_bytes: int | None = None
        self._statm: int | None = None
        if sys.platform == "linux":
            # psutil opens and parses this file anew each time, at ten times the cost.
            with contextlib.suppress(OSError):
                self._statm = os.open("/proc/self/statm", os.O_RDONLY)
                weakref.finalize(self, os.close, self._statm).atexit = False

    def read(self) -> Memory:
        now = time.perf_counter()
        if now >= self._workers_due:
            self._read_workers(now)
        self.stale_at = now + FRESH_SECONDS
        memory = Memory(
            self._resident(), host_limit=self._host_limit, workers=self._workers_bytes, graphs=graphs_alive()
        )
        if _cuda_is_usable():
            _add_gpu(memory)
        return memory

    def _resident(self) -> int:
        if self._statm is None:
            return int(self._process.memory_info().rss)
        return int(os.pread(self._statm, 64, 0).split(None, 2)[1]) * mmap.PAGESIZE

    def _read_workers(self, now: float) -> None:
        """Only their private memory: what a forked worker shares with this process is counted already."""
        self._workers_bytes, workers = None, multiprocessing.active_children()
        for child in workers:
            with contextlib.suppress(psutil.Error):
                self._workers_bytes = (self._workers_bytes or 0) + psutil.Process(child.pid).memory_full_info().uss
        self._workers_due = now + ((time.perf_counter() - now) / WORKERS_TIME_BUDGET if workers else NO_WORKERS_SECONDS)


def gpus_in_use() -> list[str]:
    """The UUIDs of the GPUs on which this process holds memory. Only for the training thread."""
    if not _cuda_is_usable():
        return []
    used = [index for index in range(torch.cuda.device_count()) if _counters(index, "reserved_bytes")[0].get("peak")]
    used = used or [torch.cuda.current_device()]
    # Before torch 2.5 there is no UUID to be had.
    return [str(uuid) for index in used if (uuid := getattr(_properties(index), "uuid", None))]


def _cuda_is_usable() -> bool:
    # Asking must not be what starts CUDA.
    return torch.cuda.is_initialized() and not device.lost


def _add_gpu(memory: Memory) -> None:
    index = torch.cuda.current_device()
    allocated, reserved = _counters(index, "allocated_bytes", "reserved_bytes")
    memory.gpu_allocated, memory.gpu_peak = allocated.get("current"), allocated.get("peak")
    memory.gpu_reserved, memory.gpu_limit = reserved.get("current"), _properties(index).total_memory


def _counters(index: int, *names: str) -> list[dict[str, int]]:
    """The user's peak counters are never reset."""
    try:
        counters = torch.cuda.memory_stats_as_nested_dict(index)
    except RuntimeError:
        # An allocator of the user's own keeps none.
        counters = {}
    return [counters.get(name, {}).get("all", {}) for name in names]


@functools.cache
def _properties(index: int) -> Any:
    return torch.cuda.get_device_properties(index)
