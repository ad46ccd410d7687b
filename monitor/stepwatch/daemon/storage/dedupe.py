"""Which steps have arrived from each process, so that one that is delivered twice counts once."""

from __future__ import annotations

import bisect
import sqlite3
from collections.abc import Sequence

from stepwatch.schema.records import Step


def not_yet_received(db: sqlite3.Connection, run: str, process: str, steps: Sequence[Step]) -> list[Step]:
    """Those of the steps that are new, which from now on count as received."""
    by_sequence = {step.sequence: step for step in steps}
    sequences = sorted(by_sequence)
    touching = "FROM received WHERE run = ? AND process = ? AND last >= ? AND first <= ?"
    bounds = (run, process, sequences[0] - 1, sequences[-1] + 1)
    known: list[tuple[int, int]] = db.execute(f"SELECT first, last {touching}", bounds).fetchall()
    for first, last in known:
        del sequences[bisect.bisect_left(sequences, first) : bisect.bisect_right(sequences, last)]
    if sequences:
        is_unbroken = sequences[-1] - sequences[0] == len(sequences) - 1
        new = [(sequences[0], sequences[-1])] if is_unbroken else [(number, number) for number in sequences]
        db.execute(f"DELETE {touching}", bounds)
        db.executemany("INSERT INTO received VALUES (?, ?, ?, ?)", [(run, process, *r) for r in _joined(known + new)])
    return [by_sequence[number] for number in sequences]


def _joined(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if joined and first == joined[-1][1] + 1:
            first = joined.pop()[0]
        joined.append((first, last))
    return joined
