"""Deliveries that wait on disk for a daemon."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from stepwatch.home import Home, write_private
from stepwatch.records import WIRE_VERSION, Envelope, from_json, new_id, to_json


def put(home: Home, envelope: Envelope) -> Path:
    path = home.spool / f"{time.time_ns():020d}-{new_id()}.json"
    write_private(path, to_json(envelope))
    return path


def waiting(home: Home) -> Iterator[tuple[Path, Envelope]]:
    """Oldest first. A file that this release cannot read is left in place for one that can."""
    for path in sorted(home.spool.glob("*.json")):
        try:
            envelope = from_json(path.read_bytes(), Envelope)
        except (OSError, msgspec.DecodeError):
            continue
        if envelope.version <= WIRE_VERSION:
            yield path, envelope
