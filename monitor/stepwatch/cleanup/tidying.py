"""Keeps stepwatch's own files in a home within bounds. The database is the daemon's to thin."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from stepwatch.cleanup import inventory
from stepwatch.errors import StepwatchError
from stepwatch.home import identity, spool
from stepwatch.home.paths import STATE_FILE, Home, entries
from stepwatch.home.snapshots import read_manifest, write_manifest_without_weights
from stepwatch.schema.records import Incident
from stepwatch.settings import Limits

DAY = 86400
UNDELIVERABLE_DAYS = 30
IDENTITY_DAYS = 365
MOST_LAUNCHES = 5000
LARGEST_LOG = 5 * 2**20


def tidy_files(home: Home, limits: Limits) -> None:
    snapshots = inventory.snapshots(home)
    _enforce_snapshot_quota(snapshots, limits.snapshots_mb * 1e6)
    for folder in _older(inventory.partial_snapshots(home), DAY):
        _remove_snapshot(folder)
    for folder in (home.root, home.snapshots, home.launches, *inventory.spool_folders(home), *snapshots):
        _remove(_older(inventory.partial_files(folder), DAY))
    _remove(_older([*inventory.replies(home), *inventory.partial_files(home.replies)], DAY))
    for path in _older(inventory.possible_identities(home), IDENTITY_DAYS * DAY):
        identity.remove(path)
    _tidy_spool(home)
    _tidy_launches(home, {incident.run for incident in snapshots.values() if incident})
    _tidy_logs(home)


def snapshot_bytes(home: Home) -> int:
    return sum(map(_size, inventory.snapshots(home)))


def remove_run_files(home: Home, run: str, incidents: Iterable[str]) -> None:
    if home.launch(run) and not (launch := home.launches / f"{run}.json").is_symlink():
        _remove([launch])
    ids = set(incidents)
    for folder in inventory.snapshots_of(home, ids):
        _remove_snapshot(folder)
    # A daemon that starts would find the run again in these.
    for folder in spool.folders_for_other_daemons(home):
        _remove(note for note in spool.files(folder, [spool.SNAPSHOT]) if spool.incident_of(note) in ids)
        for path in spool.files(folder):
            with contextlib.suppress(OSError, StepwatchError):
                if spool.read(path).run.id == run:
                    spool.remove(path)


def _enforce_snapshot_quota(snapshots: Mapping[Path, Incident | None], quota: float) -> None:
    """Oldest first, the weights go, and then whole snapshots. The newest fault's always stays whole."""
    folders = _oldest_first(snapshots)
    excess = sum(map(_size, folders)) - quota
    if excess <= 0:
        return
    faults = [folder for folder in folders if (incident := snapshots[folder]) and incident.severity == "fault"]
    folders = [folder for folder in folders[:-1] if folder not in faults[-1:]]
    for folder in folders:
        if excess > 0 and folder / STATE_FILE in inventory.snapshot_files(folder):
            excess -= _size(folder)
            _remove_weights(folder)
            excess += _size(folder)
    for folder in folders:
        if excess > 0:
            excess -= _size(folder)
            _remove_snapshot(folder)


def _remove_weights(folder: Path) -> None:
    with contextlib.suppress(OSError, StepwatchError):
        manifest, times = read_manifest(folder), folder.stat()
        (folder / STATE_FILE).unlink()
        write_manifest_without_weights(folder, manifest)
        # It keeps its place in the order of age.
        os.utime(folder, (times.st_atime, times.st_mtime))


def _remove_snapshot(folder: Path) -> None:
    """The folder stays if it holds anything else."""
    _remove(inventory.snapshot_files(folder))
    with contextlib.suppress(OSError):
        folder.rmdir()


def _tidy_spool(home: Home) -> None:
    """An incident, and the note to upload its snapshot, wait for as long as it takes."""
    _remove(_older(spool.dropped(home), UNDELIVERABLE_DAYS * DAY))
    for folder in spool.folders_for_other_daemons(home):
        for path in _older(spool.files(folder, [spool.ROUTINE]), UNDELIVERABLE_DAYS * DAY):
            spool.expire(path)


def _tidy_launches(home: Home, runs_with_snapshots: set[str]) -> None:
    launches = []
    for path, changed_at in _with_times(inventory.possible_launches(home)):
        with contextlib.suppress(OSError):
            if _screen_launch(home, path, changed_at):
                launches.append((changed_at, path))
    # A live run needs its webhook, and a snapshot its command.
    needed = runs_with_snapshots | {
        directory.name.partition("-")[0] for directory in entries(home.status_dirs, ".*", folders=True)
    }
    _remove(path for _, path in sorted(launches)[:-MOST_LAUNCHES] if path.stem not in needed)


@functools.lru_cache(maxsize=2 * MOST_LAUNCHES)
def _screen_launch(home: Home, path: Path, changed_at: float) -> bool:
    """Whether it is a launch. Takes out the passwords that an earlier release stored with the environment.

    Cached, so that a daemon does not read them all each minute.
    """
    launch = home.launch(path.stem)
    if launch and not launch.screened:
        home.save_launch(path.stem, launch)
        os.utime(path, (changed_at, changed_at))
    return launch is not None


def _tidy_logs(home: Home) -> None:
    logs = list(inventory.logs(home))
    _remove(log for log in _older(logs, UNDELIVERABLE_DAYS * DAY) if log != home.service_file("daemon", "log"))
    for log in logs:
        _shorten(log)


def _shorten(log: Path) -> None:
    """In place, because its writer keeps it open."""
    with contextlib.suppress(OSError):
        if log.stat().st_size > LARGEST_LOG:
            with log.open("r+b") as file:
                file.seek(-LARGEST_LOG // 5, os.SEEK_END)
                tail = file.read().partition(b"\n")[2]
                file.seek(0)
                # By which other hosts still know the log for ours.
                file.write(b"stepwatch: earlier lines were cut\n" + tail)
                file.truncate()


def _size(folder: Path) -> int:
    try:
        return sum(path.stat().st_size for path in inventory.snapshot_files(folder))
    except OSError:
        return 0


def _with_times(paths: Iterable[Path]) -> Iterator[tuple[Path, float]]:
    for path in paths:
        with contextlib.suppress(OSError):
            yield path, path.lstat().st_mtime


def _oldest_first(paths: Iterable[Path]) -> list[Path]:
    return [path for path, _ in sorted(_with_times(paths), key=lambda pair: pair[1])]


def _older(paths: Iterable[Path], seconds: float) -> list[Path]:
    return [path for path, changed_at in _with_times(paths) if time.time() - changed_at > seconds]


def _remove(files: Iterable[Path]) -> None:
    for path in files:
        with contextlib.suppress(OSError):
            path.unlink()
