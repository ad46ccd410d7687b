"""Deliveries that wait on disk, one to a file. Files are only ever created whole and deleted, which is safe on NFS.

`spool/` holds those for the home's own daemon, and `spool/to-*/` those for each daemon that STEPWATCH_URL has named.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from stepwatch.errors import StepwatchError
from stepwatch.home.paths import ID, Home, daemon_url, entries, write_private
from stepwatch.schema import wire
from stepwatch.schema.records import Envelope, Incident, new_id

URGENT, ROUTINE, SNAPSHOT = ".incidents", ".steps", ".snapshot"
_NAME = r"\d{20}-[0-9a-f]+-\d+\.\w+"
_DISK_BLOCK = 4096
_latest_stamp = 0


def folder(home: Home) -> Path:
    """Where this process's deliveries wait."""
    url = daemon_url()
    return home.spool / f"to-{hashlib.sha256(os.fsencode(url)).hexdigest()[:12]}" if url else home.spool


def folders_for_other_daemons(home: Home) -> list[Path]:
    return entries(home.spool, f"to-{ID}", folders=True)


def put(home: Home, envelope: Envelope) -> Path:
    return _write(folder(home), new_id(), wire.encode(envelope), URGENT if envelope.incidents else ROUTINE)


def put_snapshot(home: Home, incident: str) -> Path:
    """A note that an incident's snapshot has yet to be uploaded."""
    return _write(folder(home), incident, b"", SNAPSHOT)


def incident_of(note: Path) -> str:
    return note.name.split("-")[1]


def files(where: Path, kinds: Sequence[str] = (URGENT, ROUTINE)) -> list[Path]:
    """Kind by kind, and oldest first."""
    found = entries(where, _NAME)
    return [path for kind in kinds for path in found if path.name.endswith(kind)]


def size(path: Path) -> int:
    """What the file takes on disk. It is in the name, since asking a file server about each file is slow."""
    return (int(path.stem.rpartition("-")[2]) // _DISK_BLOCK + 1) * _DISK_BLOCK


def total_size(home: Home) -> int:
    return sum(size(path) for where in (home.spool, *folders_for_other_daemons(home)) for path in files(where))


def read(path: Path) -> Envelope:
    return wire.decode_truncating(path.read_bytes())


def remove(path: Path) -> None:
    # Windows refuses while someone reads it. It is then delivered again, which does no harm.
    with contextlib.suppress(OSError):
        path.unlink()


def set_aside(path: Path) -> None:
    """Out of the way of the files behind it, but there to be looked at."""
    with contextlib.suppress(OSError):
        path.replace(path.with_suffix(".refused"))


def expire(path: Path) -> None:
    """An empty file takes its place, so that the loss can be seen."""
    with contextlib.suppress(OSError):
        path.unlink()
        path.with_suffix(".expired").touch(0o600)


def dropped(home: Home) -> list[Path]:
    """What has been set aside or has expired."""
    folders = (home.spool, *folders_for_other_daemons(home))
    return [path for where in folders for path in files(where, (".refused", ".expired"))]


def waiting(home: Home) -> Iterator[tuple[Path, Envelope]]:
    """Everything that can be read, whichever daemon it is for."""
    for where in (home.spool, *folders_for_other_daemons(home)):
        for path in files(where):
            with contextlib.suppress(OSError, StepwatchError):
                yield path, read(path)


def reply(home: Home, process: str, warnings: Sequence[Incident]) -> None:
    """Leave for a process what the daemon would have told it directly."""
    for warning in warnings:
        with contextlib.suppress(OSError):
            write_private(home.replies / f"{process}-{warning.id}", msgspec.msgpack.encode(warning))


def take_replies(home: Home, process: str) -> Iterator[Incident]:
    for path in home.replies.glob(f"{process}-*"):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            warning = msgspec.msgpack.decode(path.read_bytes(), type=Incident)
            path.unlink()
            yield warning


def _write(where: Path, identity: str, data: bytes, kind: str) -> Path:
    global _latest_stamp
    # A clock may tick coarsely or be set back, and a process's files must keep their order.
    _latest_stamp = stamp = max(time.time_ns(), _latest_stamp + 1)
    where.mkdir(mode=0o700, exist_ok=True)
    path = where / f"{stamp:020d}-{identity}-{len(data)}{kind}"
    write_private(path, data)
    return path
