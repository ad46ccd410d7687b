"""Finding and starting the processes that belong to a home: the daemon and the dashboard."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import psutil

from stepwatch.errors import StepwatchError
from stepwatch.home import Home, write_private

LOOPBACK = "127.0.0.1"
BOOT_FOLDER = str(Path(__file__).parent / "boot")

# Kept so that Python does not warn about a child that outlives its Popen object.
_started: list[subprocess.Popen[bytes]] = []


class Address(msgspec.Struct):
    url: str
    pid: int
    created: float
    token: str | None = None


def find(home: Home, service: str) -> Address | None:
    """Where the service listens, if the process that announced it is still alive."""
    try:
        address = msgspec.json.decode(home.service_file(service, "json").read_bytes(), type=Address)
    except (OSError, msgspec.DecodeError):
        return None
    return address if is_alive(address) else None


def is_alive(address: Address) -> bool:
    try:
        process = psutil.Process(address.pid)
        # Process ids are reused, and the reported start time shifts a little with the clock.
        return abs(process.create_time() - address.created) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def wait_for_exit(address: Address, seconds: float = 20) -> bool:
    deadline = time.monotonic() + seconds
    while is_alive(address) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not is_alive(address)


@contextlib.contextmanager
def announced(home: Home, service: str, url: str, token: str | None = None) -> Iterator[None]:
    path = home.service_file(service, "json")
    write_private(path, msgspec.json.encode(Address(url, os.getpid(), psutil.Process().create_time(), token)))
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise StepwatchError(f"cannot listen on port {port} ({cause}); choose another with --port") from None


def unwatched_environment() -> dict[str, str]:
    """This process's environment, less what `stepwatch run` added to watch its children."""
    environment = {name: value for name, value in os.environ.items() if name != "STEPWATCH_RUN"}
    paths = [path for path in environment.pop("PYTHONPATH", "").split(os.pathsep) if path and path != BOOT_FOLDER]
    if paths:
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in paths)
    return environment


def start_daemon(home: Home) -> None:
    """Start a local daemon unless one is up, without waiting for it. Of several that race, one stays."""
    if os.environ.get("STEPWATCH_URL") or find(home, "daemon"):
        return
    if sys.platform == "win32":
        flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
    else:
        flags = 0
    with home.service_file("daemon", "log").open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "stepwatch.daemon"],
            # Not the user's folder: their modules would shadow ours, and Windows could not delete it.
            cwd=home.root,
            env=unwatched_environment() | {"STEPWATCH_HOME": str(home.root)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            # Launchers signal a worker's whole process group.
            start_new_session=True,
            creationflags=flags,
        )
    _started.append(process)


def incident_link(home: Home, incident: str) -> str | None:
    dashboard = find(home, "dashboard")
    return f"{dashboard.url}/incident?id={incident}" if dashboard else None
