"""The daemon as a process: its life, its intake and its webhooks."""

import json
import math
import os
import subprocess
import sys

import psutil
import pytest

from stepwatch.home import spool
from stepwatch.transport import services
from support.records import a_fault, envelope, steps_of
from support.workspace import Workspace, wait_for


def test_a_delivery_counts_once_and_survives_kill(workspace):
    sent = envelope([1.0, math.nan, -math.inf], faults=1)
    workspace.client().deliver(sent)
    workspace.client().deliver(sent)
    address = services.find(workspace.home, "daemon")
    psutil.Process(address.pid).kill()
    assert services.wait_for_exit(address)
    client = workspace.client()
    assert [(run.name, run.step, run.faults) for run in client.runs()] == [(sent.run.name, 3, 1)]
    assert [str(step.loss) for step in steps_of(client, sent.run.id)] == ["1.0", "nan", "-inf"]


def test_racing_starts_leave_one_daemon_for_each_home_which_gives_way_to_a_deliberate_one(workspace, tmp_path_factory):
    command = [sys.executable, "-m", "stepwatch.daemon"]
    racers = [subprocess.Popen(command, env=workspace.environment(), stderr=subprocess.DEVNULL) for _ in range(3)]
    wait_for(lambda: sum(racer.poll() == 0 for racer in racers) == 2)
    with Workspace(tmp_path_factory.mktemp("other")) as other:
        assert other.client().url != workspace.client().url
    deliberate = workspace.start("daemon", stderr=subprocess.DEVNULL)
    wait_for(lambda: (address := services.find(workspace.home, "daemon")) and address.pid == deliberate.pid)
    assert "already running" in workspace.stepwatch("daemon").stderr
    assert workspace.stepwatch("daemon", "status").returncode == 0
    assert workspace.stepwatch("daemon", "stop").returncode == 0
    assert [racer.wait(30) for racer in racers] == [0] * 3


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


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_the_state_is_private_and_a_webhook_stays_out_of_the_api(workspace, receiver):
    workspace.stepwatch("run", "--webhook", receiver.url, "-c", "pass", env={"MY_API_KEY": "hunter2"})
    assert "s3cr3t" not in json.dumps(workspace.runs())
    files = [path for path in workspace.home.root.rglob("*") if path.is_file()]
    assert not any(b"hunter2" in path.read_bytes() for path in files)
    assert workspace.home.root.stat().st_mode & 0o077 == 0


def test_status_says_when_a_presumed_death_was_withdrawn(workspace):
    sent = envelope([1.0])
    sent.incidents = [a_fault(sent.run, rule="killed", presumed=True, resolved_at=9)]
    spool.put(workspace.home.prepare(), sent)
    assert "(withdrawn at step 9)" in workspace.stepwatch("status").stdout
