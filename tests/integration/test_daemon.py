"""The daemon as a process: its life, its intake and its webhooks."""

import dataclasses
import json
import math
import os
import sqlite3
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import closing

import psutil
import pytest

from stepwatch import StepwatchError, services, spool
from stepwatch.records import Envelope, Incident, Run, Step, new_id
from support.workspace import Workspace, wait_for


def envelope(losses=(), faults=0):
    run = Run(id=new_id(), name="'); DROP TABLE runs; --", host="here", started=1)
    steps = [Step(sequence=n, step=n, phase="train", time=n, seconds=1, loss=loss) for n, loss in enumerate(losses, 1)]
    common = {
        "run": run.id,
        "run_name": run.name,
        "rule": "crash",
        "severity": "fault",
        "time": 1,
        "step": 1,
        "fix": "",
    }
    return Envelope(
        run=run,
        process=new_id(),
        steps=steps,
        incidents=[Incident(id=new_id(), summary="x", **common) for _ in range(faults)],
    )


def test_a_delivery_counts_once_and_survives_kill(workspace):
    sent = envelope([1.0, math.nan, -math.inf], faults=1)
    workspace.client().deliver(sent)
    workspace.client().deliver(sent)
    address = services.find(workspace.home, "daemon")
    psutil.Process(address.pid).kill()
    assert services.wait_for_exit(address)
    client = workspace.client()
    assert [(run.name, run.step, run.faults) for run in client.runs()] == [(sent.run.name, 3, 1)]
    assert [str(step.loss) for step in client.steps(sent.run.id)] == ["1.0", "nan", "-inf"]


def test_racing_starts_leave_one_daemon_and_two_homes_never_share_one(workspace, tmp_path_factory):
    command = [sys.executable, "-m", "stepwatch.daemon"]
    racers = [subprocess.Popen(command, env=workspace.environment(), stderr=subprocess.DEVNULL) for _ in range(4)]
    wait_for(lambda: sum(racer.poll() == 0 for racer in racers) == 3)
    with Workspace(tmp_path_factory.mktemp("other")) as other:
        assert other.client().url != workspace.client().url
    assert "already running" in workspace.stepwatch("daemon").stderr
    assert workspace.stepwatch("daemon", "status").returncode == 0
    assert workspace.stepwatch("daemon", "stop").returncode == 0
    assert [racer.wait(30) for racer in racers] == [0] * 4


def test_an_idle_daemon_leaves_once_it_has_delivered(workspace, receiver):
    receiver.statuses = [503]
    spool.put(workspace.home.prepare(), envelope(faults=1))
    code = (
        "import sys; from stepwatch.daemon.server import *; Daemon(Home.current(), sys.argv[1], idle_seconds=0).serve()"
    )
    done = workspace.python("-c", code, receiver.url)
    assert (done.returncode, receiver.attempts, len(receiver.received)) == (0, 2, 1)
    assert "s3cr3t" not in done.stderr
    assert services.find(workspace.home, "daemon") is None


def test_a_refused_webhook_is_not_tried_again(workspace, receiver):
    receiver.statuses = [404]
    workspace.start("daemon", "--webhook", receiver.url, stderr=subprocess.DEVNULL)
    wait_for(lambda: services.find(workspace.home, "daemon"))
    sent = envelope(faults=2)
    workspace.client().deliver(sent)
    wait_for(lambda: workspace.client().status()["alerts_waiting"] == 0)
    assert (receiver.attempts, [body["id"] for body in receiver.received]) == (2, [sent.incidents[1].id])


def test_without_the_token_nothing_is_read(shared_daemon):
    with pytest.raises(StepwatchError, match="401"):
        dataclasses.replace(shared_daemon, token="wrong").runs()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"{", "truncated"),
        (
            json.dumps({"run": {"id": "../../x", "name": "", "host": "", "started": 1}, "process": "abcdef"}).encode(),
            "run.id",
        ),
        (
            json.dumps(
                {"version": 2, "run": {"id": "abcdef", "name": "", "host": "", "started": 1}, "process": "abcdef"}
            ).encode(),
            "newer",
        ),
    ],
)
def test_a_bad_envelope_is_refused_with_its_cause(shared_daemon, body, words):
    headers = {"Authorization": f"Bearer {shared_daemon.token}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{shared_daemon.url}/api/v1/envelopes", body, headers)
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    assert (refusal.value.code, words in refusal.value.read().decode()) == (409 if words == "newer" else 400, True)


def test_a_newer_database_is_refused_and_left_alone(workspace):
    with closing(sqlite3.connect(workspace.home.prepare().database)) as database:
        database.execute("PRAGMA user_version = 99")
    before = workspace.home.database.read_bytes()
    for command in ("daemon", "runs"):
        (line,) = workspace.stepwatch(command).stderr.splitlines()
        assert "newer stepwatch (format 99)" in line
    assert workspace.home.database.read_bytes() == before


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_the_state_is_private_and_a_webhook_stays_out_of_the_api(workspace, receiver):
    workspace.stepwatch("run", "--webhook", receiver.url, "-c", "pass", env={"MY_API_KEY": "hunter2"})
    assert "s3cr3t" not in json.dumps(workspace.runs())
    files = [path for path in workspace.home.root.rglob("*") if path.is_file()]
    assert not any(b"hunter2" in path.read_bytes() for path in files)
    assert workspace.home.root.stat().st_mode & 0o077 == 0
