"""What torchrun, Slurm, MPI and `mp.spawn` tell a process about its place among the ranks."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import re
from collections.abc import Sequence

import psutil

from stepwatch.system import processes

# These differ between the nodes of one job, or between its attempts.
_PLACEMENT_FLAG = re.compile(r"--([\w-]*rank|(master|rdzv|main[-_]process)[\w-]*)(?P<value>=.*)?")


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


def this_launch() -> tuple[object, ...] | None:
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
    return processes.host(), processes.place(), process.pid, processes.birth(process.pid)


def _slurm_tasks() -> int:
    """In this job step. A batch script has SLURM_NTASKS too, but runs once."""
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return _number("SLURM_STEP_NUM_TASKS")
    return _number("SLURM_NTASKS") if "SLURM_STEP_ID" in os.environ or _number("SLURM_PROCID") else 1


def restarts() -> tuple[int, int]:
    return _number("SLURM_RESTART_COUNT"), _number("TORCHELASTIC_RESTART_COUNT")


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def without_placement(command: Sequence[str]) -> list[str]:
    kept, words = [], iter(command)
    for word in words:
        if not (flag := _PLACEMENT_FLAG.fullmatch(word)):
            kept.append(word)
        elif not flag["value"]:
            next(words, None)
    return kept
