"""The alerts that wait for delivery, and what became of the others."""

from __future__ import annotations

import math
import sqlite3
import time
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

from stepwatch.daemon.store import Store
from stepwatch.records import Incident
from stepwatch.summaries import Delivery


class Alert(NamedTuple):
    id: int
    url: str
    attempts: int
    incident: Incident


class Outbox:
    def __init__(self, store: Store) -> None:
        self._store = store

    def deliveries(self, incident: str) -> list[Delivery]:
        query = "SELECT url, outcome, attempts, tried, failure FROM outbox WHERE incident = ? ORDER BY id"
        return [
            Delivery(host=_host(url), outcome=outcome, attempts=attempts, time=tried, failure=failure)
            for url, outcome, attempts, tried, failure in self._rows(query, incident)
        ]

    def alerts(self, due_by: float = math.inf) -> list[Alert]:
        rows = self._rows(
            "SELECT outbox.id, url, attempts, record FROM outbox JOIN incidents ON incidents.id = incident"
            " WHERE outcome = 'waiting' AND due <= ? ORDER BY outbox.id",
            due_by,
        )
        return [Alert(id, url, tries, msgspec.msgpack.decode(record, type=Incident)) for id, url, tries, record in rows]

    def postpone_alert(self, alert: Alert, until: float, failure: str | None = None) -> None:
        query = "UPDATE outbox SET attempts = attempts + 1, tried = ?, failure = ?, due = ? WHERE id = ?"
        self._rows(query, time.time(), failure, until, alert.id)

    def remove_alert(self, alert: Alert, failure: str | None = None) -> None:
        """Take an alert out of the queue. Its outcome is kept, but not the secret part of its URL."""
        query = "UPDATE outbox SET attempts = attempts + 1, tried = ?, failure = ?, outcome = ?, url = ? WHERE id = ?"
        self._rows(query, time.time(), failure, "failed" if failure else "delivered", f"//{_host(alert.url)}", alert.id)

    def _rows(self, query: str, *values: object) -> list[sqlite3.Row]:
        with self._store.transaction() as db:
            return db.execute(query, values).fetchall()


def _host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]
