"""Makes a sound database of what can be read in a damaged one. The damaged file is kept."""

from __future__ import annotations

import contextlib
import logging
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from stepwatch.daemon.storage import blocks, damage, database
from stepwatch.daemon.storage.damage import STEP_TABLES, Row
from stepwatch.daemon.storage.pages import SCHEMA_ROOT, Pages
from stepwatch.daemon.storage.process_row import ProcessRow
from stepwatch.daemon.storage.rollups import Stream
from stepwatch.schema.records import Incident, Run

_JOURNALS = ("-wal", "-shm", "-journal")

log = logging.getLogger(__name__)


def create(path: Path) -> None:
    """An empty database that appears whole, so that a file of no bytes is always a sign of damage."""
    # The journals of a deleted database must not be applied to the new one.
    _remove(path)
    with _new_database(path, lambda db: None) as new:
        new.rename(path)


def replace(path: Path, cause: str) -> None:
    """No connection to `path` may be open. If there is no room for a new file, the damaged one stays in place."""
    kept = database.name_for_damaged(path)
    # A second copy of the steps must not fill a disk that training writes to.
    with_steps = shutil.disk_usage(path.parent).free > 3 * path.stat().st_size
    with _new_database(path, lambda db: _fill(db, path, with_steps)) as new:
        path.rename(kept)
        for suffix in _JOURNALS:
            with contextlib.suppress(FileNotFoundError):
                Path(f"{path}{suffix}").rename(f"{kept}{suffix}")
        new.rename(path)
    left_out = "" if with_steps else ", except for the steps, for which the disk has no room"
    log.error(
        "the database was damaged (%s) and is kept as %s; what could be read is salvaged%s", cause, kept, left_out
    )


def in_memory(path: Path) -> sqlite3.Connection:
    """Without the steps. No file is changed."""
    db = database.open_for_writing(None)
    with contextlib.suppress(OSError):
        _fill(db, path, with_steps=False)
    return db


@contextlib.contextmanager
def _new_database(beside: Path, fill: Callable[[sqlite3.Connection], None]) -> Iterator[Path]:
    """Complete and closed. It is deleted unless it has been renamed."""
    partial = beside.with_name(f"{beside.name}.salvaged")
    _remove(partial)
    try:
        with contextlib.closing(database.open_for_writing(partial)) as db:
            fill(db)
            # Closing would do it too, but would keep quiet about a full disk.
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        yield partial
    finally:
        _remove(partial)


def _remove(path: Path) -> None:
    for suffix in ("", *_JOURNALS):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def _fill(db: sqlite3.Connection, damaged: Path, with_steps: bool) -> None:
    with damaged.open("rb") as file, db:
        pages = Pages(file, database.PAGE_BYTES)
        roots = {row[1]: row[3] for _, row in pages.rows(SCHEMA_ROOT) if len(row) == 5}
        for name, table in damage.tables().items():
            if with_steps or name not in STEP_TABLES:
                # Where the schema is lost, the table lies where it does in every new database.
                root = found if isinstance(found := roots.get(name), int) else table.root_page
                places = ", ".join(f":{column.name}" for column in table.columns)
                db.executemany(f"INSERT OR IGNORE INTO {name} VALUES ({places})", _sound_rows(pages, name, root))
        _restore_streams(db)
        _restore_runs(db)


def _sound_rows(pages: Pages, table: str, root: int) -> Iterator[Row]:
    columns = damage.tables()[table].columns
    key_first = sorted(columns, key=lambda column: column.place_in_key or len(columns) + 1)
    for rowid, values in pages.rows(root):
        if len(values) != len(columns) or (rowid or 0) >= 2**63:
            continue
        order = key_first if rowid is None else columns
        # An INTEGER PRIMARY KEY is stored as the rowid.
        row = {c.name: rowid if c.place_in_key and v is None else v for c, v in zip(order, values, strict=True)}
        if damage.is_sound(table, row):
            yield row


def _restore_streams(db: sqlite3.Connection) -> None:
    """Steps are found only through their stream's row."""
    query = "SELECT run, rank, phase FROM {}"
    for stream in db.execute(f"{query.format('blocks')} EXCEPT {query.format('streams')}").fetchall():
        blocks.restore_stream(db, Stream(*stream))


def _restore_runs(db: sqlite3.Connection) -> None:
    """Without its run's row, an incident is not listed under a run and its alerts are not sent."""
    lost = "WHERE run NOT IN (SELECT id FROM runs)"
    # The liveness monitor then works out again how these runs ended.
    db.execute(f"UPDATE processes SET settled = 0 {lost}")
    runs = [
        msgspec.msgpack.decode(r, type=ProcessRow).run for (r,) in db.execute(f"SELECT record FROM processes {lost}")
    ]
    runs.sort(key=lambda run: -run.attempt)
    for (record,) in db.execute(f"SELECT record FROM incidents {lost}"):
        incident = msgspec.msgpack.decode(record, type=Incident)
        runs.append(_ended_run(incident.run, incident.run_name, incident.time))
    for run, updated in db.execute(f"SELECT run, updated FROM streams {lost}"):
        with contextlib.suppress(msgspec.ValidationError):
            runs.append(_ended_run(run, run, min(updated, time.time())))
    rows = [(run.id, run.started, msgspec.msgpack.encode(run)) for run in runs]
    db.executemany("INSERT OR IGNORE INTO runs VALUES (?, ?, ?)", rows)


def _ended_run(identity: str, name: str, moment: float) -> Run:
    """If it is heard from after all, the liveness monitor reopens it."""
    fields = {"id": identity, "name": name, "host": "", "started": moment, "status": "finished", "ended": moment}
    return msgspec.convert(fields, Run)
