"""Opens the SQLite file in the way that is safe where it lies, and brings its format up to date."""

from __future__ import annotations

import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from stepwatch.errors import StepwatchError
from stepwatch.home import lease
from stepwatch.home.paths import Home, is_on_network
from stepwatch.schema.records import new_id

# Folder N takes a database from version N - 1 to N. A released folder is never edited.
# Records are stored as MessagePack because SQLite would turn a NaN into NULL.
MIGRATIONS = tuple(
    "".join(script.read_text(encoding="utf-8") for script in sorted(folder.glob("*.sql")))
    for folder in sorted((Path(__file__).parent / "migrations").glob("[0-9]*"), key=lambda folder: int(folder.name))
)
LARGEST_IDLE_JOURNAL = 16 * 2**20
PAGE_BYTES = 8192


def open_for_writing(path: Path | None, up_to: int | None = None) -> sqlite3.Connection:
    """With None, a database in memory. `up_to` is for one in an older format."""
    with explained(path), ExitStack() as on_failure:
        db = on_failure.enter_context(closing(sqlite3.connect(path or ":memory:", check_same_thread=False)))
        version = _version(db, path)
        db.execute(f"PRAGMA page_size = {PAGE_BYTES}")
        db.execute("PRAGMA secure_delete = FAST")
        db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        # A write-ahead log needs memory that all its users share, and two hosts share none.
        db.execute(f"PRAGMA journal_mode = {'TRUNCATE' if path and is_on_network(path) else 'WAL'}")
        db.execute(f"PRAGMA journal_size_limit = {LARGEST_IDLE_JOURNAL}")
        for number, script in enumerate(MIGRATIONS[version:up_to], version + 1):
            db.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")
        on_failure.pop_all()
        return db


def open_for_reading(path: Path) -> sqlite3.Connection | None:
    """None where there is no database yet."""
    if not path.exists():
        return None
    with explained(path), ExitStack() as on_failure:
        db = on_failure.enter_context(closing(connect_read_only(path)))
        version = _version(db, path)
        if not version:
            return None
        if version < len(MIGRATIONS):
            _stand_in_for_missing_tables(db)
        on_failure.pop_all()
        return db


def connect_read_only(path: Path) -> sqlite3.Connection:
    # SQLite takes the server of a Windows share as part of the path.
    uri = re.sub("^file://(?!/)", "file:////", path.as_uri())
    return sqlite3.connect(f"{uri}?mode=ro{'&immutable=1' if is_read_without_locks(path) else ''}", uri=True)


def is_read_without_locks(path: Path) -> bool:
    """The file server itself may keep a write-ahead log. From another host, only the main file is safe to read."""
    return path.with_name(f"{path.name}-wal").exists() and lease.holder_elsewhere(Home(path.parent)) is not None


def name_for_damaged(path: Path) -> Path:
    return path.with_name(f"{path.stem}-damaged-{time.strftime('%Y%m%d')}-{new_id()[:6]}{path.suffix}")


def damaged_copies(path: Path) -> list[Path]:
    """The files that were set aside as damaged, until the user deletes them."""
    return sorted(path.parent.glob(f"{path.stem}-damaged-*{path.suffix}"))


def tables_with(db: sqlite3.Connection, column: str | None = None) -> list[str]:
    names = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
    query = "SELECT 1 FROM pragma_table_info(?) WHERE name = ?"
    return [
        name
        for name in names
        if not name.startswith("sqlite_") and (column is None or db.execute(query, (name, column)).fetchone())
    ]


def shrink_row(db: sqlite3.Connection, table: str, identity: int, **changes: object) -> None:
    """Not by UPDATE, after which SQLite leaves the row's page half empty for good."""
    cursor = db.execute(f"SELECT * FROM {table} WHERE id = ?", (identity,))
    row = dict(zip([column[0] for column in cursor.description], cursor.fetchone(), strict=True)) | changes
    db.execute(f"DELETE FROM {table} WHERE id = ?", (identity,))
    db.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", [*row.values()])


@contextmanager
def explained(path: Path | None) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise StepwatchError(f"cannot open the database {path}: {error}") from None


def _stand_in_for_missing_tables(db: sqlite3.Connection) -> None:
    """So far, migrations only add tables. With empty ones in their place, an older file can be read as it is."""
    with closing(open_for_writing(None)) as new:
        for name, definition in new.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'"):
            if name not in tables_with(db):
                db.execute(definition.replace("CREATE TABLE", "CREATE TEMP TABLE", 1))


def _version(db: sqlite3.Connection, path: Path | None) -> int:
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > len(MIGRATIONS):
        raise StepwatchError(f"{path} was written by a newer stepwatch (format {version}); upgrade stepwatch")
    return version
