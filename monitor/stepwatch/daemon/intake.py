"""Everything that enters the daemon passes here: trend rules run on it, then it is stored."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import msgspec

from stepwatch import spool
from stepwatch.daemon.conditions import Conditions
from stepwatch.daemon.store import Listener, Store
from stepwatch.home import Home
from stepwatch.records import Envelope, Incident, Receipt


class Intake:
    def __init__(self, home: Home, store: Store, listeners: Sequence[Listener]) -> None:
        self._home, self._store, self._listeners = home, store, listeners
        self._lock = threading.RLock()
        self._conditions = Conditions(store)

    def accept(self, envelope: Envelope) -> Receipt:
        """Store an envelope and reply with the warnings that it opened."""
        with self._lock:
            changed, opened = self._conditions.observe(envelope)
            incidents = self._linked(envelope, changed) if changed or envelope.incidents or envelope.snapshots else []
            self._store.add(msgspec.structs.replace(envelope, incidents=incidents), self._listeners)
        return Receipt(opened)

    def drain_spool(self) -> None:
        with self._lock:
            for path, envelope in spool.waiting(self._home):
                self.accept(envelope)
                path.unlink(missing_ok=True)

    def _linked(self, envelope: Envelope, warnings: list[Incident]) -> list[Incident]:
        """What to store, once warnings have their snapshots and faults their warnings, in any order of arrival."""
        to_store = {incident.id: incident for incident in (*warnings, *envelope.incidents)}
        known = {incident.id: incident for incident in self._store.incidents_of(envelope.run.id)}
        known |= {key: new for key, new in to_store.items() if key not in known or new.revision >= known[key].revision}
        for incident in known.values():
            before = (incident.snapshot, incident.warned_by)
            incident.snapshot = envelope.snapshots.get(incident.id, incident.snapshot)
            if incident.severity == "fault":
                incident.warned_by = [
                    w.id for w in known.values() if w.severity == "warning" and w.step <= incident.step
                ]
            if (incident.snapshot, incident.warned_by) != before:
                to_store[incident.id] = incident
        return list(to_store.values())
