"""Finding and starting the processes that belong to a home: the daemon and the dashboard."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import psutil

from stepwatch.errors import StepwatchError
from stepwatch.home import lease, spool
from stepwatch.home.paths import Home, daemon_url, is_spool_only, private, write_private
from stepwatch.system import processes

LOOPBACK = "127.0.0.1"
LOOPBACK_OF_WILDCARD = {"0.0.0.0": LOOPBACK, "::": "::1"}
BOOT_FOLDER = str(Path(__file__).parents[1] / "boot")
_SHELL = "/bin/sh"
During = Callable[[], contextlib.AbstractContextManager[None]]
"""Encloses the moment in which a process is started."""

# Kept so that Python does not warn about a child that outlives its Popen object.
_started: list[subprocess.Popen[bytes]] = []


class Address(msgspec.Struct):
    url: str
    pid: int
    born: float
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
        return processes.state(address.pid, address.born) != "gone"
    except (OSError, psutil.Error):
        return False


def wait_for_exit(address: Address, seconds: float = 20) -> bool:
    deadline = time.monotonic() + seconds
    while is_alive(address) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not is_alive(address)


@contextlib.contextmanager
def announced(home: Home, service: str, url: str, token: str | None = None) -> Iterator[None]:
    path = home.service_file(service, "json")
    write_private(path, msgspec.json.encode(Address(url, os.getpid(), processes.birth(os.getpid()), token)))
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def listen(port: int, host: str = LOOPBACK) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        dual = host == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server((host, port), family=family, backlog=1024, dualstack_ipv6=dual)
    except (OSError, UnicodeError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        # os.strerror has no text for Windows' socket errors.
        cause = str(getattr(error, "strerror", "")).partition(" (while")[0] if number > 0 else "no such address"
        if number in (errno.EADDRINUSE, errno.EACCES):
            raise StepwatchError(f"cannot listen on port {port} ({cause}); choose another with --port") from None
        raise StepwatchError(f"cannot listen on {host!r} ({cause}); give --host an address of this machine") from None
    # Accepted sockets inherit it. Without it, each reply on a kept connection is 40 ms late.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def chosen_token() -> str | None:
    """STEPWATCH_TOKEN, without the line end that a file of secrets often adds."""
    token = os.environ.get("STEPWATCH_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise StepwatchError("STEPWATCH_TOKEN may hold only printable ASCII characters")
    return token or None


def reports_locally(home: Home) -> bool:
    """Whether it is a daemon on this host, with this home, that takes this process's envelopes."""
    return not (daemon_url() or is_spool_only() or lease.holder_elsewhere(home))


def forwarder_name(home: Home) -> str:
    return f"courier-{spool.folder(home).name}"


def undelivered(home: Home) -> list[Path]:
    return spool.files(spool.folder(home), (spool.URGENT, spool.ROUTINE, spool.SNAPSHOT))


def unwatched_environment() -> dict[str, str]:
    """This process's environment, less what `stepwatch run` added to watch its children."""
    environment = {name: value for name, value in os.environ.items() if name not in ("STEPWATCH_RUN", "STEPWATCH_BOOT")}
    paths = [path for path in environment.pop("PYTHONPATH", "").split(os.pathsep) if path and path != BOOT_FOLDER]
    if paths:
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in paths)
    return environment


def service_environment(home: Home) -> dict[str, str]:
    # A service works in the home, which may hold the user's modules too.
    return unwatched_environment() | {"STEPWATCH_HOME": str(home.root), "PYTHONSAFEPATH": "1"}


def start_daemon(home: Home, during: During = contextlib.nullcontext) -> bool:
    """Start whatever will empty the spool, unless it is up, and say whether it was started. Of racers, one stays.

    That is the home's daemon, or for STEPWATCH_URL the forwarder.
    """
    if daemon_url():
        service, module, is_needed = forwarder_name(home), "stepwatch.transport.forwarder", bool(undelivered(home))
    else:
        service, module, is_needed = "daemon", "stepwatch.daemon", reports_locally(home)
    if not is_needed or find(home, service):
        return False
    start_detached(home, service, ["-m", module], during)
    return True


def start_detached(home: Home, service: str, arguments: list[str], during: During = contextlib.nullcontext) -> None:
    """Start Python, unwatched, so that it outlives this process.

    It is no child of this one, where a script's `os.wait()` would hang on it, or its clean-up kill it.
    """
    through_shell = os.name == "posix" and os.access(_SHELL, os.X_OK)
    orphaning = [_SHELL, "-c", '"$@" &', "sh"] if through_shell else []
    if sys.platform == "win32":
        flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
    else:
        flags = 0
    with open(home.service_file(service, "log"), "ab", opener=private) as log, during():
        process = subprocess.Popen(
            [*orphaning, sys.executable, *arguments],
            # Not the user's folder: their modules would shadow ours, and Windows could not delete it.
            cwd=home.root,
            env=service_environment(home),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            # Launchers signal a worker's whole process group.
            start_new_session=True,
            creationflags=flags,
        )
    if through_shell:
        process.wait()
    _started[:] = [*(earlier for earlier in _started if earlier.poll() is None), process]


def incident_link(home: Home, incident: str) -> str | None:
    dashboard = find(home, "dashboard")
    return dashboard.url + incident_path(incident) if dashboard else None


def incident_path(incident: str) -> str:
    return f"/incident?id={incident}"
