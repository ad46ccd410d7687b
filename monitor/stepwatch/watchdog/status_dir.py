"""A process's status directory: a folder that it keeps up to date, from which others can tell what became of it.

Nothing is flushed to disk. What a process has written outlives it, though not its machine.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import shutil
import signal
import struct
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from stepwatch.home.paths import ID, Home, entries, is_on_network
from stepwatch.schema.records import Envelope, Id, Incident, Run, Tuning, new_id, to_msgpack
from stepwatch.schema.vitals import Checkup, Ending, Position, Stack, Vitals
from stepwatch.system import processes
from stepwatch.watchdog import progress_format

T = TypeVar("T")

KEPT_SECONDS = 600
"""After an ending, so that the supervisor and the other ranks' watchdogs can read it."""
ABANDONED_SECONDS = 7 * 86400
FRESH_SECONDS = 5
_FRAME = struct.Struct("=II")
_ROOM_BYTES = 4096
"""Set aside for the ending. Without one, a process that leaves while the disk is full would seem to be killed."""
_LONGEST_FILE = 4 * 2**20


class Loop(Struct, frozen=True):
    """The lines of a loop in which backward passes have run."""

    file: str
    first: int
    last: int
    innermost: bool


class Status(Struct, kw_only=True, omit_defaults=True):
    run: Run
    process: Id
    pid: int
    born: float
    time: float
    rank: int = 0
    world_size: int = 1
    rules: dict[str, Tuning] = {}
    is_supervisor: bool = False
    supervisor: Id | None = None
    """The `stepwatch run` that started it."""
    announced: bool = False
    """It reports to a daemon. Launchers and helper processes import torch too, and never do."""
    has_own_watchdog: bool = msgspec.field(default=False, name="has_own_witness")
    thread: int | None = None
    """The training thread."""
    dump_target: int | None = None
    """Where SIGURG makes it write its stacks: on Linux the id of one of our own threads, so that no other is woken."""
    first_step: int | None = None
    """The first that it has trained. A resumed run, or a later job, does not begin at 1."""
    loops: list[Loop] = []
    stacks: list[Stack] = []
    """While it makes no progress. The training thread's comes first."""
    is_interactive: bool = False
    at_prompt: bool = False
    gpus: list[str] = []
    memory_trend: list[tuple[int, int]] = []
    memory_limit: int | None = None
    oom_counter: str | None = None
    oom_kills: int | None = None

    def vitals(self, position: Position | None, checkup: Checkup | None = None, ending: Ending | None = None) -> Vitals:
        return Vitals(
            pid=self.pid,
            time=time.time(),
            supervisor=self.is_supervisor,
            world_size=self.world_size,
            position=position,
            memory_trend=self.memory_trend,
            memory_limit=self.memory_limit,
            checkup=checkup,
            ending=ending,
        )

    def envelope(self, vitals: Vitals) -> Envelope:
        run = msgspec.structs.replace(self.run, status="running", ended=None)
        return Envelope(run=run, process=self.process, rank=self.rank, rules=self.rules, vitals=vitals)


class Pace(Struct):
    """The longest spells without progress that have ended, apart from those that were reported as stalls."""

    longest: float = 0
    longest_stall: float = 0


class StatusDir:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._live = folder / "live"
        self.mark_file, self.status_file = self._live / "mark", self._live / "status"
        # These are written from within signal handlers.
        self.crash_file, self.dump_file = folder / "crash", self._live / "dump"
        self.sigterm_file, self.sighup_file = folder / "sigterm", folder / "sighup"
        self.handled_file = folder / "handled"
        self._ending, self._room = folder / "ending", folder / "room"

    @classmethod
    def create(cls, home: Home, status: Status) -> StatusDir:
        directory = cls(home.status_dirs / f"{status.run.id}-{status.process}-{new_id()}-{processes.place()}")
        for folder in (home.root, directory.folder.parent, directory.folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # What is written on every step should never wait for a file server. Not every share has links.
        if os.name == "posix" and is_on_network(home.root):
            with contextlib.suppress(OSError):
                directory._live.symlink_to(local := Path(tempfile.gettempdir(), f"stepwatch-{new_id()}"))
                local.mkdir(mode=0o700)
        if not directory._live.is_dir():
            directory._live.unlink(missing_ok=True)
            directory._live.mkdir()
        _write(directory.status_file, status)
        directory._room.write_bytes(bytes(_ROOM_BYTES))
        return directory

    def webhook(self) -> str | None:
        """The run's own, which may stand in its source."""
        launch = Home(self.folder.parents[1]).launch(self.folder.name.partition("-")[0])
        return launch.webhook if launch else None

    def mark(self) -> bytes:
        return _read(self.mark_file)

    def position(self) -> Position | None:
        return progress_format.unpack(self.mark())

    def status(self) -> Status | None:
        return _record(self.status_file, Status)

    def ending(self) -> Ending | None:
        return _record(self._ending, Ending)

    def end(self, ending: Ending) -> None:
        try:
            _write(self._ending, ending)
        except OSError:
            with contextlib.suppress(OSError):
                with self._room.open("r+b") as file:
                    file.write(framed(msgspec.structs.replace(ending, scene=None)))
                self._room.replace(self._ending)

    @contextlib.contextmanager
    def ended_unless_this_returns(self) -> Iterator[None]:
        self.end(Ending(time=time.time(), outcome="finished"))
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                self._ending.unlink()

    def pace(self) -> Pace:
        return _record(self._live / "pace", Pace) or Pace()

    def keep_pace(self, pace: Pace) -> None:
        with contextlib.suppress(OSError):
            _write(self._live / "pace", pace)

    def leave_notice(self, stall: Incident) -> None:
        """For the process to show on its terminal."""
        with contextlib.suppress(OSError):
            _write(self.folder / "notice", stall)

    def take_notice(self) -> Incident | None:
        if stall := _record(self.folder / "notice", Incident):
            (self.folder / "notice").unlink()
        return stall

    def crash(self) -> str:
        return _read(self.crash_file).decode("ascii", "replace")

    def dumps(self) -> str:
        return _read(self.dump_file).decode("ascii", "replace")

    def note_termination(self) -> None:
        with contextlib.suppress(OSError):
            self.sigterm_file.write_bytes(b"SIGTERM")

    def terminations(self) -> int:
        """It rises with every SIGTERM."""
        return len(_read(self.sigterm_file)) + _read(self.handled_file).count(signal.SIGTERM)

    def was_terminated(self) -> bool:
        return self.terminations() > 0

    def forget_termination(self) -> None:
        with contextlib.suppress(OSError):
            os.truncate(self.sigterm_file, 0)
        # In place, since a handler may add to it at any moment.
        with contextlib.suppress(OSError), self.handled_file.open("r+b") as file:
            for offset, number in enumerate(file.read()):
                if number == signal.SIGTERM:
                    file.seek(offset)
                    file.write(b"\0")

    def was_interrupted(self) -> bool:
        return signal.SIGINT in _read(self.handled_file)

    def was_hung_up(self) -> bool:
        return bool(_read(self.sighup_file))

    def remove(self) -> None:
        if self._live.is_symlink() and re.fullmatch(f"stepwatch-{ID}", (local := self._live.resolve()).name):
            shutil.rmtree(local, ignore_errors=True)
        shutil.rmtree(self.folder, ignore_errors=True)


class Slot:
    """A file that stays open and is overwritten. A failure leaves the last value in it."""

    def __init__(self, path: Path) -> None:
        self.file = io.FileIO(path, "w")

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError, ValueError):
            overwrite(self.file.fileno(), data, 0)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.file.close()


def framed(record: object) -> bytes:
    """With its length and checksum, since it is overwritten in place while others read it."""
    data = to_msgpack(record)
    return _FRAME.pack(len(data), zlib.crc32(data)) + data


def status_dirs_here(home: Home) -> list[StatusDir]:
    return [StatusDir(path) for path in _entries(home) if path.name.endswith(processes.place())]


def status_dirs_of(home: Home, run: str, process: str = "") -> list[StatusDir]:
    """On any host that shares the home."""
    return [StatusDir(path) for path in _entries(home) if path.name.startswith(f"{run}-{process}")]


def living(home: Home, run: str) -> Iterator[Status]:
    """Its training processes, as far as this host can see them."""
    for directory in status_dirs_of(home, run):
        if directory.ending() or not (status := directory.status() or directory.status()) or status.is_supervisor:
            continue
        if directory.folder.name.endswith(processes.place()):
            if processes.state(status.pid, status.born) != "gone":
                yield status
        elif abs(time.time() - status.time) < FRESH_SECONDS:
            yield status


def sweep(home: Home) -> None:
    for folder in _entries(home):
        with contextlib.suppress(OSError):
            ended = (folder / "ending").exists()
            if time.time() - folder.stat().st_mtime > (KEPT_SECONDS if ended else ABANDONED_SECONDS):
                StatusDir(folder).remove()


def _entries(home: Home) -> list[Path]:
    return entries(home.status_dirs, f"[0-9a-f]+-[0-9a-f]+-{ID}-{ID}", folders=True)


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(min(os.fstat(file.fileno()).st_size, _LONGEST_FILE))
    except OSError:
        return b""


def _write(path: Path, record: object) -> None:
    path.write_bytes(framed(record))


def _record(path: Path, kind: type[T]) -> T | None:
    data = _read(path)
    try:
        length, checksum = _FRAME.unpack_from(data)
        data = data[_FRAME.size : _FRAME.size + length]
        return msgspec.msgpack.decode(data, type=kind) if zlib.crc32(data) == checksum else None
    except (struct.error, msgspec.DecodeError):
        return None


def _seek_and_write(descriptor: int, data: bytes, offset: int) -> int:
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.write(descriptor, data)


# Not a memory map: on a full disk, writing to one kills the process.
overwrite = getattr(os, "pwrite", _seek_and_write)
