"""Makes a sandbox's scratch folder, picks the best method that works here, and cleans up."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from stepwatch.errors import StepwatchError
from stepwatch.sandbox import programs, trackers
from stepwatch.sandbox.plan import VARIABLE, Plan, is_within

_LAUNCHER = [sys.executable, "-I", "-S", str(Path(__file__).with_name("launcher.py"))]
_TRIAL_SECONDS = 30
_LONGEST_TEMP_PATH = 40
"""Loader workers make sockets below it, and a socket's path has about 100 bytes."""
_COMPILER_CACHES = (
    *("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR"),
    *("NUMBA_CACHE_DIR", "CUPY_CACHE_DIR", "CCACHE_DIR"),
)
_PROTECTION = {
    "overlay": "it runs on a private overlay, so the files that it writes are thrown away",
    "landlock": "it runs under Landlock, so the kernel refuses to let it change your files",
    "audit": "this system offers neither an overlay nor Landlock, so only Python's audit hooks protect your files. "
    "A shell script or a C library could still change them",
}


class Sandbox:
    def __init__(self, plan: Plan, overlays: list[str]) -> None:
        self._plan, self._overlays = plan, overlays
        self.protection = _PROTECTION[plan.method]
        """One sentence for the user."""
        self.is_enforced = plan.method != "audit"
        """Whether the kernel stands behind it. If not, ask the user before starting anything."""
        self.folder = Path(plan.scratch)
        """What the command writes here can be read from outside, until the sandbox is closed."""

    def wrap(self, command: list[str], environment: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        environment = trackers.switched_off(environment) | self._writable_folders(environment)
        if os.name == "posix":
            environment |= programs.shadow(environment, self.folder / "bin")
        environment[VARIABLE] = self._plan.encode()
        # We end the script with no exit handlers, and Python would then warn that its workers' locks have leaked.
        filters = [environment.get("PYTHONWARNINGS"), "ignore:resource_tracker:UserWarning"]
        environment["PYTHONWARNINGS"] = ",".join(filter(None, filters))
        return [*_LAUNCHER, *command] if self.is_enforced else command, environment

    def _writable_folders(self, environment: dict[str, str]) -> dict[str, str]:
        """Compilers and other programs need a temporary folder and caches that they can really write to."""
        temp = environment.get("TMPDIR") or tempfile.gettempdir()
        usual = [temp, environment.get("HOME", "/"), *filter(None, map(environment.get, _COMPILER_CACHES))]
        if all(any(is_within(os.path.realpath(path), top) for top in self._overlays) for path in usual):
            return {}
        private = self.folder / "t"
        private.mkdir(exist_ok=True)
        # Cluster jobs stage their data in $TMPDIR.
        with contextlib.suppress(OSError):
            for entry in Path(temp).absolute().iterdir():
                if not entry.name.startswith((self.folder.name, "torchinductor_")):
                    (private / entry.name).symlink_to(entry)
        caches = {name: str(self.folder / "caches" / name.lower()) for name in _COMPILER_CACHES}
        return caches | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(private))


@contextlib.contextmanager
def prepare(directory: str) -> Iterator[Sandbox]:
    """A sandbox for a command that starts in `directory`."""
    try:
        is_long = len(tempfile.gettempdir()) > _LONGEST_TEMP_PATH and os.name == "posix" and os.access("/tmp", os.W_OK)
        scratch = os.path.realpath(tempfile.mkdtemp(prefix="stepwatch-", dir="/tmp" if is_long else None))
    except OSError as error:
        raise StepwatchError(f"cannot make a temporary folder ({error.strerror}); set TMPDIR") from None
    try:
        yield _best_sandbox(scratch, os.path.realpath(directory))
    finally:
        _remove(scratch)


def _best_sandbox(scratch: str, directory: str) -> Sandbox:
    """Only a trial tells: seccomp, AppArmor and sysctls each forbid a different step."""
    plans = [
        Plan("overlay", scratch, directory, pid_namespace=True),
        # A container that masks parts of /proc lets no one mount another.
        Plan("overlay", scratch, directory),
        Plan("landlock", scratch, directory),
    ]
    for plan in plans if sys.platform == "linux" else []:
        with contextlib.suppress(subprocess.SubprocessError):
            environment = os.environ | {VARIABLE: plan.encode()}
            trial = subprocess.run(_LAUNCHER, env=environment, capture_output=True, timeout=_TRIAL_SECONDS, check=True)
            return Sandbox(plan, json.loads(trial.stdout))
    return Sandbox(Plan("audit", scratch, directory), [])


def _remove(scratch: str) -> None:
    # Not TemporaryDirectory: in older Pythons its cleanup changes the mode of files that links point to.
    for parent, names, _ in os.walk(scratch):
        for folder in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not folder.is_symlink():
                    folder.chmod(0o700)
    shutil.rmtree(scratch, ignore_errors=True)
