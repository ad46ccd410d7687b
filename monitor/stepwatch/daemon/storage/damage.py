"""Tells a damaged database from one that is busy, locked or full. An error is only a reason to check."""

from __future__ import annotations

import functools
import re
import sqlite3
import zlib
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from stepwatch.daemon.storage import blocks, database, rollups
from stepwatch.daemon.storage.process_row import ProcessRow
from stepwatch.schema.records import Incident, RunSummary, Setup
from stepwatch.schema.summaries import Histogram

STEP_TABLES = ("blocks", "rollups", "epoch_labels")
"""Nearly all of the file."""
Row = Mapping[str, Any]

_UNDECODABLE = (msgspec.MsgspecError, zlib.error, ValueError, TypeError, LookupError, OverflowError, RecursionError)
# By their texts, since Python 3.10 does not give SQLite's error codes.
_CORRUPT = re.compile("malformed|not a database|unsupported file format|^Could not decode")
_INCONSISTENT = re.compile("^no such (table|column|index)|constraint failed")
# The integrity check's findings about values are left to `is_sound`: SQLite 3.40 sees NULLs in sound tables.
_STRUCTURAL = re.compile(r"in database|\bindex\b|PRIMARY KEY order|malformed")
_TYPES = {"TEXT": (str,), "INTEGER": (int,), "REAL": (int, float), "BLOB": (bytes,)}
_IMPOSSIBLE_VERSION = 100
_WRITE_VERSION_AT, _WITH_A_LOG = 18, b"\2"


class Column(NamedTuple):
    name: str
    type: str
    is_required: bool
    place_in_key: int


class TableSchema(NamedTuple):
    root_page: int
    columns: list[Column]


def is_suspected(error: BaseException) -> bool:
    if isinstance(error, sqlite3.Error):
        return bool(_CORRUPT.search(str(error)) or _INCONSISTENT.search(str(error)))
    return isinstance(error, _UNDECODABLE)


def find(db: sqlite3.Connection, *, with_steps: bool) -> str | None:
    """What is damaged, or None. If the database cannot be checked just now, SQLite's error is raised."""
    try:
        with db:
            db.execute("BEGIN")
            return _find(db, with_steps)
    except UnicodeDecodeError:
        # SQLite's message quotes the damaged text.
        return "its schema is malformed"
    except sqlite3.DatabaseError as error:
        if match := _CORRUPT.search(str(error)):
            return "it is not a SQLite file" if match[0] == "not a database" else "SQLite finds it malformed"
        raise


def find_before_writing(path: Path, *, with_steps: bool) -> str | None:
    """This process may have no connection to the file: on POSIX, closing it here would release that one's locks."""
    write_version = b""
    with suppress(OSError), path.open("rb") as file:
        file.seek(_WRITE_VERSION_AT)
        write_version = file.read(1)
    with closing(sqlite3.connect(path)) as db:
        # With an unknown value there, SQLite reads the file and refuses every write.
        return find(db, with_steps=with_steps) or ("its header is wrong" if write_version > _WITH_A_LOG else None)


def is_sound(table: str, row: Row) -> bool:
    """SQLite has no checksums, so it does not notice damage inside a value."""
    for column in tables()[table].columns:
        value = row[column.name]
        if not (isinstance(value, _TYPES[column.type]) or (value is None and not column.is_required)):
            return False
    try:
        if decode := _DECODERS.get(table):
            decode(row)
    except _UNDECODABLE:
        return False
    return True


@functools.cache
def tables() -> dict[str, TableSchema]:
    """As they are in a new database."""
    with closing(database.open_for_writing(None)) as db:
        roots = db.execute("SELECT name, rootpage FROM sqlite_master WHERE type = 'table'").fetchall()
        query = 'SELECT name, type, "notnull" OR pk, pk FROM pragma_table_info(?)'
        return {name: TableSchema(root, [Column(*row) for row in db.execute(query, (name,))]) for name, root in roots}


def _find(db: sqlite3.Connection, with_steps: bool) -> str | None:
    # SQLite takes an empty file for a new database. Ours appear whole.
    if db.execute("PRAGMA page_count").fetchone() == (0,):
        return "the file is empty"
    ((version,),) = db.execute("PRAGMA user_version")
    if len(database.MIGRATIONS) < version < _IMPOSSIBLE_VERSION:
        return None
    schema = _schema(db)
    if not 0 <= version < _IMPOSSIBLE_VERSION or (version == 0 and schema):
        return "its header is wrong"
    if version == 0:
        return None
    with closing(database.open_for_writing(None, up_to=version)) as new:
        if not schema >= _schema(new):
            return "its schema is wrong"
        checked = [table for table in database.tables_with(new) if with_steps or table not in STEP_TABLES]
    # Only a check of the whole file covers its free pages. An old SQLite cannot check less.
    for scope in [str(2**31 - 1)] if with_steps else checked if sqlite3.sqlite_version_info >= (3, 33) else []:
        if any(_STRUCTURAL.search(line) for (line,) in db.execute(f"PRAGMA integrity_check({scope})").fetchall()):
            return "it fails SQLite's integrity check"
    for table in checked:
        names = [column.name for column in tables()[table].columns]
        with closing(db.execute(f"SELECT * FROM {table}")) as rows:
            if not all(is_sound(table, dict(zip(names, row, strict=False))) for row in rows):
                return f"a row of its table {table} cannot be read"
    return None


def _schema(db: sqlite3.Connection) -> set[tuple[str, str]]:
    return set(db.execute("SELECT name, sql FROM sqlite_master"))


def _decode_block(row: Row) -> None:
    block = blocks.Block(row["state"], row["record"])
    # zlib has a checksum, and is far quicker than decoding the steps.
    block.steps() if block.state == blocks.LOOSE else block.data()


def _decode_rollup(row: Row) -> None:
    if row["record"] is not None:
        (rollups.LABELS if row["topic"] == rollups.LABELS.topic else rollups.SERIES[row["topic"]]).decode(row["record"])


def _decoder(column: str, kind: type) -> Callable[[Row], object]:
    return lambda row: msgspec.msgpack.decode(row[column], type=kind)


_DECODERS: dict[str, Callable[[Row], object]] = {
    "runs": _decoder("record", RunSummary),
    "incidents": _decoder("record", Incident),
    "processes": _decoder("record", ProcessRow),
    "streams": _decoder("pace", blocks.RecentSteps),
    "epoch_labels": _decoder("record", Histogram),
    "setups": _decoder("record", Setup),
    "texts": lambda row: zlib.decompress(row["record"]).decode(),
    "blocks": _decode_block,
    "rollups": _decode_rollup,
}
