"""`stepwatch stop`."""

from __future__ import annotations

from stepwatch.cli.shared import named, reader
from stepwatch.client import Client
from stepwatch.errors import StepwatchError
from stepwatch.home import stop_requests
from stepwatch.home.paths import Home
from stepwatch.text.explanation import printable


def stop(wanted: str) -> None:
    source = reader()
    run = named(source.runs(), wanted, "run")
    if run.status != "running":
        raise StepwatchError(f"run {run.id[:8]} has ended already ({run.status})")
    if isinstance(source, Client):
        source.stop_run(run.id)
    else:
        home = Home.current()
        try:
            stop_requests.put(home, run)
        except OSError as error:
            raise home.unwritable(error) from None
    print(printable(f"Run {run.id[:8]} ({run.name}) has been asked to stop before its next update."))
