"""Tells people about incidents."""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence

from stepwatch.daemon.alerts.outbox import Outbox
from stepwatch.daemon.alerts.webhooks import WebhookSender
from stepwatch.daemon.store import Store
from stepwatch.home import Home
from stepwatch.records import Envelope, Incident


class Alerts:
    def __init__(self, home: Home, store: Store, webhook: str | None) -> None:
        self._home, self._webhook, self._outbox = home, webhook, Outbox(store)
        self._sender = WebhookSender(home, self._outbox)

    def start(self) -> None:
        self._sender.start()

    def finish(self) -> None:
        self._sender.finish()

    def waiting(self) -> int:
        return len(self._outbox.alerts())

    def record(self, db: sqlite3.Connection, envelope: Envelope, new: Sequence[Incident]) -> None:
        if new:
            launch = self._home.launch(envelope.run.id)
            urls = sorted({url for url in (self._webhook, launch.webhook if launch else None) if url})
            db.executemany("INSERT INTO outbox (incident, url) VALUES (?, ?)", [(i.id, u) for i in new for u in urls])
            self._sender.wake()
