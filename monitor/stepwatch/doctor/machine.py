"""The checks that need no training: the installation, the home, the daemon, the sandbox and NVML."""

from __future__ import annotations

import importlib.metadata
import platform
import shutil
from pathlib import Path

from stepwatch import sandbox
from stepwatch.client import Client
from stepwatch.doctor.findings import Check
from stepwatch.errors import StepwatchError
from stepwatch.home import lease
from stepwatch.home.paths import Home, is_on_network
from stepwatch.text.explanation import size_text
from stepwatch.watchdog.nvml import Nvml


def versions() -> Check:
    try:
        own = importlib.metadata.version("stepwatch")
    except importlib.metadata.PackageNotFoundError:
        own = "from a checkout"
    return Check("versions", "measured", f"stepwatch {own}, Python {platform.python_version()}, {platform.platform()}")


def home_is_writable() -> Check:
    try:
        root = Home.current().prepare().root
    except StepwatchError as error:
        return Check("data directory", "failed", str(error))
    kind = "on a network file system" if is_on_network(root) else "on a local disk"
    return Check(
        "data directory", "passed", f"{root} is writable, {kind}, with {size_text(shutil.disk_usage(root).free)} free"
    )


def own_daemon_answers() -> Check:
    try:
        home = Home.current()
        if client := Client.find(home):
            damage = client.damage_notice()
            return Check("your daemon", "failed" if damage else "passed", damage or "it answers")
    except StepwatchError as error:
        return Check("your daemon", "failed", str(error))
    why = "it runs on another host" if lease.holder_elsewhere(home) else "none is running; a watched run starts one"
    return Check("your daemon", "not run", why)


def sandbox_of_replay(folder: Path) -> Check:
    with sandbox.prepare(str(folder)) as isolated:
        return Check("sandbox of a replay", "measured", isolated.protection)


def nvml_answers(has_nvidia_gpu: bool) -> Check:
    gpus = [gpu for gpu in Nvml().read()[0] if gpu.memory_total]
    if gpus:
        return Check("NVML", "passed", ", ".join(f"{gpu.name} ({size_text(gpu.memory_total or 0)})" for gpu in gpus))
    if has_nvidia_gpu:
        return Check("NVML", "failed", "torch has a GPU, but NVIDIA's management library reads none")
    return Check("NVML", "not run", "torch has no NVIDIA GPU")
