"""The folder that holds all state, and the private files in it."""

from __future__ import annotations

import json
import os
import re
import socket
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from stepwatch.errors import StepwatchError
from stepwatch.records import new_id

MANIFEST_FILE = "snapshot.json"
BATCH_FILE = "batch.safetensors"
CONTEXT_FILE = "context.safetensors"
STATE_FILE = "state.safetensors"

_SECRET_NAME = re.compile(r"token|secret|passw|credential|auth|key|cookie|session|proxy|webhook|url|dsn", re.I)
_LAUNCHER_NAME = re.compile(r"STEPWATCH_|SLURM_|TORCHELASTIC_|MASTER_|(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)$")


class Launch(msgspec.Struct, kw_only=True):
    """How a run was started. It may hold secrets, so it never passes through the API or a snapshot.

    Its presence in this home is also what permits running `command` or calling `webhook`.
    """

    command: list[str] | None
    directory: str
    environment: dict[str, str]
    webhook: str | None = None


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def current(cls) -> Home:
        return cls(Path(os.environ.get("STEPWATCH_HOME") or "~/.stepwatch").expanduser().absolute())

    @property
    def database(self) -> Path:
        return self.root / "stepwatch.db"

    @property
    def spool(self) -> Path:
        return self.root / "spool"

    @property
    def snapshots(self) -> Path:
        return self.root / "snapshots"

    @property
    def launches(self) -> Path:
        return self.root / "launches"

    def service_file(self, service: str, suffix: str) -> Path:
        # A home may be shared by several hosts, and a port or a process id means something on only one.
        return self.root / f"{service}-{socket.gethostname()}.{suffix}"

    def prepare(self) -> Home:
        try:
            for folder in (self.root, self.spool, self.snapshots, self.launches):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.root).close()
        except OSError as error:
            raise StepwatchError(
                f"cannot write to {self.root} ({error.strerror}); set STEPWATCH_HOME to a writable folder"
            ) from None
        return self

    def save_launch(self, run: str, launch: Launch) -> None:
        # The standard encoder keeps file names that are not valid Unicode.
        write_private(self.launches / f"{run}.json", json.dumps(msgspec.to_builtins(launch)).encode())

    def launch(self, run: str) -> Launch | None:
        try:
            return msgspec.convert(json.loads((self.launches / f"{run}.json").read_bytes()), Launch)
        except (OSError, ValueError):
            return None


def replayable_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables worth keeping for a replay: no likely secrets, and nothing that describes a launcher."""
    return {
        name: value
        for name, value in environment.items()
        if not (_SECRET_NAME.search(name) or _LAUNCHER_NAME.match(name))
    }


def write_private(path: Path, data: bytes) -> None:
    """Write a file that only its owner can read, and that is either whole or absent."""
    partial = path.with_name(f".{new_id()}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
