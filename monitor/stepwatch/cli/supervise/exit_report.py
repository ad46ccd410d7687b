"""Tells the daemon, and the terminal, how a supervised command has ended."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time

from msgspec.structs import replace

from stepwatch.access import links
from stepwatch.cli.supervise import exit_status, launching
from stepwatch.client import Client
from stepwatch.errors import StepwatchError
from stepwatch.home import identity, spool
from stepwatch.home.paths import Home
from stepwatch.schema.records import Envelope, Incident
from stepwatch.schema.vitals import Ending
from stepwatch.text.explanation import explain, say
from stepwatch.transport import delivery
from stepwatch.watchdog.status_dir import Status, StatusDir

EXIT_SECONDS = 3


def tell_the_end(home: Home, own: Status, directory: StatusDir, exit_: launching.Exit) -> None:
    found = exit_status.examine(home, own, identity.latest(home, own.run), exit_, directory.was_terminated())
    for incident in found.incidents:
        if not incident.step:
            _add_last_step(home, incident)
    for envelope in found.endings:
        spool.put(home, envelope)
    ended = replace(own.run, status=found.outcome, ended=time.time(), exit_code=exit_.status)
    *left, run = identity.endings(home, ended)
    # It is the run that ended badly, if at all. The supervisor is no process to blame.
    vitals = own.vitals(None, ending=Ending(time=time.time(), outcome="finished"))
    for other in left:
        spool.put(home, Envelope(run=other, process=own.process, vitals=vitals))
    delivery.deliver_one(
        home, Envelope(run=run, process=own.process, incidents=found.incidents, vitals=vitals), EXIT_SECONDS
    )
    for incident in found.incidents:
        say(explain(incident, links.printed_link(home, incident.id, sys.stderr)))


def _add_last_step(home: Home, incident: Incident) -> None:
    """For a death that left no status directory, such as a crash while Python shuts down."""
    with contextlib.suppress(StepwatchError):
        if client := Client.find(home):
            run = dataclasses.replace(client, timeout=EXIT_SECONDS).run(incident.run).verdict.run
            incident.step, incident.update, incident.epoch = run.step, run.update, run.epoch
