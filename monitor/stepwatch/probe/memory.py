"""Host and GPU memory of this process."""

from __future__ import annotations

import contextlib
import multiprocessing
import time
from pathlib import Path

import psutil
import torch

from stepwatch.probe.containment import device
from stepwatch.probe.graph import HeldGraph
from stepwatch.records import Memory

# Asking costs tens of microseconds, which shows on steps that take less than a millisecond.
FRESH_SECONDS = 0.02
WORKERS_TIME_BUDGET = 0.003


class MemoryGauge:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._latest, self._host_limit = Memory(), _host_limit()
        self._read_at = self._workers_due = -FRESH_SECONDS
        self._workers_bytes: int | None = None

    def read(self) -> Memory:
        now = time.perf_counter()
        if now - self._read_at >= FRESH_SECONDS:
            self._read_at, self._latest = now, Memory(self._process.memory_info().rss, host_limit=self._host_limit)
            self._latest.workers, self._latest.graphs = self._workers(now), HeldGraph.count
            _add_gpu(self._latest)
        return self._latest

    def _workers(self, now: float) -> int | None:
        """Only their private memory: what a forked worker shares with this process is counted already."""
        if now >= self._workers_due:
            self._workers_bytes = None
            for child in multiprocessing.active_children():
                with contextlib.suppress(psutil.Error):
                    self._workers_bytes = (self._workers_bytes or 0) + psutil.Process(child.pid).memory_full_info().uss
            self._workers_due = now + (time.perf_counter() - now) / WORKERS_TIME_BUDGET
        return self._workers_bytes


def _host_limit() -> int:
    """The machine's memory, or less where a container or a scheduler's cgroup sets less."""
    limits = [psutil.virtual_memory().total]
    with contextlib.suppress(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            root, name = ("memory", "memory.limit_in_bytes") if "memory" in controllers else ("", "memory.max")
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):
                    limits.append(int(Path("/sys/fs/cgroup", root, *folder.parts[1:], name).read_text()))
    return int(min(limits))


def _add_gpu(memory: Memory) -> None:
    # Asking must not be what starts CUDA, and the user's peak counters are never reset.
    if device.lost or not torch.cuda.is_initialized():
        return
    counters = torch.cuda.memory_stats_as_nested_dict()
    allocated, reserved = (counters.get(name, {}).get("all", {}) for name in ("allocated_bytes", "reserved_bytes"))
    memory.gpu_allocated, memory.gpu_peak = allocated.get("current"), allocated.get("peak")
    memory.gpu_reserved = reserved.get("current")
    memory.gpu_limit = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
