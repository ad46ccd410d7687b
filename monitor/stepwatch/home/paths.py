"""The folder that holds all state, and the private files in it."""

from __future__ import annotations

import errno
import json
import os
import re
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from stepwatch.errors import StepwatchError
from stepwatch.schema.records import new_id
from stepwatch.system import processes
from stepwatch.text import redaction

MANIFEST_FILE = "snapshot.json"
BATCH_FILE = "batch.safetensors"
CONTEXT_FILE = "context.safetensors"
STATE_FILE = "state.safetensors"
UPLOADED_FILES = (BATCH_FILE, MANIFEST_FILE, CONTEXT_FILE)
"""What a daemon with another home gets of a snapshot. The weights stay where the run was."""

_REPLACE_RETRIES = 100

ID = "[0-9a-f]{12}"
"""The pattern of the ids and digests that stepwatch puts into file names."""

_NETWORK_FILE_SYSTEM = re.compile(
    r"nfs|cifs|smb|afp|afs|webdav|lustre|gpfs|beegfs|ceph|gluster|panfs|weka|pvfs|ocfs|gfs2|9p|drvfs|vboxsf|vmhgfs"
    r"|prl_fs|virtiofs|fakeowner|(mac|osx)?fuse(?!blk|\.fuse-overlayfs)"
)

# A replay is one process, and must not take itself for a rank of the job.
_PLACEMENT = re.compile(r"STEPWATCH_|SLURM_|TORCHELASTIC_|MASTER_|(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)$")


class HomeIsFull(StepwatchError):
    """Its disk, or its owner's quota."""


class Launch(msgspec.Struct, kw_only=True):
    """How a run was started. Its webhook is a secret, so it never passes through the API or a snapshot.

    Its presence in this home is also what permits running `command` or calling `webhook`.
    """

    command: list[str] | None
    directory: str
    environment: dict[str, str]
    webhook: str | None = None
    webhook_is_explicit: bool = False
    """A flag or an argument gave it, so no file or variable replaces it."""
    redacted: bool = False
    """Whether placeholders stand for secrets in `command`."""
    screened: bool = False
    """Whether `environment` holds only values that are known to be harmless."""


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

    @property
    def replies(self) -> Path:
        return self.root / "replies"

    @property
    def status_dirs(self) -> Path:
        return self.root / "processes"

    @property
    def first_batches(self) -> Path:
        return self.root / "first-batches"

    @property
    def lease(self) -> Path:
        return self.root / "lease"

    @property
    def limits(self) -> Path:
        return self.root / "limits.toml"

    def excluded(self, run: str) -> Path:
        """The samples that `recover` has kept out of a run."""
        return self.root / "excluded" / f"{run}.txt"

    def service_file(self, service: str, suffix: str) -> Path:
        # A home may be shared by several hosts, and a port or a process id means something on only one.
        return self.root / f"{service}-{processes.host()}.{suffix}"

    def prepare(self) -> Home:
        try:
            for folder in (self.root, self.spool, self.snapshots, self.launches, self.replies, self.lease):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.root).close()
        except OSError as error:
            raise self.unwritable(error) from None
        return self

    def unwritable(self, error: OSError) -> StepwatchError:
        kind = HomeIsFull if error.errno in (errno.ENOSPC, errno.EDQUOT) else StepwatchError
        return kind(f"cannot write to {self.root} ({error.strerror}); set STEPWATCH_HOME to a writable folder")

    def save_launch(self, run: str, launch: Launch) -> None:
        if not launch.screened:
            launch = _screened(launch)
        # The standard encoder keeps file names that are not valid Unicode.
        write_private(self.launches / f"{run}.json", json.dumps(msgspec.to_builtins(launch)).encode())

    def launch(self, run: str) -> Launch | None:
        try:
            return msgspec.convert(json.loads((self.launches / f"{run}.json").read_bytes()), Launch)
        except (OSError, ValueError):
            return None


def _screened(launch: Launch) -> Launch:
    command, secrets = redaction.redact(launch.command or [], launch.environment)
    harmless = redaction.harmless_variables(launch.environment, launch.directory, secrets)
    return msgspec.structs.replace(
        launch,
        command=command or None,
        environment={name: value for name, value in harmless.items() if not _PLACEMENT.match(name)},
        redacted=launch.redacted or bool(secrets),
        screened=True,
    )


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def is_spool_only() -> bool:
    return is_switched_on("STEPWATCH_SPOOL_ONLY")


def daemon_url() -> str | None:
    """The daemon that takes the place of the home's own."""
    return None if is_spool_only() else os.environ.get("STEPWATCH_URL", "").strip().rstrip("/") or None


def is_on_network(path: Path) -> bool:
    """Whether the file system is one that several hosts, or a host and its virtual machine, share."""
    path = path.resolve()
    # On Windows, resolving turns a mapped drive into its server's name.
    if path.drive.startswith("\\\\"):
        return True
    try:
        mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    except OSError:
        return False
    # Of two mounts on one folder, the later hides the earlier.
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and _NETWORK_FILE_SYSTEM.match(nearest.fstype.lower()) is not None


def entries(folder: Path, pattern: str, *, folders: bool = False) -> list[Path]:
    """The regular files, or else the folders, whose whole name matches. Links are left out."""
    matches = re.compile(pattern, re.S).fullmatch
    try:
        with os.scandir(folder) as listing:
            names = [
                entry.name
                for entry in listing
                if matches(entry.name) and (entry.is_dir if folders else entry.is_file)(follow_symlinks=False)
            ]
    except OSError:
        return []
    return [folder / name for name in sorted(names)]


def private(path: str, flags: int) -> int:
    """An opener for a file that only its owner can read."""
    return os.open(path, flags, 0o600)


def _replace(new: Path, old: Path) -> None:
    """Windows refuses for as long as someone reads the old file."""
    for _ in range(_REPLACE_RETRIES if sys.platform == "win32" else 0):
        try:
            new.replace(old)
            return
        except PermissionError:
            time.sleep(0.02)
    new.replace(old)


def write_private(path: Path, data: bytes) -> None:
    """Write a file that only its owner can read, and that is either whole or absent."""
    partial = path.with_name(f".{new_id()}.partial")
    try:
        with open(partial, "xb", opener=private) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
