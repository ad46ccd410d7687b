"""Host and GPU memory of this process."""

from __future__ import annotations

import time

import psutil
import torch

from stepwatch.probe.containment import device
from stepwatch.records import Memory

# Asking costs tens of microseconds, which shows on steps that take less than a millisecond.
FRESH_SECONDS = 0.02


class MemoryGauge:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._latest = Memory()
        self._read_at = -FRESH_SECONDS

    def read(self) -> Memory:
        now = time.perf_counter()
        if now - self._read_at >= FRESH_SECONDS:
            self._read_at, self._latest = now, Memory(self._process.memory_info().rss, *_gpu())
        return self._latest


def _gpu() -> tuple[int | None, int | None, int | None]:
    # Asking must not be what starts CUDA, and the user's peak counters are never reset.
    if device.lost or not torch.cuda.is_initialized():
        return None, None, None
    counters = torch.cuda.memory_stats_as_nested_dict()
    allocated, reserved = (counters.get(name, {}).get("all", {}) for name in ("allocated_bytes", "reserved_bytes"))
    return allocated.get("current"), reserved.get("current"), allocated.get("peak")
