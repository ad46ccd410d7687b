"""`stepwatch run`: starts the script with the probe in it, and records the ending that the script itself cannot."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from stepwatch.cli.supervise import launching
from stepwatch.errors import StepwatchError
from stepwatch.home import identity, spool
from stepwatch.home.paths import Home, HomeIsFull, Launch, daemon_url
from stepwatch.schema.records import new_id
from stepwatch.schema.vitals import Ending
from stepwatch.settings import WEBHOOK_IGNORED, Choices, Settings, disabled
from stepwatch.system import launchers, processes
from stepwatch.text.explanation import printable, say
from stepwatch.transport import services
from stepwatch.watchdog.starting import start_watchdog
from stepwatch.watchdog.status_dir import Status, StatusDir, status_dirs_of, sweep


def supervise(target: launching.Target, choices_from: Callable[[], Choices], run_id: str | None = None) -> int:
    environment = services.unwatched_environment()
    if disabled():
        return launching.run_child(target.command, environment)
    choices, home = choices_from(), Home.current()
    settings = choices.settings()
    _check_destinations(home, settings)
    own = _own_status(home, target, settings, run_id)
    launch = Launch(
        command=target.command,
        directory=str(Path.cwd()),
        environment=environment,
        webhook=settings.webhook,
        webhook_is_explicit="webhook" in choices.flags,
    )
    try:
        directory = _begin(home, own, launch)
    except HomeIsFull as error:
        # A job that has queued for hours must not be lost to its monitor.
        say(f"stepwatch: this run is not watched: {error}")
        return launching.run_child(target.command, environment)
    if own.has_own_watchdog:
        start_watchdog(home, directory)
    ours = choices.as_environment(own.run.name) | {
        "STEPWATCH_RUN": own.run.id,
        "STEPWATCH_SUPERVISOR": own.process,
        "STEPWATCH_HOME": str(home.root),
    }
    try:
        with launching.started(
            target.command, launching.with_boot(environment | ours), directory.note_termination
        ) as child:
            # While the script loads, so that it delays neither the start nor the exit.
            from stepwatch.cli.supervise import exit_report

            exit_ = launching.Exit(child.pid, child.wait())
    except StepwatchError:
        directory.end(Ending(time=time.time(), outcome="failed"))
        raise
    try:
        exit_report.tell_the_end(home, own, directory, exit_)
    except OSError as error:
        say(f"stepwatch: the end of the run could not be recorded ({error.strerror})")
    directory.remove()
    sweep(home)
    return exit_.status


def _check_destinations(home: Home, settings: Settings) -> None:
    """Whoever starts a run should not learn of a mistake from a missed alert."""
    if daemon_url():
        from stepwatch.client import Client

        Client.find(home)
        if settings.webhook:
            say(WEBHOOK_IGNORED)
    if (home.root / "alerts.toml").exists():
        from stepwatch.daemon.alerts.destinations import load

        for problem in load(home).problems:
            say(f"stepwatch: {printable(problem)} (alerts are held until this is corrected)")


def _begin(home: Home, own: Status, launch: Launch) -> StatusDir:
    try:
        home.prepare().save_launch(own.run.id, launch)
        directory = StatusDir.create(home, own)
        spool.put(home, own.envelope(own.vitals(None)))
        services.start_daemon(home)
    except OSError as error:
        for unfinished in status_dirs_of(home, own.run.id, own.process):
            unfinished.remove()
        raise home.unwritable(error) from None
    return directory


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
        rank=launchers.rank(),
        rules=settings.rules,
        is_supervisor=True,
        announced=True,
        has_own_watchdog=not services.reports_locally(home),
    )
