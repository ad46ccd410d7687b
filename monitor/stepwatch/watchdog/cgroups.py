"""What the operating system says of a process: what its cgroup allows it, and how often memory has run out."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")
_OOM_KILLS = re.compile(rb"^oom_kill (\d+)", re.M)


def memory_limit(pid: int, root: Path = ROOT) -> int:
    """The machine's memory, or less where a container or a scheduler sets less."""
    limits = [psutil.virtual_memory().total]
    for folder in _groups(pid, "memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return int(min(limits))


def cores_limit(pid: int, root: Path = ROOT) -> float | None:
    limits: list[float] = [os.cpu_count() or 0]
    with contextlib.suppress(AttributeError, psutil.Error):
        limits.append(len(psutil.Process(pid).cpu_affinity()))
    for folder in _groups(pid, "cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError, ZeroDivisionError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                limits.append(int(quota) / int(period))
    return min((limit for limit in limits if limit > 0), default=None)


def oom_counter(pid: int, root: Path = ROOT) -> str | None:
    """The file in which the kernel counts the OOM kills nearest to this process."""
    names = ("memory.events", "memory.oom_control")
    files = [*(folder / name for folder in _groups(pid, "memory", root) for name in names), root / "proc/vmstat"]
    return next((str(file) for file in files if oom_kills(str(file)) is not None), None)


def oom_kills(counter: str | None) -> int | None:
    if counter is None:
        return None
    try:
        with io.FileIO(counter) as file:
            found = _OOM_KILLS.search(file.readall())
    except OSError:
        return None
    return int(found[1]) if found else None


def _groups(pid: int, controller: str, root: Path) -> Iterator[Path]:
    """The process's cgroup and those above it, in either version of the hierarchy."""
    with contextlib.suppress(OSError, ValueError):
        for line in (root / f"proc/{pid}/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                yield from (mount.joinpath(*folder.parts[1:]) for folder in (Path(group), *Path(group).parents))
