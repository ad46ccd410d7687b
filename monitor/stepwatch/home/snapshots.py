"""Finds a snapshot's folder and reads its manifest. This needs neither torch nor a daemon."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import msgspec

from stepwatch.errors import StepwatchError
from stepwatch.home.paths import MANIFEST_FILE, Home, write_private
from stepwatch.schema.records import SNAPSHOT_VERSION, Manifest, Node, from_json, to_json

LARGEST_MANIFEST = 64 * 2**20
LARGEST_UPLOAD = 512 * 2**20
DEEPEST_NODE = 64


class _Versioned(msgspec.Struct):
    version: int


def find_snapshot(home: Home, wanted: str | os.PathLike[str]) -> Path:
    """`wanted` is a folder, an incident's id, a unique prefix of one, or "last"."""
    name = os.fspath(wanted)
    if name and Path(name, MANIFEST_FILE).is_file():
        return Path(name).absolute()
    folders = [path.parent for path in home.snapshots.glob(f"[!.]*/{MANIFEST_FILE}")]
    if name == "last" and folders:
        incidents = {}
        for folder in folders:
            # One damaged snapshot must not hide the others.
            with contextlib.suppress(StepwatchError):
                incidents[folder] = read_manifest(folder).incident
        if not incidents:
            return folders[0]
        run = max(incidents.values(), key=lambda incident: incident.time).run
        # Within the latest run a fault comes before a later warning, whose snapshot holds only a batch.
        ranks = {folder: (i.run == run, i.severity == "fault", i.time) for folder, i in incidents.items()}
        return max(ranks, key=ranks.__getitem__)
    matches = [folder for folder in folders if name and folder.name.startswith(name)]
    if len(matches) > 1:
        raise StepwatchError(f"{name!r} matches {len(matches)} snapshots; type more of the id")
    if not matches:
        raise StepwatchError(f"there is no snapshot {name!r} in {home.snapshots}")
    return matches[0]


def read_manifest(folder: Path) -> Manifest:
    try:
        with (folder / MANIFEST_FILE).open("rb") as file:
            return parse_manifest(file.read(LARGEST_MANIFEST + 1))
    except (OSError, StepwatchError) as error:
        raise StepwatchError(f"cannot read the snapshot in {folder}: {error}") from None


def parse_manifest(data: bytes) -> Manifest:
    if len(data) > LARGEST_MANIFEST:
        raise StepwatchError(f"{MANIFEST_FILE} is larger than {LARGEST_MANIFEST >> 20} MiB")
    try:
        if (version := from_json(data, _Versioned).version) > SNAPSHOT_VERSION:
            raise StepwatchError(f"it was written by a newer stepwatch (format {version}); upgrade stepwatch")
        manifest = from_json(data, Manifest)
        contents = [saved.content for saved in (manifest.batch, *manifest.companions, *manifest.earlier)]
        for node in filter(None, (*contents, *manifest.optimizers, manifest.random)):
            _check_shape(node, DEEPEST_NODE)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise StepwatchError(f"{MANIFEST_FILE} is damaged ({error})") from None
    return manifest


def write_manifest_without_weights(folder: Path, manifest: Manifest) -> None:
    bare = msgspec.structs.replace(manifest, weights="left-out", models=[], optimizers=[], loose_parameters=0)
    write_private(folder / MANIFEST_FILE, to_json(bare))


def _check_shape(node: Node, depth_left: int) -> None:
    if not depth_left:
        raise ValueError(f"a value is nested more than {DEEPEST_NODE} deep")
    if node.names and len(node.names) != len(node.children):
        raise ValueError(f"a {node.kind} has {len(node.names)} names for {len(node.children)} parts")
    for child in node.children:
        _check_shape(child, depth_left - 1)
