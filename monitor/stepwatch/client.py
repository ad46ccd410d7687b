"""The daemon's HTTP API, as the probe, the command line and the dashboard use it."""

from __future__ import annotations

import http.client
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec

from stepwatch.errors import StepwatchError
from stepwatch.home import lease
from stepwatch.home.paths import Home, daemon_url
from stepwatch.schema import wire
from stepwatch.schema.records import Envelope, Incident, Receipt, RunSummary, Step, from_json
from stepwatch.schema.summaries import (
    Difference,
    IncidentDetail,
    LabelHistory,
    RunDetail,
    Series,
    StepSamples,
    StepsWanted,
    Table,
    Topic,
    Trial,
    TrialsWanted,
    Verdict,
    Window,
)
from stepwatch.settings import check_url
from stepwatch.transport import services

START_SECONDS = 60
MSGPACK = "application/msgpack"
PAST_DAMAGE = (
    "the database was damaged, so records may be missing; the damaged file is kept as stepwatch-damaged-*.db "
    "in the daemon's data directory, and deleting it ends this notice"
)
T = TypeVar("T")
Identified = TypeVar("Identified", Incident, RunSummary)


class DaemonUnavailable(StepwatchError):
    """No daemon answered."""

    timed_out = False


class Refused(StepwatchError):
    """The daemon will never take this request."""


class NotFound(StepwatchError):
    """The daemon has no such run, incident or file."""


class _Exported(msgspec.Struct):
    rank: int
    steps: list[Step]


@dataclass(frozen=True)
class Client:
    url: str
    token: str | None = field(default=None, repr=False)
    timeout: float = 15
    connection: http.client.HTTPConnection | None = field(default=None, repr=False, compare=False)

    @classmethod
    def find(cls, home: Home) -> Client | None:
        """The daemon that STEPWATCH_URL names, or this home's if it is up."""
        if url := daemon_url():
            if urlsplit(check_url(url, "STEPWATCH_URL")).username or urlsplit(url).query or not url.isascii():
                raise StepwatchError("STEPWATCH_URL must be a plain address; the token goes in STEPWATCH_TOKEN")
            return cls(url, services.chosen_token())
        address = services.find(home, "daemon")
        return cls(address.url, address.token) if address else None

    @classmethod
    def start(cls, home: Home) -> Client:
        """A daemon that cannot start says why in its log, and that becomes the error."""
        log = home.prepare().service_file("daemon", "log")
        size, deadline = log.stat().st_size if log.exists() else 0, time.monotonic() + START_SECONDS
        is_starting = services.start_daemon(home) and not daemon_url()
        while is_starting and not services.find(home, "daemon") and time.monotonic() < deadline:
            if not services.reports_locally(home):
                break
            if failure := re.search(rb"^stepwatch: (.*)\n", log.read_bytes()[size:], re.M):
                raise DaemonUnavailable(failure[1].decode(errors="replace").strip())
            time.sleep(0.02)
        return cls.wait(home, max(0, deadline - time.monotonic()))

    @classmethod
    def wait(cls, home: Home, seconds: float) -> Client:
        deadline = time.monotonic() + seconds
        while (client := cls.find(home)) is None:
            if holder := lease.holder_elsewhere(home):
                raise DaemonUnavailable(f"the daemon for {home.root} is on {holder.host}; run this command there")
            if not services.reports_locally(home):
                raise DaemonUnavailable("no daemon is started while STEPWATCH_SPOOL_ONLY is set")
            if time.monotonic() > deadline:
                raise DaemonUnavailable(f"the daemon did not start; see {home.service_file('daemon', 'log')}")
            time.sleep(0.02)
        return client

    def connected(self, timeout: float) -> Client:
        """A client for one thread, which keeps its connection open between calls."""
        client = replace(self, timeout=timeout)
        return replace(client, connection=client._new_connection())

    def deliver(self, envelope: Envelope) -> Receipt:
        reply = self._call("POST", "/envelopes", wire.encode(envelope))
        try:
            return from_json(reply, Receipt)
        except msgspec.DecodeError:
            raise DaemonUnavailable(f"what answers at {self.url} is not a stepwatch daemon") from None

    def upload(self, incident: str, file: Path) -> None:
        with file.open("rb") as content:
            self._call(
                "PUT", f"/incidents/{incident}/snapshot/{file.name}", content, os.fstat(content.fileno()).st_size
            )

    def runs(self) -> list[RunSummary]:
        return from_json(self._call("GET", "/runs"), list[RunSummary])

    def incidents(self) -> list[Incident]:
        return from_json(self._call("GET", "/incidents"), list[Incident])

    def verdicts(self) -> list[Verdict]:
        # The dashboard asks every second, and each run has a hundred settings.
        with self._response("GET", "/verdicts", accept=MSGPACK) as response:
            if response.getheader("Content-Type") != MSGPACK:
                return from_json(response.read(), list[Verdict])
            return msgspec.msgpack.decode(response.read(), type=list[Verdict])

    def trials(self, run: str) -> list[Trial]:
        return from_json(self._call("GET", f"/runs/{run}/trials"), list[Trial])

    def difference(self, first: str, second: str, first_trial: int | None, second_trial: int | None) -> Difference:
        query = _query(TrialsWanted(first_trial, second_trial))
        return from_json(self._call("GET", f"/runs/{first}/diff/{second}?{query}"), Difference)

    def run(self, run: str) -> RunDetail:
        return from_json(self._call("GET", f"/runs/{run}"), RunDetail)

    def series(self, run: str, topic: Topic, window: Window) -> Series:
        # Spelling out the numbers of many layers as JSON would take a good part of the time.
        with self._response("GET", f"/runs/{run}/series/{topic}?{_query(window)}", accept=MSGPACK) as response:
            return msgspec.msgpack.decode(response.read(), type=Table).series()

    def labels(self, run: str, window: Window) -> LabelHistory:
        return from_json(self._call("GET", f"/runs/{run}/labels?{_query(window)}"), LabelHistory)

    def incident(self, incident: str) -> IncidentDetail:
        return from_json(self._call("GET", f"/incidents/{incident}"), IncidentDetail)

    def acknowledge(self, incident: str, seen: bool = True) -> None:
        self._call("PUT" if seen else "DELETE", f"/incidents/{incident}/acknowledgement")

    def snapshot_file(self, incident: str, name: str) -> bytes:
        return self._call("GET", f"/incidents/{incident}/snapshot/{name}")

    def snapshot_pieces(self, incident: str, name: str) -> Iterator[bytes]:
        """For a file that may be larger than memory."""
        with self._response("GET", f"/incidents/{incident}/snapshot/{name}") as response:
            while piece := response.read(2**20):
                yield piece
            # Reading by size takes a reply that is cut short for its end.
            if response.length:
                raise http.client.IncompleteRead(b"", response.length)

    def all_steps(self, run: str, wanted: StepsWanted | None = None) -> Iterator[tuple[int, list[Step]]]:
        """Stored steps with their rank, some hundreds at a time."""
        path = f"/runs/{run}/export?{_query(wanted) if wanted else ''}"
        return ((block.rank, block.steps) for block in self._lines(path, _Exported))

    def samples(self, run: str, wanted: StepsWanted) -> Iterator[StepSamples]:
        return self._lines(f"/runs/{run}/samples?{_query(wanted)}", StepSamples)

    def remove_run(self, run: str) -> None:
        self._call("DELETE", f"/runs/{run}")

    def stop_run(self, run: str) -> None:
        self._call("POST", f"/runs/{run}/stop")

    def tidy(self) -> dict[str, int]:
        return from_json(self._call("POST", "/tidy"), dict[str, int])

    def status(self) -> dict[str, int]:
        return from_json(self._call("GET", "/status"), dict[str, int])

    def damage_notice(self) -> str | None:
        return PAST_DAMAGE if self.status().get("damaged_databases") else None

    def stop(self) -> None:
        self._call("POST", "/stop")

    def _lines(self, path: str, kind: type[T]) -> Iterator[T]:
        with self._response("GET", path) as response:
            pending = b""
            # Not readline(), which takes a reply that is cut short for its end.
            while chunk := response.read(2**20):
                *lines, pending = (pending + chunk).split(b"\n")
                for line in lines:
                    yield from_json(line, kind)

    def _new_connection(self) -> http.client.HTTPConnection:
        # http.client, because the higher-level clients send even loopback traffic to http_proxy.
        parts = urlsplit(self.url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        return kind(parts.hostname or "", parts.port, timeout=self.timeout, blocksize=2**18)

    def _call(self, method: str, path: str, body: bytes | BinaryIO | None = None, size: int | None = None) -> bytes:
        with self._response(method, path, body, size) as response:
            return response.read()

    @contextmanager
    def _response(
        self, method: str, path: str, body: bytes | BinaryIO | None = None, size: int | None = None, accept: str = "*/*"
    ) -> Iterator[http.client.HTTPResponse]:
        connection = self.connection or self._new_connection()
        headers = {"Content-Type": MSGPACK, "Accept": accept, "Authorization": f"Bearer {self.token or ''}"}
        if size is not None:
            headers |= {"Content-Type": "application/octet-stream", "Content-Length": str(size)}
        try:
            connection.request(method, f"{urlsplit(self.url).path}/api/v1{path}", body, headers)
            response = connection.getresponse()
            if response.status == 200:
                yield response
                return
            data = response.read()
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            failure = DaemonUnavailable(f"no daemon answers at {self.url} ({error})")
            failure.timed_out = isinstance(error, TimeoutError)
            raise failure from None
        finally:
            if connection is not self.connection:
                connection.close()
        cause = " ".join(data[:300].decode(errors="replace").split())
        kind = {400: Refused, 404: NotFound, 413: Refused}.get(response.status, StepwatchError)
        raise kind(f"the daemon said {response.status}: {cause}")


def _query(parameters: msgspec.Struct) -> str:
    return urlencode({name: value for name, value in msgspec.structs.asdict(parameters).items() if value is not None})


def pick(records: Sequence[Identified], wanted: str, noun: str) -> Identified:
    """The record that an id, a unique prefix of one, or "last" names."""
    matches = records[-1:] if wanted == "last" else [r for r in records if wanted and r.id.startswith(wanted)]
    if len(matches) > 1:
        raise StepwatchError(f"{wanted!r} matches {len(matches)} {noun}s; type more of the id")
    if not matches:
        raise NotFound(f"there is no {noun} yet" if wanted == "last" else f"there is no {noun} {wanted!r}")
    return matches[0]
