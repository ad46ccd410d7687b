"""Gives stored records the fields that were added after they were written, where the default would be wrong.

It is no numbered migration because the tables do not change, so commands can read the file before any daemon has run.
"""

from __future__ import annotations

import sqlite3

import msgspec

_FIRST_ADVICE_ON_SILENCE = b"check the host and its network; if the run is alive after all, this incident resolves"
"""Before `Incident.presumed`, only this text marked such an incident. It must not follow the rule's wording."""


def mark_presumed_deaths(db: sqlite3.Connection) -> None:
    query = "SELECT id, record FROM incidents WHERE instr(record, ?)"
    with db:
        for identity, record in db.execute(query, (_FIRST_ADVICE_ON_SILENCE,)).fetchall():
            fields = msgspec.msgpack.decode(record)
            if "presumed" not in fields and fields["rule"] == "killed":
                marked = msgspec.msgpack.encode(fields | {"presumed": True})
                db.execute("UPDATE incidents SET record = ? WHERE id = ?", (marked, identity))
