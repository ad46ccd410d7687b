"""Starts the user's program as a child that behaves as if the shell had started it."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

from stepwatch.cli.supervise import lifetime, signals
from stepwatch.errors import StepwatchError, UsageError
from stepwatch.transport.services import BOOT_FOLDER

_PYTHON_FLAGS = ("-u", "-B", "-O", "-OO", "-b", "-bb", "-s", "-P")


class Target(NamedTuple):
    command: list[str]
    name: str
    script: str | None = None


class Exit(NamedTuple):
    pid: int
    status: int
    """Negative for a signal."""


def parse_target(words: Sequence[str], is_command: bool = False) -> Target:
    if not words:
        raise UsageError("name a script to run, as in: stepwatch run train.py")
    if is_command and not words[0].endswith(".py") and not words[0].startswith("-"):
        if not shutil.which(words[0]):
            raise StepwatchError(f"there is no command {words[0]!r}")
        script = next((word for word in words if word.endswith(".py")), None)
        return Target(list(words), Path(script or words[0]).stem, script and str(Path(script).absolute()))
    rest = list(words)
    while rest[:1] and (rest[0] in _PYTHON_FLAGS or rest[0].startswith(("-X", "-W"))):
        del rest[: 2 if rest[0] in ("-X", "-W") else 1]
    command = [sys.executable, *words]
    if rest[:1] in (["-m"], ["-c"]) and len(rest) > 1:
        script = next((word for word in rest[2:] if word.endswith(".py")), None)
        return Target(command, Path(script).stem if script else rest[1] if rest[0] == "-m" else "python")
    if not rest or rest[0] in ("-m", "-c"):
        raise UsageError(f"{words[-1]} must be followed by what to run")
    if rest[0].startswith("-"):
        raise UsageError(f"no such option: {rest[0].partition('=')[0]} (see stepwatch run --help)")
    if not Path(rest[0]).exists():
        hint = f"; to run that command, write: stepwatch run -- {rest[0]} ..." if shutil.which(rest[0]) else ""
        if rest[0] in ("python", "python3"):
            hint = f"; leave out the word {rest[0]}, as in: stepwatch run train.py"
        raise StepwatchError(f"there is no script {rest[0]}{hint}")
    if rest[0].endswith(".ipynb"):
        raise StepwatchError(f"{rest[0]} is a notebook; call stepwatch.watch() in its first cell")
    if rest[0].endswith((".sh", ".sbatch")):
        raise StepwatchError(f"{rest[0]} is not Python; write: stepwatch run -- bash {rest[0]}")
    return Target(command, Path(rest[0]).absolute().stem, str(Path(rest[0]).absolute()))


def with_boot(environment: dict[str, str]) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [BOOT_FOLDER, environment.get("PYTHONPATH")]))
    return environment | {"PYTHONPATH": path, "STEPWATCH_BOOT": BOOT_FOLDER}


def run_child(
    command: list[str], environment: dict[str, str], directory: str | None = None, stdout: IO[str] | None = None
) -> int:
    with started(command, environment, lambda: None, directory, stdout) as child:
        return child.wait()


@contextlib.contextmanager
def started(
    command: list[str],
    environment: dict[str, str],
    on_sigterm: Callable[[], None],
    directory: str | None = None,
    stdout: IO[str] | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Signals sent to this process are passed on to the child, and SIGKILL ends both."""
    tie = lifetime.parent_death_signal()
    command, environment = _without_venv_launcher(command, environment)
    try:
        child = subprocess.Popen(
            command, env=environment, cwd=directory, stdout=stdout, close_fds=False, preexec_fn=tie
        )
    except OSError as error:
        raise StepwatchError(f"cannot start {error.filename or command[0]}: {error.strerror}") from None
    lifetime.put_in_a_job(child.pid)
    with signals.forwarded(child, command, on_sigterm, is_tied=tie is not None):
        try:
            yield child
        finally:
            # An error of ours must not end this process, and with it the training.
            child.wait()


def _without_venv_launcher(command: list[str], environment: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """On Windows a virtual environment's python.exe only starts the real one, which would then not be our child.

    `multiprocessing` gets round it in the same way.
    """
    real = getattr(sys, "_base_executable", sys.executable)
    if sys.platform != "win32" or real == sys.executable or command[0] != sys.executable:
        return command, environment
    return [real, *command[1:]], environment | {"__PYVENV_LAUNCHER__": sys.executable}


def exit_like(status: int) -> NoReturn:
    """End as the child ended, so that shells and schedulers see no difference."""
    if status < 0 and sys.platform != "win32":
        import resource

        sys.stdout.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    # Windows reports its status codes unsigned, and sys.exit takes them signed.
    sys.exit(status - 2**32 if status >= 2**31 else status)
