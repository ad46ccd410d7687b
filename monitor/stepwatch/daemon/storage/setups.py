"""Each run's settings and source files, and what has changed since the last run of its script that went well."""

from __future__ import annotations

import sqlite3
import zlib
from typing import NamedTuple

import msgspec

from stepwatch.schema.records import Envelope, Incident, RunSummary, Setup, SourceFile
from stepwatch.schema.summaries import SourceChange
from stepwatch.text import differences

MOST_CHANGES = 6
_DECODER = msgspec.msgpack.Decoder(Setup)
_LATEST_ATTEMPT = "attempt = (SELECT max(attempt) FROM setups AS others WHERE others.run = setups.run)"
_ENDED_WELL = ("finished", "interrupted", "preempted")


class Latest(NamedTuple):
    setup: Setup
    trials: int


def add(db: sqlite3.Connection, envelope: Envelope) -> None:
    run = envelope.run
    for setup in envelope.setups:
        # A process that never trains, such as the parent of the ranks, speaks only where no other does.
        others, values = "FROM setups WHERE run = ? AND attempt = ? AND id != ?", (run.id, run.attempt, setup.id)
        if not setup.first_step and db.execute(f"SELECT 1 {others}", values).fetchone():
            continue
        db.execute(f"DELETE {others} AND NOT first_step", values)
        record = msgspec.msgpack.encode(msgspec.structs.replace(setup, sources={}))
        db.execute(
            "INSERT INTO setups VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (run, id) DO UPDATE"
            " SET (time, revision, first_step, record) = (excluded.time, excluded.revision, excluded.first_step,"
            " excluded.record) WHERE excluded.revision > revision",
            (run.id, setup.id, run.attempt, setup.time, setup.revision, setup.first_step, record),
        )
        for path, file in setup.sources.items():
            db.execute("INSERT OR REPLACE INTO files VALUES (?, ?, ?)", (run.id, path, file.digest))
            if (
                file.text is not None
                and not db.execute("SELECT 1 FROM texts WHERE digest = ?", (file.digest,)).fetchone()
            ):
                db.execute("INSERT INTO texts VALUES (?, ?)", (file.digest, zlib.compress(file.text.encode())))


def of_run(db: sqlite3.Connection, run: str) -> list[Setup]:
    """One for each trial of its latest attempt, oldest first."""
    rows = db.execute(f"SELECT record FROM setups WHERE run = ? AND {_LATEST_ATTEMPT} ORDER BY time, rowid", (run,))
    return [_DECODER.decode(record) for (record,) in rows]


def latest(db: sqlite3.Connection, run: str | None = None) -> dict[str, Latest]:
    """Of one run, or of each."""
    only, values = ("AND run = ?", [run]) if run else ("", [])
    # SQLite takes the bare column from the row that has the maximum.
    newest = (
        f"SELECT rowid AS newest, max(time), count(*) AS trials FROM setups WHERE {_LATEST_ATTEMPT} {only} GROUP BY run"
    )
    rows = db.execute(f"SELECT run, record, trials FROM ({newest}) JOIN setups ON setups.rowid = newest", values)
    return {owner: Latest(_DECODER.decode(record), trials) for owner, record, trials in rows}


def source_changes(db: sqlite3.Connection, first: RunSummary, second: RunSummary) -> list[SourceChange]:
    query = "SELECT path, digest FROM files WHERE run = ?"
    old, new = (dict(db.execute(query, (run.id,)).fetchall()) for run in (first, second))
    if not (old and new):
        return []
    changed = [
        {path: SourceFile(digest, _text(db, digest)) for path, digest in own.items() if other.get(path) != digest}
        for own, other in ((old, new), (new, old))
    ]
    return differences.of_sources(changed[0], changed[1], (first.script, second.script))


def with_changes(db: sqlite3.Connection, incident: Incident, run: RunSummary) -> Incident:
    trials = of_run(db, run.id)
    clean = _last_clean_run(db, run) if trials else None
    if clean is None:
        return incident
    own = next((setup for setup in reversed(trials) if setup.first_step <= incident.step), trials[-1])
    closest = min(of_run(db, clean.id), key=lambda other: len(differences.of_settings(other.config, own.config)))
    lines = differences.in_brief(closest.config, own.config, source_changes(db, clean, run))
    more = [f"{len(lines) - MOST_CHANGES:,} more"] if len(lines) > MOST_CHANGES else []
    return msgspec.structs.replace(incident, compared_with=clean.id, changes=lines[:MOST_CHANGES] + more)


def forget_unused_texts(db: sqlite3.Connection) -> None:
    db.execute("DELETE FROM texts WHERE digest NOT IN (SELECT digest FROM files)")


def _text(db: sqlite3.Connection, digest: str) -> str | None:
    row = db.execute("SELECT record FROM texts WHERE digest = ?", (digest,)).fetchone()
    return zlib.decompress(row[0]).decode() if row else None


def _last_clean_run(db: sqlite3.Connection, run: RunSummary) -> RunSummary | None:
    rows = db.execute(
        "SELECT record FROM runs WHERE started < ? AND id IN (SELECT run FROM setups)"
        " AND id NOT IN (SELECT run FROM incidents) ORDER BY started DESC",
        (run.started,),
    )
    earlier = (msgspec.msgpack.decode(record, type=RunSummary) for (record,) in rows.fetchall())
    return next((e for e in earlier if e.step and e.status in _ENDED_WELL and _work(e) == _work(run)), None)


def _work(run: RunSummary) -> tuple[str | None, ...]:
    """A notebook, or a library's own command, may train anything. There the run's name must be the same too."""
    is_own_script = run.script and "-packages" not in run.script
    return run.script, run.project, run.owner, None if is_own_script else run.name
