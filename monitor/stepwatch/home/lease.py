"""Which host's daemon owns a home. File locks cannot be trusted between hosts; creating a file exclusively can.

`lease/` holds numbered files, and the highest names the owner, who keeps touching it. A successor creates the next
number and deletes the earlier ones, which is how an owner that was frozen meanwhile learns that it must not write.
"""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
import time
from pathlib import Path

import msgspec

from stepwatch.errors import StepwatchError
from stepwatch.home.paths import Home, entries
from stepwatch.system import processes

RENEW_SECONDS = 1
LAPSE_SECONDS = 15
_LONGEST_FILE = 4096


class Holder(msgspec.Struct):
    host: str
    temporary: bool = False
    """Watching started it, so it gives way to a daemon that someone starts on purpose."""


class LeaseLost(StepwatchError):
    """Another host's daemon has taken the home."""


class Lease:
    def __init__(self, path: Path) -> None:
        self._path, self._renewed_at = path, time.time()

    @classmethod
    def take(cls, home: Home, temporary: bool) -> Lease | None:
        """The caller holds this host's lock, which proves that an earlier owner on this host is gone."""
        number = _latest(home)
        if _holder_elsewhere(home.lease / str(number), if_unwritten=Holder("another host")):
            return None
        path = home.lease / str(number + 1)
        try:
            with path.open("xb") as file:
                file.write(msgspec.json.encode(Holder(processes.host(), temporary)))
        except FileExistsError:
            return None
        except OSError:
            path.unlink(missing_ok=True)
            raise
        if _latest(home) != number + 1:
            return None
        for earlier in entries(home.lease, r"\d+(\.stop)?"):
            if int(earlier.stem) <= number and _is_ours(earlier):
                earlier.unlink(missing_ok=True)
        return cls(path)

    def renew(self) -> None:
        try:
            os.utime(self._path)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                raise LeaseLost("another daemon has taken over this data directory") from None
            raise
        self._renewed_at = time.time()

    def confirm(self) -> None:
        """Called before each write to the database."""
        if abs(time.time() - self._renewed_at) > 2 * RENEW_SECONDS:
            self.renew()

    def is_asked_to_stop(self) -> bool:
        return self._path.with_suffix(".stop").exists()

    def release(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._path, (0, 0))


def holder_elsewhere(home: Home) -> Holder | None:
    """The live daemon on another host that owns this home, if there is one."""
    return _holder_elsewhere(home.lease / str(_latest(home)))


def ask_to_stop(home: Home) -> None:
    (home.lease / f"{_latest(home)}.stop").touch()


def ask_to_give_way(home: Home) -> bool:
    """Ask the owner to stop if it is temporary, and say whether it is."""
    path = home.lease / str(_latest(home))
    with contextlib.suppress(OSError, msgspec.DecodeError):
        if msgspec.json.decode(path.read_bytes(), type=Holder).temporary:
            path.with_suffix(".stop").touch()
            return True
    return False


def _latest(home: Home) -> int:
    try:
        return max((int(path.name) for path in home.lease.iterdir() if path.name.isdecimal()), default=0)
    except OSError:
        return 0


def _is_ours(path: Path) -> bool:
    """A request to stop is empty, and so is the lease of a daemon that died as it took it."""
    try:
        with path.open("rb") as file:
            content = file.read(_LONGEST_FILE)
        return not content or bool(msgspec.json.decode(content, type=Holder))
    except (OSError, msgspec.DecodeError):
        return False


def _holder_elsewhere(path: Path, if_unwritten: Holder | None = None) -> Holder | None:
    try:
        # Opening the file makes NFS fetch its times afresh.
        with path.open("rb") as file:
            renewed_at, content = os.fstat(file.fileno()).st_mtime, file.read(_LONGEST_FILE)
    except OSError:
        return None
    try:
        holder: Holder | None = msgspec.json.decode(content, type=Holder)
    except msgspec.DecodeError:
        holder = if_unwritten
    if holder is None or holder.host == processes.host():
        return None
    return holder if _file_servers_time(path.parent) - renewed_at <= LAPSE_SECONDS else None


def _file_servers_time(folder: Path) -> float:
    """Hosts' clocks differ."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return time.time()
