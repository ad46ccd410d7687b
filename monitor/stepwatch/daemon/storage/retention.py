"""Keeps the database within its limit by thinning old steps, and removes runs when asked."""

from __future__ import annotations

import math
import sqlite3
import time
import zlib
from collections.abc import Sequence

import msgspec

from stepwatch.daemon.storage import blocks, database, rollups, setups
from stepwatch.daemon.storage.blocks import NEAR_AN_INCIDENT, PACKED, THINNED, Block
from stepwatch.daemon.storage.rollups import Stream
from stepwatch.daemon.storage.store import Store
from stepwatch.schema.records import Incident, Step

STEPS_AROUND_AN_INCIDENT = 500
LAST_STEPS_KEPT = 1000
QUIET_SECONDS = 3600
BLOCKS_AT_ONCE = 8
PAGES_AT_ONCE = 2000
_FAR_FROM_THE_END = (
    "JOIN streams USING (run, rank, phase) WHERE {table}.last_step < streams.last_step - " + f"{LAST_STEPS_KEPT}"
)


def tidy(store: Store, most_bytes: float) -> bool:
    """Whether the database is now within `most_bytes`. Each transaction is short, so that intake goes on."""
    with store.transaction() as db:
        query = "SELECT run, rank, phase FROM streams WHERE loose_steps AND updated < ?"
        quiet = [Stream(*row) for row in db.execute(query, (time.time() - QUIET_SECONDS,))]
    for stream in quiet:
        with store.transaction() as db:
            blocks.pack(db, stream)
    for thin_some in (_thin_oldest_blocks, _thin_oldest_segments):
        position: int | None = 0
        while position is not None and used_bytes(store) > most_bytes:
            with store.transaction() as db:
                position = thin_some(db, position)
            # Python's locks are not fair, and would let this loop keep the database to itself.
            time.sleep(0.002)
    _give_back_space(store)
    return used_bytes(store) <= most_bytes


def remove_run(store: Store, run: str) -> None:
    """From every table that has a column named `run` or `incident`."""
    with store.transaction() as db:
        for table in database.tables_with(db, "incident"):
            db.execute(f"DELETE FROM {table} WHERE incident IN (SELECT id FROM incidents WHERE run = ?)", (run,))
        for table in database.tables_with(db, "run"):
            db.execute(f"DELETE FROM {table} WHERE run = ?", (run,))
        db.execute("DELETE FROM runs WHERE id = ?", (run,))
        setups.forget_unused_texts(db)


def used_bytes(store: Store) -> int:
    with store.transaction() as db:
        return (_pragma(db, "page_count") - _pragma(db, "freelist_count")) * _pragma(db, "page_size")


def _thin_oldest_blocks(db: sqlite3.Connection, after: int) -> int | None:
    rows = db.execute(
        "SELECT id, run, rank, phase, blocks.first_step, blocks.last_step, record FROM blocks INDEXED BY blocks_to_thin"
        f" CROSS {_FAR_FROM_THE_END.format(table='blocks')} AND state = {PACKED} AND id > ? ORDER BY id LIMIT ?",
        (after, BLOCKS_AT_ONCE),
    ).fetchall()
    for identity, run, rank, phase, first, last, record in rows:
        if _is_near_an_incident(db, run, first, last):
            db.execute(f"UPDATE blocks SET state = {NEAR_AN_INCIDENT} WHERE id = ?", (identity,))
            continue
        kept = zlib.compress(msgspec.msgpack.encode(_extremes(Block(PACKED, record).steps())))
        database.shrink_row(db, "blocks", identity, state=THINNED, record=kept)
        rollups.thin(db, Stream(run, rank, phase), first, last)
    return rows[-1][0] if rows else None


def _thin_oldest_segments(db: sqlite3.Connection, after: int) -> int | None:
    """The last resort: old charts keep a resolution of 4,096 steps."""
    rows = db.execute(
        "SELECT id, run, rollups.first_step, rollups.last_step FROM rollups NOT INDEXED"
        f" CROSS {_FAR_FROM_THE_END.format(table='rollups')} AND width < 4096 AND passed_on AND record IS NOT NULL"
        " AND id > ? ORDER BY id LIMIT ?",
        (after, 8 * BLOCKS_AT_ONCE),
    ).fetchall()
    for identity, run, first, last in rows:
        if not _is_near_an_incident(db, run, first, last):
            database.shrink_row(db, "rollups", identity, record=None)
    return rows[-1][0] if rows else None


def _is_near_an_incident(db: sqlite3.Connection, run: str, first: int, last: int) -> bool:
    records = db.execute("SELECT record FROM incidents WHERE run = ?", (run,)).fetchall()
    steps = (msgspec.msgpack.decode(record, type=Incident).step for (record,) in records)
    return any(first - STEPS_AROUND_AN_INCIDENT <= step <= last + STEPS_AROUND_AN_INCIDENT for step in steps)


def _give_back_space(store: Store) -> None:
    with store.transaction() as db:
        free = _pragma(db, "freelist_count")
    for _ in range(0, free, PAGES_AT_ONCE):
        with store.transaction() as db:
            # As a script, because execute() would run only its first step.
            db.executescript(f"PRAGMA incremental_vacuum({PAGES_AT_ONCE});")
        time.sleep(0.002)
    store.checkpoint(shrink=bool(free))


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def _extremes(steps: Sequence[Step]) -> list[Step]:
    """What is left of a thinned block."""
    kept = (
        max(steps, key=lambda step: _height(step.loss)),
        max(steps, key=lambda step: -math.inf if step.loss is None or not math.isfinite(step.loss) else step.loss),
        min(steps, key=lambda step: math.inf if step.loss is None else _height(step.loss)),
        max(steps, key=lambda step: _height(step.gradient_norm)),
    )
    return sorted({step.sequence: step for step in kept}.values(), key=lambda step: step.sequence)


def _height(value: float | None) -> float:
    if value is None:
        return -math.inf
    return value if math.isfinite(value) else math.inf
