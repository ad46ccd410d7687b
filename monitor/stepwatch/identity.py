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
import multiprocessing
import os
import re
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

from stepwatch import processes
from stepwatch.home import Home, write_private
from stepwatch.records import Count, Id, Run, new_id, valid_text

T = TypeVar("T")

# These differ between the nodes of one job, or between its attempts.
_PLACEMENT_FLAG = re.compile(r"--([\w-]*rank|(master|rdzv|main[-_]process)[\w-]*)(?P<value>=.*)?")


class _Whereabouts(Struct):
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
        name=valid_text(name),
        host=socket.gethostname(),
        started=time.time(),
        script=script and valid_text(script),
        owner=owner and valid_text(owner),
        project=project and valid_text(project),
    )
    with contextlib.suppress(OSError, psutil.Error):
        first_id = run.id = part_of or _launchers_id(home, command) or run.id
        gone = _whereabouts(home, first_id)
        if gone:
            run.id, run.attempt = gone.run, gone.attempt
        if _restarts() != (gone.restarts if gone else (0, 0)):
            least = max(sum(_restarts()), run.attempt + 1)
            run.attempt = _claim(home, ("attempts", run.id), _restarts(), least)
            note_move(home, first_id, run)
    return run


def rank() -> int:
    """By the environment. A process group, once there is one, knows better."""
    if spawned := _spawn_index():
        return spawned[0]
    # An interactive shell or a batch script is task 0 to Slurm, whatever it goes on to launch.
    slurm = ["SLURM_PROCID"] if _slurm_tasks() > 1 or "LOCAL_RANK" not in os.environ else []
    names = ["RANK", *slurm, "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK"]
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), 0)


def world_size() -> int:
    """By the environment, as `rank` is."""
    return max(_number("WORLD_SIZE") or _number("OMPI_COMM_WORLD_SIZE") or _slurm_tasks(), 1)


def is_spawned_rank() -> bool:
    return _spawn_index() is not None


def note_move(home: Home, first_id: str, run: Run, *, interrupted: bool = False) -> None:
    """Lets a supervisor, or a restarted worker, follow the processes that began as `first_id`."""
    _write(home, ("whereabouts", first_id), _Whereabouts(run.id, run.attempt, _restarts(), interrupted))


def latest(home: Home, run: Run) -> Run:
    gone = _whereabouts(home, run.id)
    return replace(run, id=gone.run, attempt=gone.attempt) if gone else run


def endings(home: Home, run: Run) -> list[Run]:
    """What a supervisor tells once its command has ended. The last is the run that the training was part of."""
    gone = _whereabouts(home, run.id)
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


def _launchers_id(home: Home, command: Sequence[str]) -> str | None:
    launch, job = _launch(), os.environ.get("SLURM_JOB_ID")
    if launch is None and job is None:
        return None
    what = (_without_placement(command), _login_name())
    # The nth time that one rank runs this command belongs with the nth time that each of the others does.
    turn = _claim(home, ("turns", launch, what, _restarts(), rank()), new_id()) if launch else new_id()
    if job is None:
        return _digest(launch, what, turn)
    # After a requeue the steps and processes are new. The job's nth run of this command continues the earlier nth.
    in_job = (os.environ.get("SLURM_CLUSTER_NAME"), job, what)
    return _digest(in_job, _claim(home, ("launches", in_job, _restarts()[0]), (launch, turn)))


def _launch() -> tuple[object, ...] | None:
    """What the ranks that were started together have in common, and no other process has."""
    if (spawned := _spawn_index()) and (parent := multiprocessing.parent_process()):
        return (*_process_identity(psutil.Process(parent.pid)), spawned[1])
    if _slurm_tasks() > 1:
        return tuple(os.environ.get(f"SLURM_{name}") for name in ("CLUSTER_NAME", "JOB_ID", "STEP_ID"))
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return (*_process_identity(_elastic_agent()), os.environ["TORCHELASTIC_RUN_ID"])
    return None


def _spawn_index() -> tuple[int, int] | None:
    """In a worker of torch's `mp.spawn`: its index, and the number that the parent gave to the first worker."""
    process = vars(multiprocessing.current_process())
    if getattr(process.get("_target"), "__module__", None) != "torch.multiprocessing.spawn":
        return None
    index = process["_args"][1]
    return index, process["_identity"][-1] - index


def _elastic_agent() -> psutil.Process:
    """A shell, or the launcher of a Windows virtual environment, may stand between torchrun and its worker."""
    ancestors = psutil.Process().parents()
    for ancestor in ancestors:
        with contextlib.suppress(psutil.AccessDenied):
            if "TORCHELASTIC_RUN_ID" not in ancestor.environ():
                return ancestor
    return psutil.Process()


def _process_identity(process: psutil.Process) -> tuple[object, ...]:
    return socket.gethostname(), processes.place(), process.pid, processes.birth(process.pid)


def _slurm_tasks() -> int:
    """In this job step. A batch script has SLURM_NTASKS too, but runs once."""
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return _number("SLURM_STEP_NUM_TASKS")
    return _number("SLURM_NTASKS") if "SLURM_STEP_ID" in os.environ or _number("SLURM_PROCID") else 1


def _restarts() -> tuple[int, int]:
    return _number("SLURM_RESTART_COUNT"), _number("TORCHELASTIC_RESTART_COUNT")


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _without_placement(command: Sequence[str]) -> list[str]:
    kept, words = [], iter(command)
    for word in words:
        if not (flag := _PLACEMENT_FLAG.fullmatch(word)):
            kept.append(word)
        elif not flag["value"]:
            next(words, None)
    return kept


def _login_name() -> str | None:
    # A container may run under a user id that has no name.
    with contextlib.suppress(OSError, KeyError, ImportError):
        return getpass.getuser()
    return None


def _resolved(path: str) -> str:
    return path if "://" in path else os.path.normcase(os.path.realpath(path))


def _whereabouts(home: Home, first_id: str) -> _Whereabouts | None:
    return _read(home, ("whereabouts", first_id), _Whereabouts)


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
        write_private(_folder(home) / f"{_digest(key)}.json", msgspec.json.encode(record))


def _read(home: Home, key: object, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode((home.root / "identities" / f"{_digest(key)}.json").read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError):
        return None


def _folder(home: Home) -> Path:
    home.root.mkdir(mode=0o700, parents=True, exist_ok=True)
    (home.root / "identities").mkdir(mode=0o700, exist_ok=True)
    return home.root / "identities"


def _digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:12]
