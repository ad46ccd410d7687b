"""`stepwatch run`: starts the script with the probe in it, and records the ending that the script itself cannot."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path

from stepwatch import links, services, spool
from stepwatch.cli import launching
from stepwatch.client import Client
from stepwatch.errors import StepwatchError
from stepwatch.explanation import explain, say, size_text
from stepwatch.home import Home, Launch, replayable_environment
from stepwatch.records import Envelope, Incident, Run, RunStatus, Step, new_id, valid_text
from stepwatch.rules import killed
from stepwatch.settings import Settings, as_environment, disabled

EXIT_SECONDS = 3
_DELIBERATE_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGPIPE", "SIGUSR1", "SIGUSR2")
_WINDOWS_CTRL_C, _WINDOWS_CRASHES = 0xC000013A, 0xC0000000


def supervise(target: launching.Target, settings_from: Callable[[], Settings], run_id: str | None = None) -> int:
    environment = services.unwatched_environment()
    if disabled():
        return launching.run_child(target.command, environment)
    settings, home = settings_from(), Home.current().prepare()
    name, script = valid_text(settings.name or target.name), target.script and valid_text(target.script)
    run = Run(id=run_id or new_id(), name=name, host=socket.gethostname(), started=time.time(), script=script)
    # Checks STEPWATCH_URL while an error can still be reported.
    Client.find(home)
    if settings.webhook and os.environ.get("STEPWATCH_URL"):
        say("stepwatch: a daemon with another home ignores this webhook; use `stepwatch daemon --webhook` there")
    launch = Launch(
        command=target.command,
        directory=str(Path.cwd()),
        environment=replayable_environment(environment),
        webhook=settings.webhook,
    )
    try:
        home.save_launch(run.id, launch)
        _tell(home, run, [], wait=0)
        services.start_daemon(home)
    except OSError as error:
        raise StepwatchError(f"cannot write to {home.root} ({error.strerror})") from None
    ours = as_environment(settings) | {
        "STEPWATCH_NAME": name,
        "STEPWATCH_RUN": run.id,
        "STEPWATCH_HOME": str(home.root),
    }
    status = launching.run_child(target.command, launching.with_boot(environment | ours))
    run.status, run.ended, run.exit_code = _outcome(status), time.time(), status
    try:
        incidents = (
            [_killed(home, run, status)] if run.status == "killed" and settings.rules.get("killed") != "off" else []
        )
        _tell(home, run, incidents, wait=EXIT_SECONDS)
    except OSError as error:
        say(f"stepwatch: the end of the run could not be recorded ({error.strerror})")
    return status


def _tell(home: Home, run: Run, incidents: list[Incident], wait: float) -> None:
    envelope = Envelope(run=run, process=new_id(), incidents=incidents)
    path = spool.put(home, envelope)
    for incident in incidents:
        say(explain(incident, links.printed_link(home, incident.id)))
    with contextlib.suppress(StepwatchError):
        if wait:
            dataclasses.replace(Client.wait(home, wait), timeout=wait).deliver(envelope)
            path.unlink(missing_ok=True)


def _outcome(status: int) -> RunStatus:
    if status == 0:
        return "finished"
    if status in (130, _WINDOWS_CTRL_C) or _signal_name(status) in _DELIBERATE_SIGNALS:
        return "interrupted"
    return "killed" if status < 0 or _WINDOWS_CRASHES <= status < 0xD0000000 else "failed"


def _signal_name(status: int) -> str:
    try:
        return signal.Signals(-status).name
    except ValueError:
        return f"status {status:#x}"


def _killed(home: Home, run: Run, status: int) -> Incident:
    steps: list[Step] = []
    step, epoch = 0, None
    with contextlib.suppress(StepwatchError):
        client = dataclasses.replace(Client.wait(home, EXIT_SECONDS), timeout=EXIT_SECONDS)
        step, epoch = next(((known.step, known.epoch) for known in client.runs() if known.id == run.id), (0, None))
        steps = client.steps(run.id)
    name, evidence = _signal_name(status), ["the step is the last one that reached the daemon"]
    memory = [s.memory.host for s in steps if s.memory and s.memory.host]
    if len(memory) > 1:
        evidence.append(f"host memory went from {size_text(memory[0])} to {size_text(memory[-1])}")
    hint = ", which is how the kernel and schedulers end a job that exceeds its memory" if name == "SIGKILL" else ""
    return Incident(
        id=new_id(),
        run=run.id,
        run_name=run.name,
        rule=killed.RULE.name,
        severity=killed.RULE.severity,
        time=time.time(),
        step=step,
        epoch=epoch,
        summary=f"the process was ended by {name}{hint}",
        fix=killed.RULE.advice,
        evidence=evidence,
    )
