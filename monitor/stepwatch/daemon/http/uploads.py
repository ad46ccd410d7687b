"""Receives the snapshot of a run that has another home, a file at a time."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from stepwatch.errors import StepwatchError
from stepwatch.home.paths import MANIFEST_FILE, UPLOADED_FILES, Home
from stepwatch.home.snapshots import LARGEST_MANIFEST, LARGEST_UPLOAD, parse_manifest, write_manifest_without_weights
from stepwatch.schema.records import new_id


def largest(name: str) -> int:
    if name not in UPLOADED_FILES:
        raise HTTPException(404, f"only {', '.join(UPLOADED_FILES)} can be uploaded")
    return LARGEST_MANIFEST if name == MANIFEST_FILE else LARGEST_UPLOAD


async def receive(home: Home, incident: str, name: str, chunks: AsyncIterator[bytes]) -> None:
    """`incident` is a stored id, and `name` has passed `largest`. A file that is there already stays as it is."""
    folder, partial = home.snapshots / incident, home.snapshots / f".{new_id()}.partial"
    try:
        with partial.open("xb") as file:
            async for chunk in chunks:
                await run_in_threadpool(file.write, chunk)
            file.flush()
            await run_in_threadpool(os.fsync, file.fileno())
        await run_in_threadpool(_put_in_place, partial, folder / name)
    finally:
        partial.unlink(missing_ok=True)


def _put_in_place(partial: Path, path: Path) -> None:
    if path.exists():
        return
    if path.name != MANIFEST_FILE:
        path.parent.mkdir(exist_ok=True)
        partial.replace(path)
        return
    try:
        manifest = parse_manifest(partial.read_bytes())
    except StepwatchError as error:
        raise HTTPException(400, str(error)) from None
    if manifest.incident.id != path.parent.name:
        raise HTTPException(400, "this is the manifest of another incident")
    path.parent.mkdir(exist_ok=True)
    write_manifest_without_weights(path.parent, manifest)
