"""A program that delivers what runs have left in the spool for STEPWATCH_URL."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from stepwatch.cleanup import tidying
from stepwatch.client import Client
from stepwatch.errors import StepwatchError
from stepwatch.home.paths import Home
from stepwatch.settings import load_limits
from stepwatch.transport import services
from stepwatch.transport.delivery import DeliveryQueue

GIVE_UP_SECONDS = 3600
"""After this long without an answer it leaves the rest to the next run."""
ANSWER_SECONDS = 15
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 5


def forward(home: Home, paths: list[Path], on_problem: Callable[[str], None]) -> None:
    """One attempt. The files that cannot be delivered yet stay where they are."""
    with contextlib.closing(DeliveryQueue(home, ANSWER_SECONDS, on_problem=on_problem)) as queue:
        queue.adopt(paths)
        try:
            queue.deliver_all()
            queue.upload(queue.waiting_snapshots())
        except StepwatchError as error:
            on_problem(str(error))


def _empty_the_spool(home: Home) -> bool:
    """False if it has given up."""
    pause, deadline = FIRST_PAUSE, time.monotonic() + GIVE_UP_SECONDS
    while paths := services.undelivered(home):
        forward(home, paths, _log if pause < LONGEST_PAUSE else lambda text: None)
        if not set(paths) <= set(services.undelivered(home)):
            pause, deadline = FIRST_PAUSE, time.monotonic() + GIVE_UP_SECONDS
        elif time.monotonic() > deadline:
            return False
        else:
            pause = min(2 * pause, LONGEST_PAUSE)
        time.sleep(pause)
    return True


def _log(text: str) -> None:
    print(time.strftime("%Y-%m-%d %H:%M:%S"), text, flush=True)


def main() -> None:
    import filelock

    home = Home.current()
    client, name = Client.find(home), services.forwarder_name(home)
    lock, goes_on = filelock.FileLock(home.service_file(name, "lock"), timeout=1), True
    # Looks once more after it has stopped being announced: a run that saw it then has started no other.
    while client and goes_on and services.undelivered(home):
        try:
            with lock, services.announced(home, name, client.url):
                goes_on = _empty_the_spool(home)
        except filelock.Timeout:
            return
    with contextlib.suppress(StepwatchError):
        tidying.tidy_files(home, load_limits(home))


if __name__ == "__main__":
    main()
