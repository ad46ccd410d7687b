"""Tells the files that stepwatch has made in a home from any others, since the folder may be in use for more.

A name is proof only where nobody else would choose it. Otherwise the content must agree. A link is never ours.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from stepwatch.errors import StepwatchError
from stepwatch.home import identity, spool
from stepwatch.home.paths import BATCH_FILE, CONTEXT_FILE, ID, MANIFEST_FILE, STATE_FILE, Home, entries
from stepwatch.home.snapshots import read_manifest
from stepwatch.schema.records import Incident

# The manifest comes last: it is the proof for the others, should their removal be cut short.
_SNAPSHOT_FILES = (STATE_FILE, CONTEXT_FILE, BATCH_FILE, MANIFEST_FILE)
_PARTIAL = rf"\.({ID}|{re.escape(STATE_FILE)})\.partial"
_LOG = rf"(?P<service>daemon|dashboard|witness|courier-to-{ID})-.+\.log"
_OUR_OUTPUT = re.compile(rb"stepwatch|the daemon for .* listens on")
_LOG_HEAD_BYTES = 65536


def snapshots(home: Home) -> dict[Path, Incident | None]:
    """Each folder, with its incident. An upload that was cut short has none. One of a newer release is left out."""
    found: dict[Path, Incident | None] = {}
    for folder in entries(home.snapshots, "[0-9a-f]+", folders=True):
        try:
            if (incident := read_manifest(folder).incident).id == folder.name:
                found[folder] = incident
        except StepwatchError:
            if re.fullmatch(ID, folder.name) and [path.name for path in entries(folder, ".*")] == [BATCH_FILE]:
                found[folder] = None
    return found


def snapshots_of(home: Home, incidents: Iterable[str]) -> list[Path]:
    """Also damaged ones. Any client can choose an incident's id, so the name alone is no proof."""
    folders = [folder for incident in incidents if not (folder := home.snapshots / incident).is_symlink()]
    return [folder for folder in folders if {folder / BATCH_FILE, folder / MANIFEST_FILE} & {*snapshot_files(folder)}]


def snapshot_files(folder: Path) -> list[Path]:
    """Of a snapshot's folder, which may also hold someone's notes."""
    present = {path.name for path in entries(folder, ".*")}
    return [*partial_files(folder), *(folder / name for name in _SNAPSHOT_FILES if name in present)]


def partial_files(folder: Path) -> list[Path]:
    return entries(folder, _PARTIAL)


def partial_snapshots(home: Home) -> list[Path]:
    return entries(home.snapshots, _PARTIAL, folders=True)


def possible_launches(home: Home) -> list[Path]:
    """By name alone, since reading thousands is slow. `Home.launch` tells for each."""
    return entries(home.launches, rf"{ID}\.json")


def replies(home: Home) -> list[Path]:
    return entries(home.replies, rf"{ID}-({ID}|stop-\d+)")


def spool_folders(home: Home) -> list[Path]:
    return [home.spool, *spool.folders_for_other_daemons(home)]


def possible_identities(home: Home) -> list[Path]:
    """By name alone. `identity.remove` tells for each."""
    folder = home.root / identity.FOLDER
    return [*entries(folder, rf"{ID}\.json"), *entries(folder, f"{ID}|{_PARTIAL}", folders=True)]


def logs(home: Home) -> Iterator[Path]:
    """This host's, and those that the other nodes of a cluster have left."""
    for path in entries(home.root, _LOG):
        named = re.fullmatch(_LOG, path.name)
        if (named and path == home.service_file(named["service"], "log")) or _is_our_output(path):
            yield path


def _is_our_output(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            mode, head = os.fstat(file.fileno()).st_mode, file.read(_LOG_HEAD_BYTES)
    except OSError:
        return False
    # What a shell has redirected from `stepwatch daemon` reads the same, but is not private.
    is_private = os.name != "posix" or not mode & (stat.S_IRWXG | stat.S_IRWXO)
    return is_private and (not head or _OUR_OUTPUT.search(head) is not None)
