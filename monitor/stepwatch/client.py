"""The daemon's HTTP API, as the probe, the command line and the dashboard use it."""

from __future__ import annotations

import http.client
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec

from stepwatch import services
from stepwatch.errors import StepwatchError
from stepwatch.home import Home
from stepwatch.records import Envelope, Incident, Phase, Receipt, RunSummary, Step, from_json
from stepwatch.settings import check_url
from stepwatch.summaries import IncidentDetail, LabelHistory, RunDetail, Series, Topic, Verdict, Window

START_SECONDS = 20
Identified = TypeVar("Identified", Incident, RunSummary)


class DaemonUnavailable(StepwatchError):
    """No daemon answered."""


class NotFound(StepwatchError):
    """The daemon has no such run, incident or file."""


@dataclass(frozen=True)
class Client:
    url: str
    token: str | None = field(default=None, repr=False)
    timeout: float = 15

    @classmethod
    def find(cls, home: Home) -> Client | None:
        """The daemon that STEPWATCH_URL names, or this home's if it is up."""
        if url := os.environ.get("STEPWATCH_URL"):
            return cls(check_url(url, "STEPWATCH_URL").rstrip("/"), os.environ.get("STEPWATCH_TOKEN"))
        address = services.find(home, "daemon")
        return cls(address.url, address.token) if address else None

    @classmethod
    def start(cls, home: Home) -> Client:
        services.start_daemon(home.prepare())
        return cls.wait(home, START_SECONDS)

    @classmethod
    def wait(cls, home: Home, seconds: float) -> Client:
        deadline = time.monotonic() + seconds
        while (client := cls.find(home)) is None:
            if time.monotonic() > deadline:
                raise DaemonUnavailable(f"the daemon did not start; see {home.service_file('daemon', 'log')}")
            time.sleep(0.05)
        return client

    def deliver(self, envelope: Envelope) -> Receipt:
        return from_json(self._call("POST", "/envelopes", msgspec.msgpack.encode(envelope)), Receipt)

    def runs(self) -> list[RunSummary]:
        return from_json(self._call("GET", "/runs"), list[RunSummary])

    def steps(self, run: str, phase: Phase = "train", most: int = 500) -> list[Step]:
        return from_json(self._call("GET", f"/runs/{run}/steps?phase={phase}&most={most}"), list[Step])

    def incidents(self) -> list[Incident]:
        return from_json(self._call("GET", "/incidents"), list[Incident])

    def verdicts(self) -> list[Verdict]:
        return from_json(self._call("GET", "/verdicts"), list[Verdict])

    def run(self, run: str) -> RunDetail:
        return from_json(self._call("GET", f"/runs/{run}"), RunDetail)

    def series(self, run: str, topic: Topic, window: Window) -> Series:
        return from_json(self._call("GET", f"/runs/{run}/series/{topic}?{_query(window)}"), Series)

    def labels(self, run: str, window: Window) -> LabelHistory:
        return from_json(self._call("GET", f"/runs/{run}/labels?{_query(window)}"), LabelHistory)

    def incident(self, incident: str) -> IncidentDetail:
        return from_json(self._call("GET", f"/incidents/{incident}"), IncidentDetail)

    def acknowledge(self, incident: str, seen: bool = True) -> None:
        self._call("PUT" if seen else "DELETE", f"/incidents/{incident}/acknowledgement")

    def snapshot_file(self, incident: str, name: str) -> bytes:
        return self._call("GET", f"/incidents/{incident}/snapshot/{name}")

    def status(self) -> dict[str, int]:
        return from_json(self._call("GET", "/status"), dict[str, int])

    def stop(self) -> None:
        self._call("POST", "/stop")

    def _call(self, method: str, path: str, body: bytes | None = None) -> bytes:
        # http.client, because the higher-level clients send even loopback traffic to http_proxy.
        parts = urlsplit(self.url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        connection = kind(parts.hostname or "", parts.port, timeout=self.timeout)
        headers = {"Content-Type": "application/msgpack", "Authorization": f"Bearer {self.token or ''}"}
        try:
            connection.request(method, f"{parts.path}/api/v1{path}", body, headers)
            response = connection.getresponse()
            data = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise DaemonUnavailable(f"no daemon answers at {self.url} ({error})") from None
        finally:
            connection.close()
        if response.status == 200:
            return data
        cause = " ".join(data[:300].decode(errors="replace").split())
        raise (NotFound if response.status == 404 else StepwatchError)(f"the daemon said {response.status}: {cause}")


def _query(window: Window) -> str:
    return urlencode(msgspec.structs.asdict(window))


def pick(records: Sequence[Identified], wanted: str, noun: str) -> Identified:
    """The record that an id, a unique prefix of one, or "last" names."""
    matches = records[-1:] if wanted == "last" else [r for r in records if wanted and r.id.startswith(wanted)]
    if len(matches) > 1:
        raise StepwatchError(f"{wanted!r} matches {len(matches)} {noun}s; type more of the id")
    if not matches:
        raise NotFound(f"there is no {noun} yet" if wanted == "last" else f"there is no {noun} {wanted!r}")
    return matches[0]
