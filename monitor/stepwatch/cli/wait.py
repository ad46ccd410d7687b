"""`stepwatch wait`: blocks until a run has an incident or ends."""

from __future__ import annotations

import contextlib
import math
import time
from typing import Annotated

import typer

from stepwatch.cli.shared import AsJson, RunOrLast, named, print_json, quiet_reader, reader
from stepwatch.client import Client, DaemonUnavailable
from stepwatch.home.paths import Home
from stepwatch.schema.records import Incident
from stepwatch.schema.summaries import RunDetail
from stepwatch.text.explanation import explain, printable
from stepwatch.transport import services

POLL_SECONDS = 0.25
POLL_SECONDS_WITHOUT_A_DAEMON = 2
TIMED_OUT = 124


def wait(
    run: RunOrLast = "last",
    seen: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Skip the run's first N incidents. By default, all that it has now."),
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help=f"Give up after this time, with status {TIMED_OUT}.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Wait until a run has its next incident, or ends."""
    source = reader()
    detail = source.run(named(source.runs(), run, "run").id)
    known = {incident.id for incident in detail.incidents[:seen]}
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while not (new := [i for i in detail.incidents if i.id not in known]) and detail.verdict.run.status == "running":
        if (left := deadline - time.monotonic()) <= 0:
            break
        is_offline = not isinstance(source, Client)
        if is_offline:
            # Only a daemon notices that a run has been killed.
            with contextlib.suppress(OSError):
                services.start_daemon(Home.current())
        time.sleep(min(left, POLL_SECONDS_WITHOUT_A_DAEMON if is_offline else POLL_SECONDS))
        # A daemon that is being restarted is no reason to stop waiting.
        with contextlib.suppress(DaemonUnavailable):
            source = quiet_reader()
            detail = source.run(detail.verdict.run.merged_into or detail.verdict.run.id)
    event = "incident" if new else "timeout" if detail.verdict.run.status == "running" else "end"
    incident = new[0] if new else detail.verdict.finding if event == "end" else None
    if as_json:
        counts = {"seen": len(known) + bool(new)}
        print_json(
            {"event": event, "state": detail.verdict.state, "run": detail.verdict.run, "incident": incident} | counts
        )
    else:
        print(_text(detail, incident))
    raise typer.Exit(TIMED_OUT if event == "timeout" else 0)


def _text(detail: RunDetail, incident: Incident | None) -> str:
    run = detail.verdict.run
    how = "is running" if run.status == "running" else f"has ended ({run.status})"
    line = printable(f"{run.name} ({run.id[:8]}) {how}, at step {run.step:,}")
    return f"{line}\n{explain(incident)}" if incident else line
