"""Test messages. They take the same way as real alerts, less the outbox, so no daemon need be up."""

from __future__ import annotations

import socket
import time
from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct

from stepwatch.daemon.alerts.destinations import FILE, Configuration, Destination, load
from stepwatch.daemon.alerts.messages import Alert
from stepwatch.daemon.alerts.transport import host_of
from stepwatch.errors import StepwatchError
from stepwatch.home.paths import Home
from stepwatch.rules import Rule
from stepwatch.rules.incidents import new_incident
from stepwatch.schema.records import Run, new_id
from stepwatch.settings import check_url, load_settings


class SendResult(Struct, kw_only=True):
    destination: str | None
    service: str
    host: str
    filters: dict[str, list[str]]
    failure: str | None

    def __str__(self) -> str:
        result = f"FAILED: {self.failure}" if self.failure else "delivered"
        if self.service == "teams" and not self.failure:
            result = "accepted; Teams shows it later or never, so look at the channel"
        only = " and ".join(f"{name} is {' or '.join(values)}" for name, values in self.filters.items())
        line = f"{self.destination or 'webhook'} ({self.service} at {self.host}): {result}"
        return line + (f"\n  gets alerts only where {only}" if only else "")


def try_destinations(home: Home, name: str | None, webhook: str | None) -> tuple[list[SendResult], list[str]]:
    """What happened at each destination, and what is wrong with the configuration."""
    configuration = load(home)
    chosen = _choose(configuration, name, webhook)
    if not chosen and not configuration.problems:
        known = ", ".join(configuration.named)
        raise StepwatchError(
            f"{home.root / FILE} has no destination of that name, only {known}; for a URL, use --webhook"
            if known
            else f'there is no destination yet; in {home.root / FILE}, write [destinations.me] and below it url = "..."'
        )

    def attempt(destination: Destination) -> SendResult:
        return SendResult(
            destination=destination.name,
            service=destination.service.name,
            host=host_of(destination.url),
            filters=dict(destination.filters),
            failure=destination.deliver(home, [_test_alert(configuration)]).failure,
        )

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(attempt, chosen)), configuration.problems


def _choose(configuration: Configuration, name: str | None, webhook: str | None) -> list[Destination]:
    if name and webhook:
        raise StepwatchError("give a destination's name or --webhook, not both")
    if webhook is not None:
        return [configuration.unnamed(check_url(webhook, "--webhook"))]
    if name:
        return [destination for destination in configuration.destinations if destination.name == name]
    own = load_settings().webhook
    if own and all(destination.url != own for destination in configuration.destinations):
        return [*configuration.destinations, configuration.unnamed(own)]
    return configuration.destinations


def _test_alert(configuration: Configuration) -> Alert:
    run = Run(id=new_id(), name="test", host=socket.gethostname(), started=time.time())
    summary = f"alerts from {run.host} arrive here; nothing is wrong"
    incident = new_incident(Rule("test", "warning", "nothing"), run, new_id(), summary, time=run.started)
    return Alert("test", incident, run, configuration.public_url)
