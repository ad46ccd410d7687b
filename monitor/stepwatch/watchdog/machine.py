"""Readings of this host, and of a process with its children."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import shutil
import socket
import threading
import time
from collections import deque
from collections.abc import Sequence

import psutil
from msgspec.structs import replace

from stepwatch.schema.vitals import Gpu, GpuError, Machine, Usage
from stepwatch.watchdog import cgroups

READING_SECONDS = 5
EVENT_SECONDS = 0.25
CENSUS_SECONDS = 4
MOST_ERRORS = 64
BUSY_CORES = 0.1
BUSY_BYTES_PER_SECOND = 200_000
_OUR_PROGRAMS = {"stepwatch.daemon", "stepwatch.watchdog", "stepwatch.transport.forwarder"}

log = logging.getLogger(__name__)


class Host:
    """Reads on a thread of its own, because a failing GPU can block its driver."""

    def __init__(self) -> None:
        self.latest: Machine | None = None
        self._errors: deque[GpuError] = deque(maxlen=MOST_ERRORS)
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="stepwatch-machine", daemon=True)
            self._thread.start()

    def close(self) -> None:
        self._closing.set()

    def gpus_among(self, uuids: Sequence[str]) -> list[str]:
        """NVML's UUIDs for those that torch gives, which lack its prefix and may be a MIG instance's."""
        wanted = {_bare(uuid) for uuid in uuids}
        gpus = self.latest.gpus if self.latest else []
        return [gpu.uuid for gpu in gpus if wanted & {_bare(uuid) for uuid in (gpu.uuid, *gpu.instances)}]

    def errors(self, uuids: Sequence[str], since: float) -> list[GpuError]:
        return [error for error in self._errors.copy() if error.uuid in uuids and error.time >= since]

    def _work(self) -> None:
        from stepwatch.watchdog.nvml import Nvml

        nvml, due = Nvml(), 0.0
        while not self._closing.is_set():
            try:
                if time.monotonic() >= due:
                    gpus, errors = nvml.read()
                    self.latest, due = _machine(gpus, is_first=not due), time.monotonic() + READING_SECONDS
                    self._errors.extend(errors)
                while error := nvml.next_xid():
                    # A GPU can repeat one Xid without end, and must not push out the one that began it.
                    if not any(e.number == error.number for e in self.errors([error.uuid], error.time - 60)):
                        self._errors.append(error)
            except Exception:
                log.exception("the machine could not be read")
                self._closing.wait(60)
            self._closing.wait(EVENT_SECONDS if self.latest and self.latest.gpus else READING_SECONDS)


class Tree:
    """A process with its children. Rates are since the previous reading."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._counters: dict[int, tuple[float, int]] = {}
        self._read_at: float | None = None
        self.usage: Usage | None = None
        self.busy = self.moves_data = self.has_stopped_child = False

    def read(self, now: float) -> None:
        counters, memory, states = {}, None, set()
        for process in self._members():
            with contextlib.suppress(OSError, psutil.Error), process.oneshot():
                if process.pid != self._pid and _OUR_PROGRAMS.intersection(process.cmdline()):
                    continue
                counters[process.pid] = (sum(process.cpu_times()[:4]), _transferred(process))
                memory = (memory or 0) + _own_memory(process, is_child=process.pid != self._pid)
                states.add(process.status())
        if self._pid not in counters:
            return
        limits = self.usage or Usage(
            memory_limit=cgroups.memory_limit(self._pid), cores_limit=cgroups.cores_limit(self._pid)
        )
        usage = replace(limits, processes=len(counters), memory=memory)
        with contextlib.suppress(OSError, psutil.Error):
            usage.disk_free = shutil.disk_usage(psutil.Process(self._pid).cwd()).free
        if self._read_at is not None and now > self._read_at:
            # A child that ends passes its counts on to its parent.
            usage.cores, transfer = (
                max(0, sum(c[i] for c in counters.values()) - sum(c[i] for c in self._counters.values()))
                / (now - self._read_at)
                for i in (0, 1)
            )
            # On a crowded machine it may get little of either. Only Linux tells running from sleeping.
            is_queued = psutil.LINUX and psutil.STATUS_RUNNING in states
            self.moves_data = transfer > BUSY_BYTES_PER_SECOND or psutil.STATUS_DISK_SLEEP in states
            self.busy = usage.cores > BUSY_CORES or is_queued or self.moves_data
        self.has_stopped_child = bool(states & {psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP})
        self._counters, self._read_at, self.usage = counters, now, usage

    def _members(self) -> list[psutil.Process]:
        try:
            root = psutil.Process(self._pid)
            if not psutil.LINUX:
                return [root, *root.children(recursive=True)]
        except psutil.Error:
            return []
        members, children = [root], _children_by_parent(int(time.monotonic() / CENSUS_SECONDS)).copy()
        for member in members:
            members += children.pop(member.pid, [])
        return members


@functools.lru_cache(maxsize=1)
def _children_by_parent(moment: int) -> dict[int, list[psutil.Process]]:
    """On Linux this reads a file for every process of the machine, so the ranks share it."""
    children: dict[int, list[psutil.Process]] = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            children.setdefault(process.ppid(), []).append(process)
    return children


def _machine(gpus: list[Gpu], is_first: bool) -> Machine:
    memory, cpu = psutil.virtual_memory(), psutil.cpu_percent() / 100
    machine = Machine(
        host=socket.gethostname(),
        time=time.time(),
        cores=os.cpu_count(),
        cpu=None if is_first else cpu,
        memory_used=memory.total - memory.available,
        memory_total=memory.total,
        gpus=gpus,
    )
    with contextlib.suppress(OSError):
        machine.shared_memory_total, machine.shared_memory_used, _ = shutil.disk_usage("/dev/shm")
    return machine


def _own_memory(process: psutil.Process, is_child: bool) -> int:
    """What a forked worker shares with its parent is counted once."""
    if is_child:
        with contextlib.suppress(OSError, psutil.AccessDenied):
            return int(process.memory_full_info().uss)
    return int(process.memory_info().rss)


def _transferred(process: psutil.Process) -> int:
    try:
        counts = process.io_counters()
    except (AttributeError, NotImplementedError, psutil.AccessDenied):
        return 0
    # On Linux the `chars` include network file systems.
    return int(getattr(counts, "read_chars", counts.read_bytes) + getattr(counts, "write_chars", counts.write_bytes))


def _bare(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-").removeprefix("mig-")
