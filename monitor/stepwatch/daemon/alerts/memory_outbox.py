"""An outbox in memory, for incidents that cannot be stored. A full disk is just when someone wants to be told."""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence

from msgspec.structs import replace

from stepwatch.daemon.alerts import Alerts
from stepwatch.daemon.storage.store import Store
from stepwatch.home.paths import Home
from stepwatch.schema.records import Envelope, Incident

MOST_HELD = 1000


class MemoryOutbox:
    """It listens after the alerts. What changes it is called under the intake's lock."""

    def __init__(self, home: Home, webhook: str | None) -> None:
        self._home, self._webhook = home, webhook
        self._store = Store(None)
        self._alerts: Alerts | None = None
        self._held: dict[str, Envelope] = {}
        """By the id of the one incident in each."""

    def tell(self, envelope: Envelope, incidents: Sequence[Incident], cause: str) -> None:
        """Of new incidents that the store has just refused."""
        # A living process seems silent too while its heartbeats cannot be written.
        fresh = [incident for incident in incidents if incident.id not in self._held and not incident.presumed]
        if not fresh or len(self._held) >= MOST_HELD:
            return
        if self._alerts is None:
            self._alerts = Alerts(self._home, self._store, self._webhook)
            self._alerts.start()
        bare, note = Envelope(run=envelope.run, process=envelope.process), f"the daemon could not store this ({cause})"
        noted = [replace(incident, evidence=[note, *incident.evidence]) for incident in fresh]
        self._store.add(replace(bare, incidents=noted), [self._alerts])
        self._held |= {incident.id: replace(bare, incidents=[incident]) for incident in fresh}

    def faults(self) -> list[Envelope]:
        """To be offered again, since their processes may have gone. A warning comes again with its steps."""
        return [envelope for envelope in self._held.copy().values() if envelope.incidents[0].severity == "fault"]

    def record(self, db: sqlite3.Connection, envelope: Envelope, new: Sequence[Incident]) -> None:
        """What has been delivered from here is not sent again."""
        alert = "incident = ? AND event = 'incident.opened'"
        for identity in self._held.keys() & {incident.id for incident in new}:
            with self._store.transaction() as own:
                query = f"SELECT attempts, tried, destination, incident FROM outbox WHERE {alert} AND outcome = ?"
                delivered = own.execute(query, (identity, "delivered")).fetchall()
            changes = "url = NULL, outcome = 'delivered', attempts = ?, tried = ?"
            db.executemany(f"UPDATE outbox SET {changes} WHERE destination = ? AND {alert}", delivered)

    def release(self, incidents: Sequence[Incident]) -> None:
        """They have been stored, so the outbox on disk sees to the rest."""
        for identity in self._held.keys() & {incident.id for incident in incidents}:
            del self._held[identity]
            with self._store.transaction() as own:
                # Its alerts go unseen without it. Their rows stay, or one under way could settle another's.
                own.execute("DELETE FROM incidents WHERE id = ?", (identity,))

    def waiting(self) -> int:
        return self._alerts.waiting() if self._alerts else 0

    def close(self) -> None:
        if self._alerts:
            self._alerts.finish()
        self._store.close()
