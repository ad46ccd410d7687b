"""Carries what waits in the spool to a daemon. As a program, it does so for STEPWATCH_URL after a run has gone."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path

from stepwatch.cleanup import tidying
from stepwatch.errors import StepwatchError
from stepwatch.home import spool
from stepwatch.home.paths import UPLOADED_FILES, Home, is_spool_only
from stepwatch.home.snapshots import LARGEST_UPLOAD
from stepwatch.schema.records import Envelope, Receipt
from stepwatch.schema.wire import BadEnvelope
from stepwatch.settings import load_limits
from stepwatch.transport import services
from stepwatch.transport.client import Client, NotFound, Refused

PATIENCE_SECONDS = 3600
"""After this long without an answer it leaves the rest to the next run."""
LONGEST_PAUSE = 5


class Unreadable(StepwatchError):
    """The file stays for another try: a file server may be away for a moment."""


def hand_over(home: Home, envelope: Envelope, seconds: float) -> None:
    """Put an envelope on disk, and deliver it if a daemon answers within `seconds`. If not, one will take it later."""
    path = spool.put(home, envelope)
    if seconds and not is_spool_only():
        with contextlib.suppress(StepwatchError):
            dataclasses.replace(Client.wait(home, seconds), timeout=seconds).deliver(envelope)
            spool.remove(path)
            return
    services.start_daemon(home)


def forward(client: Client, path: Path) -> tuple[str, Receipt] | None:
    """Deliver and delete one file. The result is the process that wrote it, and the daemon's reply."""
    try:
        envelope = spool.read(path)
        receipt = client.deliver(envelope)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise Unreadable(f"{path.name} cannot be read for now ({error.strerror})") from None
    except (BadEnvelope, Refused) as error:
        spool.set_aside(path)
        raise Refused(f"{path.name} was set aside: {error}") from None
    spool.remove(path)
    return envelope.process, receipt


def upload(client: Client, home: Home, note: Path) -> None:
    """Send the daemon what it lacks of a snapshot. It lacks nothing if it shares this home."""
    incident = spool.incident_of(note)
    with contextlib.suppress(NotFound, Refused, OSError):
        known = client.incident(incident).snapshot_files
        for name in UPLOADED_FILES:
            path = home.snapshots / incident / name
            if name not in known and path.stat().st_size <= LARGEST_UPLOAD:
                client.upload(incident, path)
    spool.remove(note)


def _deliveries(home: Home, client: Client, paths: list[Path]) -> Iterator[Path]:
    """Each file as it is delivered. One that cannot be read holds up no other."""
    unreadable = None
    for path in paths:
        try:
            if path.suffix == spool.SNAPSHOT:
                upload(client, home, path)
            elif delivered := forward(client, path):
                spool.reply(home, delivered[0], delivered[1].warnings)
        except Unreadable as error:
            unreadable = error
        else:
            yield path
    if unreadable:
        raise unreadable


def _deliver_all(home: Home, client: Client) -> bool:
    """False if it has given up."""
    pause, deadline = 0.25, time.monotonic() + PATIENCE_SECONDS
    while paths := services.undelivered(home):
        try:
            for _ in _deliveries(home, client, paths):
                pause, deadline = 0.25, time.monotonic() + PATIENCE_SECONDS
        except StepwatchError as error:
            if pause < LONGEST_PAUSE:
                print(time.strftime("%Y-%m-%d %H:%M:%S"), error, flush=True)
            if time.monotonic() > deadline:
                return False
            pause = min(2 * pause, LONGEST_PAUSE)
        time.sleep(pause)
    return True


def main() -> None:
    import filelock

    home = Home.current()
    client, name = Client.find(home), services.courier_name(home)
    lock, goes_on = filelock.FileLock(home.service_file(name, "lock"), timeout=1), True
    # Looks once more after it has stopped being announced: a run that saw it then has started no other.
    while client and goes_on and services.undelivered(home):
        try:
            with lock, services.announced(home, name, client.url):
                goes_on = _deliver_all(home, client)
        except filelock.Timeout:
            return
    with contextlib.suppress(StepwatchError):
        tidying.tidy_files(home, load_limits(home))


if __name__ == "__main__":
    main()
