"""Gets envelopes and snapshots to the daemon, by HTTP or through the spool. Everything that reports to it uses this."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from stepwatch.client import Client, DaemonUnavailable, NotFound, Refused
from stepwatch.errors import StepwatchError
from stepwatch.home import spool
from stepwatch.home.paths import UPLOADED_FILES, Home, daemon_url, is_spool_only
from stepwatch.home.snapshots import LARGEST_UPLOAD
from stepwatch.schema import wire
from stepwatch.schema.records import Envelope, Incident, Receipt
from stepwatch.settings import Limits, load_limits
from stepwatch.transport import services

RECOUNT_SECONDS = 60


@dataclasses.dataclass(eq=False)
class _Item:
    """An envelope that waits in memory, in the spool, or in both."""

    envelope: Envelope | None = None
    path: Path | None = None
    key: str | None = None
    steps: int = 0
    revision: int = 0
    is_fault: bool = False
    added_at: float = dataclasses.field(default_factory=time.monotonic)


class DeliveryQueue:
    """Holds each envelope until a daemon has it. Any thread may add and save, but only one may deliver.

    A saved envelope may be taken by the home's daemon or the forwarder too. The daemon counts it once.
    """

    def __init__(
        self,
        home: Home,
        timeout: float,
        on_warnings: Callable[[str, Sequence[Incident]], None] | None = None,
        on_problem: Callable[[str], None] = lambda text: None,
    ) -> None:
        """`on_warnings` gets the process that an envelope came from and the daemon's warnings for it."""
        self._home, self._timeout, self._on_problem = home, timeout, on_problem
        self._on_warnings = on_warnings or (lambda process, warnings: spool.reply(home, process, warnings))
        self._urgent: dict[str, _Item] = {}
        self._routine: deque[_Item] = deque()
        self._snapshots: dict[str, Path | None] = {}
        """Each incident's note in the spool, or None once its snapshot is uploaded."""
        self._client: Client | None = None
        # Re-entrant, because a signal handler may end the run.
        self._lock = threading.RLock()
        self._room, self._counted_at = 0.0, -float("inf")
        self.dropped_steps = 0
        self.stopped_run: str | None = None
        """A run that the daemon has been asked to stop."""
        self.is_answering = False
        """Whether the latest attempt reached a daemon."""

    @property
    def is_empty(self) -> bool:
        return not (self._urgent or self._routine or self.waiting_snapshots())

    @property
    def age(self) -> float:
        """For how many seconds the oldest steps have waited."""
        with self._lock:
            return time.monotonic() - self._routine[0].added_at if self._routine else 0

    def add(self, envelope: Envelope) -> None:
        """Steps go oldest first, because the trend rules pass over a step that comes late."""
        with self._lock:
            self._routine.append(_Item(envelope, steps=len(envelope.steps)))

    def add_urgent(self, key: str, envelope: Envelope, save: bool = True) -> None:
        """It goes before any steps, is never dropped, and replaces an earlier revision with the same key.

        If the disk refuses it, this raises OSError and the envelope waits in memory.
        """
        revision = max((incident.revision for incident in envelope.incidents), default=0)
        is_fault = any(incident.severity == "fault" for incident in envelope.incidents)
        item = _Item(envelope, key=key, revision=revision, is_fault=is_fault)
        with self._lock:
            earlier = self._urgent.get(key)
            if earlier and earlier.revision > revision:
                return
            self._urgent[key] = item
            if save:
                item.path = spool.put(self._home, envelope)
                if earlier and earlier.path:
                    spool.remove(earlier.path)

    def add_snapshot(self, incident: str) -> None:
        """Only a daemon with another home needs it. The note on disk lets the forwarder finish the upload."""
        with self._lock, contextlib.suppress(OSError):
            if daemon_url() and incident not in self._snapshots and (self._home.snapshots / incident).is_dir():
                self._snapshots[incident] = spool.put_snapshot(self._home, incident)

    def adopt(self, paths: Iterable[Path]) -> None:
        """Take on files that other processes left in the spool, in the order given."""
        with self._lock:
            for path in paths:
                if path.suffix == spool.SNAPSHOT:
                    self._snapshots[path.name] = path
                else:
                    self._routine.append(_Item(path=path))

    def save(self) -> None:
        """Write to the spool what is only in memory. If the disk refuses, this raises OSError and the rest stays."""
        with self._lock:
            for item in list(self._urgent.values()):
                if item.envelope and not item.path:
                    item.path = spool.put(self._home, item.envelope)
            for item in list(self._routine):
                if item.envelope:
                    if time.monotonic() - self._counted_at > RECOUNT_SECONDS:
                        self._count_room()
                    item.path, item.envelope = spool.put(self._home, item.envelope), None
                    self._room -= spool.size(item.path)
                    self._make_room(item)

    def forget_taken(self) -> None:
        """Let go of the files that someone else has delivered."""
        with self._lock:
            for item in list(self._urgent.values()):
                if item.path and not item.path.exists():
                    self._forget(item)
            while self._routine and (path := self._routine[0].path) and not path.exists():
                self._forget(self._routine[0])

    def connect(self) -> bool:
        """Whether there is a daemon to try."""
        if not (self._client or is_spool_only()) and (found := Client.find(self._home)):
            self._client = found.connected(self._timeout)
        return self._client is not None

    def close(self) -> None:
        if self._client and self._client.connection:
            self._client.connection.close()
        self._client, self.is_answering = None, False

    def deliver_next(self) -> bool:
        """False if nothing waits. Unless the daemon takes or refuses the envelope, it stays and this raises."""
        with self._lock:
            # Faults first: a daemon with a full disk alerts on the one that it cannot store, and sees no more.
            item = max(self._urgent.values(), key=lambda item: item.is_fault, default=None)
            if not (item := item or next(iter(self._routine), None)):
                return False
            source = item.envelope or item.path
        try:
            if envelope := spool.read(source) if isinstance(source, Path) else source:
                receipt = self._post(envelope)
                self.stopped_run = envelope.run.id if receipt.stop else self.stopped_run
                self._on_warnings(envelope.process, receipt.warnings)
        except FileNotFoundError:
            self._forget(item)
        except OSError as error:
            # A file server may be away for a moment, so the file stays for whoever empties the spool next.
            self._on_problem(f"{source} cannot be read for now ({error.strerror})")
            self._forget(item)
        except (Refused, wire.BadEnvelope) as error:
            self._forget(item, spool.set_aside, lost_steps=item.steps)
            what = f"{item.path.name} was set aside" if item.path else "some records were refused"
            self._on_problem(f"{what}: {error}")
        else:
            self._forget(item, spool.remove)
        return True

    def deliver_all(self) -> None:
        while self.deliver_next():
            pass

    def waiting_snapshots(self) -> list[str]:
        return [key for key, note in self._snapshots.copy().items() if note]

    def upload(self, snapshots: Iterable[str]) -> None:
        """Send what the daemon lacks of these, whose incidents it must have. Another thread may deliver meanwhile."""
        for key in snapshots:
            if (note := self._snapshots[key]) and (found := Client.find(self._home)):
                client, incident = dataclasses.replace(found, timeout=self._timeout), spool.incident_of(note)
                with contextlib.suppress(NotFound, Refused, OSError):
                    known = client.incident(incident).snapshot_files
                    for name in UPLOADED_FILES:
                        path = self._home.snapshots / incident / name
                        if name not in known and path.stat().st_size <= LARGEST_UPLOAD:
                            client.upload(incident, path)
                spool.remove(note)
                self._snapshots[key] = None

    def _post(self, envelope: Envelope) -> Receipt:
        was_connected = self._client is not None
        if not (self.connect() and self._client):
            raise DaemonUnavailable("the daemon is not running")
        try:
            try:
                receipt = self._client.deliver(envelope)
            except Refused:
                # Checking every name's length beforehand would cost each step of every run.
                receipt = self._client.deliver(wire.decode_truncating(wire.encode(envelope)))
        except (Refused, wire.BadEnvelope):
            self.is_answering = True
            raise
        except StepwatchError as error:
            self.close()
            if was_connected and isinstance(error, DaemonUnavailable) and not error.timed_out:
                # The connection was old, or the daemon has been restarted.
                return self._post(envelope)
            raise
        self.is_answering = True
        return receipt

    def _forget(self, item: _Item, dispose: Callable[[Path], None] | None = None, lost_steps: int = 0) -> None:
        with self._lock:
            if item.key and self._urgent.get(item.key) is item:
                del self._urgent[item.key]
            elif item in self._routine:
                self._routine.remove(item)
                self._room += spool.size(item.path) if item.path else 0
                self.dropped_steps += lost_steps
            if item.path and dispose:
                dispose(item.path)

    def _make_room(self, newest: _Item) -> None:
        """Past the home's cap, this queue's oldest steps go: the latest ones explain a failure."""
        while self._room < 0 and (oldest := self._routine[0]) is not newest and oldest.path:
            try:
                oldest.path.unlink()
            except FileNotFoundError:
                self._forget(oldest)
            else:
                self._forget(oldest, lost_steps=oldest.steps)

    def _count_room(self) -> None:
        try:
            limits = load_limits(self._home)
        except StepwatchError:
            limits = Limits()
        self._room, self._counted_at = limits.spool_mb * 1e6 - spool.total_size(self._home), time.monotonic()


def deliver_one(home: Home, envelope: Envelope, seconds: float) -> None:
    """Put an envelope on disk, and deliver it if a daemon answers within `seconds`. If not, one will take it later."""
    with contextlib.closing(DeliveryQueue(home, seconds)) as queue:
        queue.add_urgent(envelope.process, envelope)
        if seconds and not is_spool_only():
            with contextlib.suppress(StepwatchError):
                Client.wait(home, seconds)
                queue.deliver_all()
                return
    services.start_daemon(home)
