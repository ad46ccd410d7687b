"""The alerts that wait for delivery, and what became of the others. One row is one alert for one destination."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from stepwatch.daemon.alerts.destinations import FILE, UNNAMED, Destination
from stepwatch.daemon.alerts.messages import Event
from stepwatch.daemon.alerts.transport import host_of
from stepwatch.daemon.storage.store import Store
from stepwatch.schema.records import Incident, Run
from stepwatch.schema.summaries import Delivery

T = TypeVar("T")
HELD = ""
"""Stands for the destinations that a faulty configuration hides."""

_JOINED = "outbox JOIN incidents ON incidents.id = outbox.incident JOIN runs ON runs.id = incidents.run"
# An all-clear must not overtake its alert.
_NEXT_IN_LINE = (
    "(event = 'incident.opened' OR (SELECT outcome FROM outbox AS alert WHERE alert.incident = outbox.incident"
    " AND alert.destination = outbox.destination AND alert.event = 'incident.opened') IS NOT 'waiting')"
)


class News(NamedTuple):
    event: Event
    incident: Incident
    run: Run
    queued: float


class WaitingAlert(NamedTuple):
    id: int
    attempts: int
    news: News


class Backlog(NamedTuple):
    destination: str
    url: str | None
    """Kept only for a destination that is in no file, and only while the alert waits."""
    size: int
    oldest: float
    due: float


def is_known(db: sqlite3.Connection, news: News) -> bool:
    query = "SELECT 1 FROM outbox WHERE incident = ? AND event = ?"
    return db.execute(query, (news.incident.id, news.event)).fetchone() is not None


def add(db: sqlite3.Connection, news: News, destinations: Iterable[Destination]) -> None:
    for destination in destinations:
        # Only those who heard of the trouble hear that it is over.
        query = "SELECT 1 FROM outbox WHERE incident = ? AND destination = ?"
        if news.event == "incident.opened" or db.execute(query, (news.incident.id, destination.key)).fetchone():
            url = None if destination.name else destination.url
            _insert(db, news, destination.key, host_of(destination.url), url, None)


def hold(db: sqlite3.Connection, news: News) -> None:
    _insert(db, news, HELD, FILE, None, "held until the configuration is corrected; see `stepwatch alerts test`")


def _insert(db: sqlite3.Connection, news: News, key: str, host: str, url: str | None, failure: str | None) -> None:
    db.execute(
        "INSERT OR IGNORE INTO outbox (incident, event, queued, destination, host, url, failure)"
        " VALUES (?, ?, ?, ?, ?, ?, ?)",
        (news.incident.id, news.event, news.queued, key, host, url, failure),
    )


class Outbox:
    def __init__(self, store: Store) -> None:
        self._store = store

    def deliveries(self, incident: str) -> list[Delivery]:
        query = "SELECT destination, event, host, outcome, attempts, tried, failure FROM outbox WHERE incident = ?"
        return [
            Delivery(
                host=host,
                destination=None if key.startswith(UNNAMED) else key or None,
                all_clear=event == "incident.resolved",
                outcome=outcome,
                attempts=attempts,
                time=tried,
                failure=failure,
            )
            for key, event, host, outcome, attempts, tried, failure in self._rows(f"{query} ORDER BY id", incident)
        ]

    def backlogs(self) -> list[Backlog]:
        """One for each destination. A service that asked for a pause gets it from newer alerts too."""
        rows = self._rows(
            "SELECT destination, max(url), count(*), min(queued),"
            f" max(min(CASE WHEN {_NEXT_IN_LINE} THEN due END), max(due * throttled))"
            f" FROM {_JOINED} WHERE outcome = 'waiting' GROUP BY destination"
        )
        return [Backlog(*row) for row in rows]

    def due(self, destination: str, most: int) -> list[WaitingAlert]:
        return self._store.repairing(lambda: self._due(destination, most))

    def _due(self, destination: str, most: int) -> list[WaitingAlert]:
        rows = self._rows(
            "SELECT outbox.id, attempts, event, incidents.record, runs.record, queued"
            f" FROM {_JOINED} WHERE outcome = 'waiting' AND destination = ? AND due <= ? AND {_NEXT_IN_LINE}"
            " ORDER BY incidents.severity != 'fault', outbox.id LIMIT ?",
            *(destination, time.time(), most),
        )
        decode = msgspec.msgpack.decode
        return [
            WaitingAlert(row, attempts, News(event, decode(incident, type=Incident), decode(run, type=Run), queued))
            for row, attempts, event, incident, run, queued in rows
        ]

    def postpone(self, entries: Sequence[WaitingAlert], until: float, failure: str, *, throttled: bool) -> None:
        self._attempted(entries, "due = ?, throttled = ?, failure = ?", until, throttled, failure)

    def settle(self, entries: Sequence[WaitingAlert], failure: str | None) -> None:
        outcome = "failed" if failure else "delivered"
        self._attempted(entries, "url = NULL, outcome = ?, failure = ?", outcome, failure)

    def hurry(self, destination: str) -> None:
        """Cut the back-off short, now that there is reason to think that the destination works."""
        self._rows(
            "UPDATE outbox SET due = 0, throttled = 0 WHERE outcome = 'waiting' AND destination = ?", destination
        )

    def abandon(self, destination: str, failure: str) -> None:
        query = "UPDATE outbox SET outcome = 'failed', failure = ? WHERE outcome = 'waiting' AND destination = ?"
        self._rows(query, failure, destination)

    def release(self, entry: WaitingAlert, destinations: Sequence[Destination]) -> None:
        """Give a held alert to those of its destinations that have not had it."""

        def move(db: sqlite3.Connection) -> None:
            add(db, entry.news, destinations)
            db.execute("DELETE FROM outbox WHERE id = ?", (entry.id,))

        self._in_transaction(move)

    def _attempted(self, entries: Sequence[WaitingAlert], changes: str, *values: object) -> None:
        # A post to a URL that has since been corrected may end after the one that delivered.
        row = "id = ? AND outcome != 'delivered'"
        query = f"UPDATE outbox SET attempts = attempts + 1, tried = ?, {changes} WHERE {row}"
        self._in_transaction(lambda db: db.executemany(query, [(time.time(), *values, e.id) for e in entries]).close())

    def _rows(self, query: str, *values: object) -> list[sqlite3.Row]:
        return self._in_transaction(lambda db: db.execute(query, values).fetchall())

    def _in_transaction(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def attempt() -> T:
            with self._store.transaction() as db:
                return work(db)

        return self._store.repairing(attempt)
