"""The Prometheus exposition."""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.exposition import choose_encoder

from stepwatch.daemon.store import Store
from stepwatch.records import Envelope, Incident


class Metrics:
    def __init__(self, store: Store) -> None:
        self._store, self._registry = store, CollectorRegistry()
        self._steps = Counter("stepwatch_steps_received", "Step records received.", registry=self._registry)

    def record(self, db: sqlite3.Connection, envelope: Envelope, new: Sequence[Incident]) -> None:
        self._steps.inc(len(envelope.steps))

    def render(self, accept: str) -> tuple[bytes, str]:
        """The body and its content type."""
        encode, content_type = choose_encoder(accept)
        return encode(self._registry), content_type
