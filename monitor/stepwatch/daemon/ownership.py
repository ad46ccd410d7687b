"""One daemon to a home: a file lock settles it on this host, and the lease between hosts."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import filelock

from stepwatch.errors import StepwatchError
from stepwatch.home import lease
from stepwatch.home.lease import Lease
from stepwatch.home.paths import Home
from stepwatch.transport import services

HANDOVER_SECONDS = 15

log = logging.getLogger(__name__)


class AlreadyRunning(StepwatchError):
    def __init__(self, home: Home, host: str | None = None) -> None:
        where = f"{home.root} on {host}" if host else home.root
        super().__init__(f"a daemon is already running for {where}; end it with `stepwatch daemon stop`")


@contextmanager
def locked(home: Home, is_temporary: bool) -> Iterator[None]:
    """Wait for a daemon that is on its way in or out, or that gives way to this one. It may be entered twice."""
    lock, deadline = _lock_of(home), time.monotonic() + HANDOVER_SECONDS
    while True:
        try:
            lock.acquire(timeout=0.2)
            break
        except filelock.Timeout:
            gives_way = not is_temporary and lease.ask_to_give_way(home)
            if (services.find(home, "daemon") and not gives_way) or time.monotonic() > deadline:
                raise AlreadyRunning(home) from None
        except (OSError, NotImplementedError) as error:
            raise StepwatchError(f"cannot lock a file in {home.root} ({error})") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def leased(home: Home, is_temporary: bool) -> Iterator[Lease]:
    """Another host's daemon may be dead, as when a container is made anew. Only waiting tells."""
    deadline, has_said = time.monotonic() + (0 if is_temporary else lease.LAPSE_SECONDS + 2), False
    try:
        while (held := Lease.take(home, is_temporary)) is None:
            holder = lease.holder_elsewhere(home) or lease.Holder("another host")
            if time.monotonic() >= deadline:
                raise AlreadyRunning(home, holder.host)
            if not has_said:
                log.info("waiting to see whether the daemon on %s leaves", holder.host)
            lease.ask_to_give_way(home)
            has_said = True
            time.sleep(0.25)
    except OSError as error:
        raise StepwatchError(f"cannot write to {home.root} ({error.strerror})") from None
    try:
        yield held
    finally:
        held.release()


@functools.cache
def _lock_of(home: Home) -> filelock.BaseFileLock:
    return filelock.FileLock(home.service_file("daemon", "lock"))
