"""Everything that enters the daemon passes here: trend rules run on it, then it is stored."""

from __future__ import annotations

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable

import msgspec

from stepwatch import spool
from stepwatch.daemon.store import Store
from stepwatch.home import Home
from stepwatch.records import Envelope, Incident, Receipt
from stepwatch.rules import overflow_forecast

MOST_FOLLOWED = 1024


class Intake:
    def __init__(self, home: Home, store: Store, webhook: str | None, on_incident: Callable[[], None]) -> None:
        self._home, self._store, self._webhook, self._on_incident = home, store, webhook, on_incident
        self._lock = threading.RLock()
        self._forecasts: OrderedDict[str, overflow_forecast.OverflowForecast] = OrderedDict()

    def accept(self, envelope: Envelope) -> Receipt:
        """Store an envelope and reply with the warnings that it raised."""
        with self._lock:
            warnings = self._warnings(envelope)
            incidents = [*warnings, *envelope.incidents]
            webhooks = self._webhooks(envelope.run.id) if incidents else []
            if envelope.incidents:
                _link_warnings(envelope.incidents, [*self._store.incidents_of(envelope.run.id), *warnings])
            self._store.add(msgspec.structs.replace(envelope, incidents=incidents), webhooks)
        if incidents:
            self._on_incident()
        return Receipt(warnings)

    def drain_spool(self) -> None:
        with self._lock:
            for path, envelope in spool.waiting(self._home):
                self.accept(envelope)
                path.unlink(missing_ok=True)

    def _webhooks(self, run: str) -> list[str]:
        launch = self._home.launch(run)
        return sorted({url for url in (self._webhook, launch.webhook if launch else None) if url})

    def _warnings(self, envelope: Envelope) -> list[Incident]:
        rule, run = overflow_forecast.RULE, envelope.run
        # A derived id makes it one warning a run, across ranks and restarts of the daemon.
        identity = hashlib.sha256(f"{run.id} {rule.name}".encode()).hexdigest()[:12]
        if not envelope.steps or self._store.has_incident(identity):
            return []
        forecast = self._forecasts.pop(envelope.process, None) or overflow_forecast.OverflowForecast()
        self._forecasts[envelope.process] = forecast
        if len(self._forecasts) > MOST_FOLLOWED:
            self._forecasts.popitem(last=False)
        for step in envelope.steps:
            if found := forecast.observe(step):
                warning = Incident(
                    id=identity,
                    run=run.id,
                    run_name=run.name,
                    rank=envelope.rank,
                    rule=rule.name,
                    severity=rule.severity,
                    time=step.time,
                    step=step.step,
                    epoch=step.epoch,
                    summary=found.summary,
                    module=found.module,
                    steps_left=found.steps_left,
                    fix=rule.advice,
                )
                return [warning]
        return []


def _link_warnings(faults: list[Incident], known: list[Incident]) -> None:
    for fault in faults:
        fault.warned_by = [other.id for other in known if other.severity == "warning" and other.step <= fault.step]
