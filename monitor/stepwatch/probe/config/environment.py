"""What surrounds the script: its libraries, its commit, and the environment variables that it reads."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import IO

from stepwatch.schema.records import Config
from stepwatch.text import redaction

GIT_SECONDS = 20
_READ_VARIABLE = re.compile(r"""(?:environ\[|environ\.get\(|getenv\()\s*["'](\w+)["']""")
_OF_ONE_LAUNCH = re.compile(r"(\w+_)?RANK|MASTER_\w+|SLURM_\w+|STEPWATCH_\w+|CUDA_VISIBLE_DEVICES|PATH|HOME|PWD")


def versions() -> Config:
    found: Config = {"version.python": platform.python_version()}
    modules = sys.modules.copy()
    for name in sorted({*filter(str.isidentifier, modules)} - sys.stdlib_module_names):
        if not name.startswith("_") and issubclass(type(module := modules[name]), ModuleType):
            # Through __dict__, because asking a lazy module for an attribute imports it.
            version = object.__getattribute__(module, "__dict__").get("__version__")
            if isinstance(version, str):
                found[f"version.{name}"] = str(version)[:64]
    return found


def variables(sources: Iterable[str]) -> Config:
    """Only values that are known to be harmless, such as numbers and switches."""
    names = {name for text in sources for name in _variables_read(text) if not _OF_ONE_LAUNCH.fullmatch(name)}
    values = {name: value for name in sorted(names) if (value := os.environ.get(name)) is not None}
    return {f"env.{name}": value for name, value in redaction.harmless_variables(values, "", ()).items()}


@functools.lru_cache(maxsize=1024)
def _variables_read(source: str) -> list[str]:
    return _READ_VARIABLE.findall(source) if "environ" in source or "getenv" in source else []


def is_in_git(folder: Path) -> bool:
    return any(os.path.exists(each / ".git") for each in (folder, *folder.parents))  # noqa: PTH110


def ask_for_commit(folder: Path) -> Callable[[], Config]:
    """Starts git, and returns what waits for its answer. That is empty where git is missing, fails or is too slow.

    Call it on the training thread, for the reason that `background.training_paused` gives.
    """
    if not (git := shutil.which("git")):
        return dict
    # Left to itself, `git status` writes the index and may start a monitor of the file system.
    command = [git, "--no-optional-locks", "-c", "core.fsmonitor=", "status", "--porcelain=v2", "--branch", "-uno"]
    with contextlib.suppress(OSError, RuntimeError), contextlib.ExitStack() as on_failure:
        # Not a pipe, which a loader's worker that is forked meanwhile would hold open.
        output = on_failure.enter_context(tempfile.TemporaryFile())
        process = subprocess.Popen(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.DEVNULL,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        on_failure.pop_all()
        return functools.partial(_answer_of, process, output)
    return dict


def _answer_of(git: subprocess.Popen[bytes], output: IO[bytes]) -> Config:
    """Untracked files do not make a tree dirty."""
    with output, git:
        with contextlib.suppress(subprocess.TimeoutExpired):
            git.wait(GIT_SECONDS)
        if git.returncode != 0:
            git.kill()
            return {}
        output.seek(0)
        status = output.read()
    head = re.search(rb"^# branch\.oid ([0-9a-f]+)$", status, re.M)
    return {"git.commit": head[1].decode(), "git.dirty": bool(re.search(rb"^[12u] ", status, re.M))} if head else {}
