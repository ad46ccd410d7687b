"""`stepwatch run`: starts the script with the probe in it, and records the ending that the script itself cannot."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from stepwatch import courier, identity, links, processes, services, spool
from stepwatch.cli import aftermath, launching
from stepwatch.client import Client
from stepwatch.deaths.box import Box, Status, boxes_of, sweep
from stepwatch.deaths.summons import summon_witness
from stepwatch.errors import StepwatchError
from stepwatch.explanation import explain, say
from stepwatch.home import Home, HomeIsFull, Launch, daemon_url, replayable_environment
from stepwatch.records import Envelope, Incident, new_id
from stepwatch.settings import WEBHOOK_IGNORED, Settings, as_environment, disabled
from stepwatch.vitals import Ending

EXIT_SECONDS = 3


def supervise(target: launching.Target, settings_from: Callable[[], Settings], run_id: str | None = None) -> int:
    environment = services.unwatched_environment()
    if disabled():
        return launching.run_child(target.command, environment)
    settings, home = settings_from(), Home.current()
    # Checks STEPWATCH_URL while an error can still be reported.
    Client.find(home)
    if settings.webhook and daemon_url():
        say(WEBHOOK_IGNORED)
    own = _own_status(home, target, settings, run_id)
    launch = Launch(
        command=target.command,
        directory=str(Path.cwd()),
        environment=replayable_environment(environment),
        webhook=settings.webhook,
    )
    try:
        box = _begin(home, own, launch)
    except HomeIsFull as error:
        # A job that has queued for hours must not be lost to its monitor.
        say(f"stepwatch: this run is not watched: {error}")
        return launching.run_child(target.command, environment)
    if own.has_own_witness:
        summon_witness(home, box)
    ours = as_environment(settings) | {
        "STEPWATCH_NAME": own.run.name,
        "STEPWATCH_RUN": own.run.id,
        "STEPWATCH_SUPERVISOR": own.process,
        "STEPWATCH_HOME": str(home.root),
    }
    try:
        exit_ = launching.follow_child(target.command, launching.with_boot(environment | ours), box.note_termination)
    except StepwatchError:
        box.end(Ending(time=time.time(), outcome="failed"))
        raise
    try:
        _tell_the_end(home, own, box, exit_)
    except OSError as error:
        say(f"stepwatch: the end of the run could not be recorded ({error.strerror})")
    box.remove()
    sweep(home)
    return exit_.status


def _begin(home: Home, own: Status, launch: Launch) -> Box:
    try:
        home.prepare().save_launch(own.run.id, launch)
        box = Box.create(home, own)
        courier.hand_over(home, own.envelope(own.vitals(None)), 0)
    except OSError as error:
        for unfinished in boxes_of(home, own.run.id, own.process):
            unfinished.remove()
        raise home.unwritable(error) from None
    return box


def _own_status(home: Home, target: launching.Target, settings: Settings, run_id: str | None) -> Status:
    run = identity.new_run(
        home,
        name=settings.name or target.name,
        script=target.script,
        command=target.command,
        owner=settings.owner,
        project=settings.project,
    )
    pid = os.getpid()
    return Status(
        run=replace(run, id=run_id or run.id),
        process=new_id(),
        pid=pid,
        born=processes.birth(pid),
        time=time.time(),
        rank=identity.rank(),
        rules=settings.rules,
        is_supervisor=True,
        announced=True,
        has_own_witness=not services.reports_locally(home),
    )


def _tell_the_end(home: Home, own: Status, box: Box, exit_: launching.Exit) -> None:
    found = aftermath.examine(home, own, identity.latest(home, own.run), exit_, box.was_terminated())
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
    courier.hand_over(
        home, Envelope(run=run, process=own.process, incidents=found.incidents, vitals=vitals), EXIT_SECONDS
    )
    for incident in found.incidents:
        say(explain(incident, links.printed_link(home, incident.id)))


def _add_last_step(home: Home, incident: Incident) -> None:
    """For a death that left no box, such as a crash while Python shuts down."""
    with contextlib.suppress(StepwatchError):
        if client := Client.find(home):
            run = dataclasses.replace(client, timeout=EXIT_SECONDS).run(incident.run).verdict.run
            incident.step, incident.epoch = run.step, run.epoch
