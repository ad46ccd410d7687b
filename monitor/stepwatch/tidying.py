"""Keeps a home's files within bounds. The database is the daemon's to thin."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from stepwatch import spool
from stepwatch.errors import StepwatchError
from stepwatch.home import STATE_FILE, Home
from stepwatch.settings import Limits
from stepwatch.snapshots import read_manifest, write_manifest_without_weights

DAY = 86400
UNDELIVERABLE_DAYS = 30
IDENTITY_DAYS = 365
MOST_LAUNCHES = 5000
LARGEST_LOG = 5 * 2**20


def tidy_files(home: Home, limits: Limits) -> None:
    _enforce_snapshot_quota(home, limits.snapshots_mb * 1e6)
    elsewhere = spool.folders_for_other_daemons(home)
    for folder in (home.root, home.spool, home.snapshots, home.launches, *elsewhere):
        _remove_older(folder.glob(".*.partial"), DAY)
    _remove_older(home.snapshots.glob("*/.*.partial"), DAY)
    _remove_older(home.replies.glob("*"), DAY)
    _remove_older(home.spool.glob("*.refused"), UNDELIVERABLE_DAYS * DAY)
    for changed_at, path in _with_times(path for folder in elsewhere for path in spool.files(folder)):
        if time.time() - changed_at > UNDELIVERABLE_DAYS * DAY:
            spool.expire(path)
    _remove_older(home.spool.glob("to-*/*"), UNDELIVERABLE_DAYS * DAY)
    _remove_older(home.root.glob("identities/*"), IDENTITY_DAYS * DAY)
    # Each node of a cluster leaves its own.
    _remove_older(home.root.glob("*.log"), UNDELIVERABLE_DAYS * DAY, unless_in_use=home.service_file("daemon", "log"))
    if len(launches := list(home.launches.glob("*"))) > MOST_LAUNCHES:
        for path in _oldest_first(launches)[:-MOST_LAUNCHES]:
            _remove(path)
    for log in home.root.glob("*.log"):
        _shorten(log)


def snapshot_bytes(home: Home) -> int:
    return sum(map(_size, home.snapshots.glob("[!.]*")))


def remove_run_files(home: Home, run: str, incidents: Iterable[str]) -> None:
    for path in (home.launches / f"{run}.json", *(home.snapshots / incident for incident in incidents)):
        _remove(path)
    # A daemon that starts would find the run again in these.
    for folder in spool.folders_for_other_daemons(home):
        for path in spool.files(folder):
            with contextlib.suppress(OSError, StepwatchError):
                if spool.read(path).run.id == run:
                    spool.remove(path)


def _enforce_snapshot_quota(home: Home, quota: float) -> None:
    """Oldest first, the weights go, and then whole snapshots. The newest fault's always stays whole."""
    folders = _oldest_first(home.snapshots.glob("[!.]*"))
    excess = sum(map(_size, folders)) - quota
    if excess <= 0:
        return
    spared = {folders[-1], next(filter(_is_of_a_fault, reversed(folders)), None)}
    folders = [folder for folder in folders if folder not in spared]
    for folder in folders:
        if excess > 0 and (folder / STATE_FILE).exists():
            excess -= _size(folder)
            _remove_weights(folder)
            excess += _size(folder)
    for folder in folders:
        if excess > 0:
            excess -= _size(folder)
            _remove(folder)


def _is_of_a_fault(folder: Path) -> bool:
    try:
        return read_manifest(folder).incident.severity == "fault"
    except StepwatchError:
        return False


def _remove_weights(folder: Path) -> None:
    with contextlib.suppress(OSError, StepwatchError):
        manifest, times = read_manifest(folder), folder.stat()
        (folder / STATE_FILE).unlink()
        write_manifest_without_weights(folder, manifest)
        # It keeps its place in the order of age.
        os.utime(folder, (times.st_atime, times.st_mtime))


def _shorten(log: Path) -> None:
    """In place, because its writer keeps it open."""
    with contextlib.suppress(OSError):
        if log.stat().st_size > LARGEST_LOG:
            with log.open("r+b") as file:
                file.seek(-LARGEST_LOG // 5, os.SEEK_END)
                tail = file.read().partition(b"\n")[2]
                file.seek(0)
                file.write(tail)
                file.truncate()


def _size(folder: Path) -> int:
    try:
        return sum(path.stat().st_size for path in folder.iterdir())
    except OSError:
        return 0


def _with_times(paths: Iterable[Path]) -> Iterator[tuple[float, Path]]:
    for path in paths:
        with contextlib.suppress(OSError):
            yield path.lstat().st_mtime, path


def _oldest_first(paths: Iterable[Path]) -> list[Path]:
    return [path for _, path in sorted(_with_times(paths))]


def _remove_older(paths: Iterable[Path], seconds: float, unless_in_use: Path | None = None) -> None:
    for changed_at, path in _with_times(paths):
        if time.time() - changed_at > seconds and path != unless_in_use:
            _remove(path)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
