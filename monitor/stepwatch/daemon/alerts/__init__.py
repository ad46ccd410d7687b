"""Tells people about incidents. An alert is stored with its incident, and stays until it has been delivered."""

from __future__ import annotations

import logging
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from stepwatch.daemon.alerts import destinations, outbox
from stepwatch.daemon.alerts.destinations import FILE, UNNAMED, Configuration, Destination
from stepwatch.daemon.alerts.messages import ACTION_EVENTS
from stepwatch.daemon.alerts.outbox import HELD, Backlog, News, Outbox
from stepwatch.daemon.alerts.protocols import PostResult
from stepwatch.daemon.alerts.rate_limit import RateLimitedSender
from stepwatch.daemon.storage.store import Store
from stepwatch.errors import StepwatchError
from stepwatch.home.paths import Home
from stepwatch.rules.registry import rule_named
from stepwatch.schema.records import Envelope, Incident

ABSENT_SECONDS = 60
"""How long alerts wait for a destination that has left the file."""
SAVING_SECONDS = 5
"""How long a file that is empty or gone is taken to be in the middle of being saved."""
ROUND_SECONDS = 0.5
FINISH_SECONDS = 5
RESULTS = ("delivered", "postponed", "failed")
UNNAMED_LABEL = "(webhook)"

log = logging.getLogger(__name__)


class Alerts:
    def __init__(self, home: Home, store: Store, webhook: str | None) -> None:
        self._home, self._webhook, self._outbox = home, webhook, Outbox(store)
        self._lock = threading.Lock()
        self._configuration = Configuration()
        self._emptied_at: float | None = None
        self._attempts: Counter[tuple[str, str]] = Counter()
        self._addresses: dict[str, tuple[str, str | None]] = {}
        self._absent_since: dict[str, float] = {}
        self._senders: dict[str, RateLimitedSender] = {}
        self._wake, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._dispatch, name="alerts", daemon=True)

    def start(self) -> None:
        if destinations.is_exposed(self._home):
            log.warning("other users can read %s; run chmod 600 on it", self._home.root / FILE)
        self._thread.start()

    def finish(self) -> None:
        self._stopping.set()
        self._wake.set()
        deadline = time.monotonic() + FINISH_SECONDS
        self._thread.join(FINISH_SECONDS)
        for sender in list(self._senders.values()):
            sender.free.wait(max(0, deadline - time.monotonic()))

    def waiting(self) -> int:
        return sum(backlog.size for backlog in self.backlogs())

    def backlogs(self) -> list[Backlog]:
        return self._outbox.backlogs()

    def attempts(self) -> Counter[tuple[str, str]]:
        """Since the daemon started, by the destination's label and the result."""
        with self._lock:
            return self._attempts.copy()

    @property
    def configuration(self) -> Configuration:
        return self._configuration

    def record(self, db: sqlite3.Connection, envelope: Envelope, new: Sequence[Incident]) -> None:
        found = [news for news in _news(envelope, new) if not outbox.is_known(db, news)]
        if not found:
            return
        configuration, launch = self._reload(), self._home.launch(envelope.run.id)
        webhook = launch.webhook if launch else None
        for news in found:
            outbox.add(db, news, configuration.recipients(news.run, news.incident, webhook))
            if configuration.problems:
                outbox.hold(db, news)
        self._wake.set()

    def _reload(self) -> Configuration:
        # The file is small, and on a network file system its time stamp cannot be trusted.
        with self._lock:
            before, now = self._configuration, destinations.load(self._home, self._webhook, self._configuration)
            if now.named or now.problems or not before.named:
                self._emptied_at = None
            else:
                self._emptied_at = self._emptied_at or time.monotonic()
                if time.monotonic() - self._emptied_at < SAVING_SECONDS:
                    return before
            self._configuration = now
        if now.problems != before.problems:
            for problem in now.problems:
                log.error("%s (alerts are held until this is corrected)", problem)
        if now.destinations != before.destinations or (before.problems and not now.problems):
            log.info("alerts go to: %s", ", ".join(map(str, now.destinations)) or "each run's own webhook")
        return now

    def _dispatch(self) -> None:
        while not self._stopping.is_set():
            self._wake.clear()
            try:
                self._round()
            except (sqlite3.Error, StepwatchError) as error:
                log.error("the outbox cannot be worked through (%s)", error)
                self._stopping.wait(5)
            except Exception:
                log.exception("the outbox could not be worked through")
                self._stopping.wait(30)
            self._wake.wait(ROUND_SECONDS)

    def _round(self) -> None:
        configuration = self._reload()
        named = configuration.named
        addresses = {name: (destination.url, destination.secret) for name, destination in named.items()}
        for name, address in addresses.items():
            if self._addresses.get(name, address) != address:
                self._outbox.hurry(name)
            self._absent_since.pop(name, None)
        self._addresses |= addresses
        self._senders = {url: sender for url, sender in self._senders.items() if not sender.can_be_forgotten()}
        for backlog in self._outbox.backlogs():
            if destination := configuration.unnamed(backlog.url) if backlog.url else named.get(backlog.destination):
                if backlog.due <= time.time():
                    self._sender(destination).offer(destination, configuration)
            elif configuration.problems:
                self._absent_since.clear()
            elif backlog.destination == HELD:
                self._release(configuration)
            else:
                self._note_absence(backlog.destination)

    def _release(self, configuration: Configuration) -> None:
        for entry in self._outbox.due(HELD, 1000):
            self._outbox.release(entry, configuration.recipients(entry.news.run, entry.news.incident, None))
            self._wake.set()

    def _note_absence(self, name: str) -> None:
        now = time.monotonic()
        if now - self._absent_since.setdefault(name, now) >= ABSENT_SECONDS:
            self._outbox.abandon(name, f"the destination was removed from {FILE}")
            log.warning("%s is no longer in %s, so the alerts that waited for it are dropped", name, FILE)

    def _sender(self, destination: Destination) -> RateLimitedSender:
        if destination.url not in self._senders:
            sender = RateLimitedSender(self._home, self._outbox, destination.service, self._stopping, self._done)
            self._senders[destination.url] = sender
        return self._senders[destination.url]

    def _done(self, destination: Destination, outcome: PostResult | None) -> None:
        if outcome:
            result = "postponed" if outcome.retry else "failed" if outcome.failure else "delivered"
            with self._lock:
                self._attempts[label(destination.key), result] += 1
            self._wake.set()


def label(key: str) -> str:
    """A destination's name. Bare URLs share one, because every run may bring another."""
    return "(held)" if key == HELD else UNNAMED_LABEL if key.startswith(UNNAMED) else key


def _news(envelope: Envelope, new: Sequence[Incident]) -> Iterator[News]:
    now = time.time()
    for incident in new:
        yield News("incident.opened", incident, envelope.run, now)
    for incident in envelope.incidents:
        # Whoever was woken because a run had stopped wants to know when it goes on. Trends come and go quietly.
        if rule_named(incident.rule).halts and incident.resolved_at is not None and not incident.superseded:
            yield News("incident.resolved", incident, envelope.run, now)
        for kind in dict.fromkeys(action.kind for action in incident.actions if action.kind in ACTION_EVENTS):
            yield News(ACTION_EVENTS[kind], incident, envelope.run, now)
