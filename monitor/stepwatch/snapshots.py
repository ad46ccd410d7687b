"""Finds a snapshot's folder and reads its manifest. This needs neither torch nor a daemon."""

from __future__ import annotations

import os
from pathlib import Path

import msgspec

from stepwatch.errors import StepwatchError
from stepwatch.home import MANIFEST_FILE, Home
from stepwatch.records import SNAPSHOT_VERSION, Manifest, from_json


class _Versioned(msgspec.Struct):
    version: int


def find_snapshot(home: Home, wanted: str | os.PathLike[str]) -> Path:
    """`wanted` is a folder, an incident's id, a unique prefix of one, or "last"."""
    name = os.fspath(wanted)
    if name and Path(name, MANIFEST_FILE).is_file():
        return Path(name).absolute()
    folders = [path.parent for path in home.snapshots.glob(f"[!.]*/{MANIFEST_FILE}")]
    if name == "last" and folders:
        incidents = {folder: read_manifest(folder).incident for folder in folders}
        run = max(incidents.values(), key=lambda incident: incident.time).run
        # Within the latest run a fault comes before a later warning, whose snapshot holds only a batch.
        ranks = {folder: (i.run == run, i.severity == "fault", i.time) for folder, i in incidents.items()}
        return max(folders, key=ranks.__getitem__)
    matches = [folder for folder in folders if name and folder.name.startswith(name)]
    if len(matches) > 1:
        raise StepwatchError(f"{name!r} matches {len(matches)} snapshots; type more of the id")
    if not matches:
        raise StepwatchError(f"there is no snapshot {name!r} in {home.snapshots}")
    return matches[0]


def read_manifest(folder: Path) -> Manifest:
    try:
        return parse_manifest((folder / MANIFEST_FILE).read_bytes())
    except (OSError, StepwatchError) as error:
        raise StepwatchError(f"cannot read the snapshot in {folder}: {error}") from None


def parse_manifest(data: bytes) -> Manifest:
    try:
        if (version := from_json(data, _Versioned).version) > SNAPSHOT_VERSION:
            raise StepwatchError(f"it was written by a newer stepwatch (format {version}); upgrade stepwatch")
        return from_json(data, Manifest)
    except (ValueError, RecursionError) as error:
        raise StepwatchError(f"{MANIFEST_FILE} is damaged ({error})") from None
