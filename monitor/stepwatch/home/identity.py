"""Which run a process belongs to, as far as its launcher and this home can tell. Nothing here raises.

Processes share a run only on evidence that is unique to one launch: a Slurm step, torchrun's own process, one call of
`mp.spawn`. Names that people reuse, such as a rendezvous id or a master's address, are no evidence. Ranks that cannot
be matched here agree later, through their process group (`probe/membership.py`).
"""

from __future__ import annotations

import contextlib
import getpass
import hashlib
import itertools
import json
import os
import shutil
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
import psutil
from msgspec import Struct
from msgspec.structs import replace

from stepwatch.home.paths import ID, Home, entries, write_private
from stepwatch.schema.records import Count, Id, Run, new_id, to_json
from stepwatch.system import launchers

T = TypeVar("T")

FOLDER = "identities"


class _LatestAttempt(Struct):
    """Where the processes that began under some id have gone."""

    run: Id
    attempt: Count
    restarts: tuple[int, int]
    interrupted: bool = False


class Checkpoint(Struct):
    """The run that wrote a checkpoint, and how far it had come."""

    run: Id
    attempt: Count
    name: str
    steps: Count


def new_run(
    home: Home,
    *,
    name: str,
    script: str | None,
    command: Sequence[str],
    owner: str | None = None,
    project: str | None = None,
    part_of: str | None = None,
) -> Run:
    """The run for a process that starts now. `part_of` is the id that `stepwatch run` has given it."""
    owner = owner or _login_name()
    run = Run(
        id=part_of or new_id(),
        name=name,
        host=socket.gethostname(),
        started=time.time(),
        script=script,
        owner=owner,
        project=project,
    )
    with contextlib.suppress(OSError, psutil.Error):
        first_id = run.id = part_of or _launchers_id(home, command) or run.id
        gone = _latest_attempt(home, first_id)
        if gone:
            run.id, run.attempt = gone.run, gone.attempt
        if launchers.restarts() != (gone.restarts if gone else (0, 0)):
            least = max(sum(launchers.restarts()), run.attempt + 1)
            run.attempt = _claim(home, ("attempts", run.id), launchers.restarts(), least)
            note_move(home, first_id, run)
    return run


def note_move(home: Home, first_id: str, run: Run, *, interrupted: bool = False) -> None:
    """Lets a supervisor, or a restarted worker, follow the processes that began as `first_id`."""
    _write(home, ("whereabouts", first_id), _LatestAttempt(run.id, run.attempt, launchers.restarts(), interrupted))


def latest(home: Home, run: Run) -> Run:
    gone = _latest_attempt(home, run.id)
    return replace(run, id=gone.run, attempt=gone.attempt) if gone else run


def endings(home: Home, run: Run) -> list[Run]:
    """What a supervisor tells once its command has ended. The last is the run that the training was part of."""
    gone = _latest_attempt(home, run.id)
    if gone and gone.interrupted and run.status == "failed":
        run = replace(run, status="interrupted")
    current = latest(home, run)
    return [current] if current.id == run.id else [replace(run, merged_into=current.id), current]


def note_checkpoint(home: Home, path: str, position: int, checkpoint: Checkpoint) -> None:
    """Kept here, so that the checkpoint is the same with and without stepwatch. `position` is the trainer's step."""
    _write(home, ("checkpoint", _resolved(path)), (position, checkpoint))


def checkpoint_at(home: Home, path: str, position: int) -> Checkpoint | None:
    known = _read(home, ("checkpoint", _resolved(path)), tuple[int, Checkpoint])
    return known[1] if known and known[0] == position else None


def next_attempt(home: Home, checkpoint: Checkpoint, resuming: Run) -> int:
    """The same number for every rank of `resuming`, and a higher one for each later resume."""
    with contextlib.suppress(OSError):
        return _claim(home, ("attempts", checkpoint.run), (resuming.id, resuming.attempt), checkpoint.attempt + 1)
    return checkpoint.attempt + 1


def first_answer(home: Home, question: object, answer: bool) -> bool:
    """What the first process to answer has said, for ranks that may see different things."""
    with contextlib.suppress(OSError):
        return answer if _claim(home, ("answers", question), answer) == 0 else not answer
    return answer


def remove(path: Path) -> None:
    """A record or a claim. Anything else stays."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        if not path.is_dir():
            msgspec.json.decode(path.read_bytes(), type=_LatestAttempt | tuple[int, Checkpoint])
            path.unlink()
        elif len(marks := entries(path, ID, folders=True)) == len(list(path.iterdir())) == 1:
            marks[0].rmdir()
            path.rmdir()


def _launchers_id(home: Home, command: Sequence[str]) -> str | None:
    launch, job = launchers.this_launch(), os.environ.get("SLURM_JOB_ID")
    if launch is None and job is None:
        return None
    what = (launchers.without_placement(command), _login_name())
    # The nth time that one rank runs this command belongs with the nth time that each of the others does.
    series = ("turns", launch, what, launchers.restarts(), launchers.rank())
    turn = _claim(home, series, new_id()) if launch else new_id()
    if job is None:
        return _digest(launch, what, turn)
    # After a requeue the steps and processes are new. The job's nth run of this command continues the earlier nth.
    in_job = (os.environ.get("SLURM_CLUSTER_NAME"), job, what)
    return _digest(in_job, _claim(home, ("launches", in_job, launchers.restarts()[0]), (launch, turn)))


def _login_name() -> str | None:
    # A container may run under a user id that has no name.
    with contextlib.suppress(OSError, KeyError, ImportError):
        return getpass.getuser()
    return None


def _resolved(path: str) -> str:
    return path if "://" in path else os.path.normcase(os.path.realpath(path))


def _latest_attempt(home: Home, first_id: str) -> _LatestAttempt | None:
    return _read(home, ("whereabouts", first_id), _LatestAttempt)


def _claim(home: Home, series: object, claimant: object, least: int = 0) -> int:
    """The lowest number in a series that is free or is this claimant's already. It needs no lock, so NFS will do."""
    mark, offer = _digest(claimant), _folder(home) / f".{new_id()}.partial"
    (offer / mark).mkdir(parents=True)
    try:
        for number in itertools.count(least):
            place = offer.with_name(_digest(series, number))
            try:
                # Renaming onto a folder that holds anything fails, on every system.
                offer.rename(place)
            except OSError:
                if not place.exists():
                    raise
            if (place / mark).exists():
                break
        return number
    finally:
        shutil.rmtree(offer, ignore_errors=True)


def _write(home: Home, key: object, record: object) -> None:
    with contextlib.suppress(OSError):
        write_private(_folder(home) / f"{_digest(key)}.json", to_json(record))


def _read(home: Home, key: object, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode((home.root / FOLDER / f"{_digest(key)}.json").read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError):
        return None


def _folder(home: Home) -> Path:
    home.root.mkdir(mode=0o700, parents=True, exist_ok=True)
    (home.root / FOLDER).mkdir(mode=0o700, exist_ok=True)
    return home.root / FOLDER


def _digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:12]
