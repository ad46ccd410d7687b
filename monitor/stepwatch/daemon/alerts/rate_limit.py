"""The way to one URL: its pace, and one message at a time on a thread of its own."""

from __future__ import annotations

import dataclasses
import logging
import math
import random
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence

from stepwatch.daemon.alerts.destinations import Configuration, Destination
from stepwatch.daemon.alerts.messages import LATE_SECONDS, Alert
from stepwatch.daemon.alerts.outbox import News, Outbox, WaitingAlert
from stepwatch.daemon.alerts.protocols import PostResult, Service
from stepwatch.errors import StepwatchError
from stepwatch.home.paths import Home

LONGEST_PAUSE_SECONDS = 300
GONE_SECONDS = 3600
GIVE_UP_SECONDS = 3 * 86400
"""Longer than a weekend."""
FEWEST_ATTEMPTS = 20
"""Days in which the machine was off are no reason to give up."""

log = logging.getLogger(__name__)


class TokenBucket:
    """A token bucket: a few messages at once, then one in each interval."""

    def __init__(self, service: Service) -> None:
        self._burst, self._interval = service.burst, service.interval
        self._full_at = self._quiet_until = -math.inf

    def allowance(self, now: float) -> int:
        if now < self._quiet_until:
            return 0
        return self._burst - math.ceil(max(0, self._full_at - now) / self._interval)

    def spend(self, now: float, then_wait: float) -> None:
        self._full_at, self._quiet_until = max(now, self._full_at) + self._interval, now + then_wait

    def is_rested(self, now: float) -> bool:
        return now >= max(self._full_at, self._quiet_until)


class RateLimitedSender:
    def __init__(
        self,
        home: Home,
        outbox: Outbox,
        service: Service,
        stopping: threading.Event,
        on_done: Callable[[Destination, PostResult | None], None],
    ) -> None:
        self._home, self._outbox, self._stopping, self._on_done = home, outbox, stopping, on_done
        self._pace = TokenBucket(service)
        self._gone, self._gone_until = PostResult(), -math.inf
        self.free = threading.Event()
        self.free.set()

    def can_be_forgotten(self) -> bool:
        now = time.monotonic()
        return self.free.is_set() and self._pace.is_rested(now) and now >= self._gone_until

    def offer(self, destination: Destination, configuration: Configuration) -> None:
        """Start on the destination's next message, if the way is clear."""
        if self.free.is_set() and self._pace.allowance(time.monotonic()) > 0:
            thread = threading.Thread(target=self._work, args=(destination, configuration), name="alert", daemon=True)
            self.free.clear()
            try:
                thread.start()
            except RuntimeError:
                # Login nodes limit each user's threads. The alert waits for the next round.
                self.free.set()

    def _work(self, destination: Destination, configuration: Configuration) -> None:
        outcome = None
        try:
            outcome = self._send_next(destination, configuration)
        except Exception:
            if not self._stopping.is_set():
                log.exception("the alerts for %s could not be worked through", destination)
                self._stopping.wait(30)
        finally:
            self.free.set()
            self._on_done(destination, outcome)

    def _send_next(self, destination: Destination, configuration: Configuration) -> PostResult | None:
        service = destination.service
        entries = self._outbox.due(destination.key, max(service.most_merged, service.burst + 1))
        if not entries:
            return None
        # Each alert gets a message of its own for as long as the pace allows one for each.
        entries = entries[: service.most_merged if len(entries) > self._pace.allowance(time.monotonic()) else 1]
        if time.monotonic() < self._gone_until:
            outcome = self._gone
        else:
            outcome = destination.deliver(self._home, [self._alert(entry.news, configuration) for entry in entries])
            self._pace.spend(time.monotonic(), outcome.wait)
            if outcome.gone:
                self._gone, self._gone_until = outcome, time.monotonic() + GONE_SECONDS
        if outcome.retry and all(map(_is_hopeless, entries)):
            outcome = dataclasses.replace(outcome, retry=False)
        # Until the outcome is on disk, going on would send the same message again and again.
        while not self._noted(destination, entries, outcome) and not self._stopping.wait(5):
            pass
        return outcome

    def _alert(self, news: News, configuration: Configuration) -> Alert:
        age = time.time() - (news.incident.time if news.event == "incident.opened" else news.queued)
        late = int(age) if age > LATE_SECONDS else None
        link = configuration.link(self._home, news.incident.id)
        return Alert(news.event, news.incident, news.run, link, late)

    def _noted(self, destination: Destination, entries: Sequence[WaitingAlert], outcome: PostResult) -> bool:
        what = f"incident {entries[0].news.incident.id}" + (f" and {len(entries) - 1} more" if entries[1:] else "")
        try:
            if outcome.failure and outcome.retry:
                pause = max(outcome.wait, back_off(min(entry.attempts for entry in entries)))
                self._outbox.postpone(entries, time.time() + pause, outcome.failure, throttled=outcome.wait > 0)
                log.warning("%s did not take %s (%s); next try in %.0f s", destination, what, outcome.failure, pause)
            elif outcome.failure:
                self._outbox.settle(entries, outcome.failure)
                log.error("%s did not take %s (%s); giving up", destination, what, outcome.failure)
            else:
                self._outbox.settle(entries, None)
                self._outbox.hurry(destination.key)
                log.info("%s took %s", destination, what)
        except (sqlite3.Error, StepwatchError) as error:
            log.error("what became of the alert for %s cannot be stored (%s)", what, error)
            return False
        return True


def _is_hopeless(entry: WaitingAlert) -> bool:
    return entry.attempts + 1 >= FEWEST_ATTEMPTS and time.time() - entry.news.queued > GIVE_UP_SECONDS


def back_off(earlier_attempts: int) -> float:
    return min(2.0 ** min(earlier_attempts, 20), LONGEST_PAUSE_SECONDS) * random.uniform(0.8, 1)
