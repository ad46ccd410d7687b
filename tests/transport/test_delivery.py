"""The probe's sender and a real daemon, while the daemon is killed, frozen, away or out of disk."""

import itertools
import os
import random
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from stepwatch import StepwatchError
from stepwatch.client import Client
from stepwatch.daemon.offline import OfflineReader
from stepwatch.home import spool
from stepwatch.home.paths import Home
from stepwatch.probe.output import sender as sending
from stepwatch.probe.runtime import containment
from stepwatch.schema.records import Envelope, new_id
from stepwatch.schema.summaries import Window
from stepwatch.schema.vitals import Ending, Vitals
from stepwatch.transport import services
from support.alerting import configure
from support.records import a_fault, a_run, a_step, envelope, stored_steps
from support.workspace import Workspace, wait_for

LINUX_ONLY = pytest.mark.skipif(sys.platform != "linux", reason="limits another process's file sizes")


@pytest.fixture
def senders(workspace, monkeypatch):
    """Makes senders that are quick to notice and to try again."""
    for name, seconds in (("PAUSE", 0.05), ("FIRST_PAUSE", 0.05), ("SPOOL", 0.1)):
        monkeypatch.setattr(sending, f"{name}_SECONDS", seconds)
    made = []

    def make(run, rank=0):
        made.append(sending.Sender(workspace.home.prepare(), run, rank))
        return made[-1]

    yield make
    for sender in made:
        end(sender)
    assert containment.errors == {}


def end(sender):
    sender.close("finished", lambda: None)


def kill_daemon(home):
    address = services.find(home, "daemon")
    psutil.Process(address.pid).kill()
    assert services.wait_for_exit(address)


def wait_for_empty_spool(home):
    wait_for(lambda: not spool.files(spool.folder(home)))


def counted_in_chart(client, run, rank):
    return sum(s.values["loss"].count for s in client.series(run.id, "curves", Window(rank=rank, most=9)).stretches)


def test_repeated_kills_under_load_lose_nothing_and_repeat_nothing(workspace, senders):
    run, chance, is_over = a_run(), random.Random(0), threading.Event()
    workspace.client()
    ranks, faults, sent = [senders(run, rank) for rank in range(4)], [], []

    def train():
        for number in itertools.takewhile(lambda _: not is_over.wait(0.001), itertools.count(1)):
            for sender in ranks:
                sender.add_step(a_step(number, loss=1.0))
            if number % 200 == 0:
                faults.append(a_fault(run, step=number))
                ranks[0].add_incident(faults[-1])
            sent.append(number)

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        for _ in range(5):
            client, goal = workspace.client(), len(sent) + 100
            wait_for(lambda client=client, goal=goal: any(known.step > goal for known in client.runs()))
            time.sleep(chance.random() / 20)
            kill_daemon(workspace.home)
    finally:
        is_over.set()
        trainer.join()
    for sender in ranks:
        end(sender)
    client = workspace.client()
    wait_for_empty_spool(workspace.home)
    assert stored_steps(client, run) == [(rank, number) for rank in range(4) for number in sent]
    assert [counted_in_chart(client, run, rank) for rank in range(4)] == [len(sent)] * 4
    assert sorted(incident.id for incident in client.incidents()) == sorted(fault.id for fault in faults)
    assert [(known.status, known.dropped_steps) for known in client.runs()] == [("finished", 0)]


def test_several_threads_share_one_sender(workspace, senders):
    client, run, together = workspace.client(), a_run(), threading.Barrier(4)
    sender, faults = senders(run), [a_fault(run, step=number) for number in range(4)]

    def train(thread):
        together.wait()
        for number in range(thread * 500 + 1, thread * 500 + 501):
            sender.add_step(a_step(number, loss=1.0))
            if number % 500 == 250:
                sender.add_incident(faults[thread])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train, range(4)))
    end(sender)
    wait_for_empty_spool(workspace.home)
    assert sorted(stored_steps(client, run)) == [(0, number) for number in range(1, 2001)]
    assert sorted(incident.id for incident in client.incidents()) == sorted(fault.id for fault in faults)


def test_a_frozen_daemon_costs_one_line_and_no_step(workspace, senders, monkeypatch, capsys):
    monkeypatch.setattr(sending, "ANSWER_SECONDS", 0.3)
    client, run = workspace.client(), a_run()
    daemon, sender = psutil.Process(client.status()["pid"]), senders(run)
    daemon.suspend()
    try:
        for number in range(1, 2001):
            sender.add_step(a_step(number, loss=1.0))
        wait_for(lambda: len(stored_steps(OfflineReader(workspace.home), run)) == 2000)
        end(sender)
    finally:
        daemon.resume()
    wait_for_empty_spool(workspace.home)
    assert stored_steps(client, run) == [(0, number) for number in range(1, 2001)]
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_restarted_daemon_takes_up_its_trends(workspace):
    run, process = a_run(), new_id()
    steps = [a_step(number, loss=1.2 ** max(0, number - 2000)) for number in range(1, 2061)]
    workspace.client().deliver(Envelope(run=run, process=process, steps=steps[:2030]))
    kill_daemon(workspace.home)
    (warning,) = workspace.client().deliver(Envelope(run=run, process=process, steps=steps[2030:])).warnings
    assert warning.rule == "divergence" and warning.summary.endswith("it began at 1")


def test_past_the_cap_the_oldest_steps_go_and_are_counted(workspace, senders, monkeypatch, capsys):
    monkeypatch.setenv("STEPWATCH_SPOOL_ONLY", "1")
    workspace.home.prepare().limits.write_text("spool_mb = 0.2")
    run = a_run()
    for rank in range(2):
        sender = senders(run, rank)
        sender.add_incident(a_fault(run))
        for number in range(1, 10_001):
            sender.add_step(a_step(number, loss=1.0))
        end(sender)
    assert spool.total_size(workspace.home) < 0.3e6
    assert "step records were dropped" in capsys.readouterr().err
    monkeypatch.delenv("STEPWATCH_SPOOL_ONLY")
    client = workspace.client()
    (known,), stored = client.runs(), stored_steps(client, run)
    assert (known.faults, known.dropped_steps + len(stored)) == (2, 20_000)
    assert (0, 10_000) in stored and (0, 1) not in stored
    assert f"{known.dropped_steps:,} step records were dropped" in workspace.stepwatch("runs").stdout


@LINUX_ONLY
def test_a_daemon_that_cannot_write_acknowledges_nothing_yet_alerts_and_recovers(workspace, receiver):
    configure(workspace.home, lab={"url": receiver.url})
    client, run, process = workspace.client(), a_run(), new_id()
    daemon = psutil.Process(client.status()["pid"])
    # Runs away, so that a warning opens in the very delivery that cannot be stored.
    steps = [a_step(number, loss=1.3**number) for number in range(1, 101)]
    client.deliver(Envelope(run=run, process=process, steps=steps[:5]))
    daemon.rlimit(psutil.RLIMIT_FSIZE, (1024, psutil.RLIM_INFINITY))
    with pytest.raises(StepwatchError, match="503"):
        client.deliver(Envelope(run=run, process=process, steps=steps[5:]))
    with pytest.raises(StepwatchError, match="503"):
        client.deliver(Envelope(run=run, process=process, incidents=[a_fault(run, rule="sent once")]))
    for fault in (a_fault(run, rule="killed", presumed=True), a_fault(run)):
        spool.put(workspace.home, Envelope(run=run, process=process, incidents=[fault]))
    assert [(known.step, known.faults) for known in client.runs()] == [(5, 0)]
    wait_for(lambda: not client.status()["alerts_waiting"])
    early = [request.body for request in receiver.requests]
    assert {"divergence", "sent once", "crash"} <= {body["rule"] for body in early}
    assert len(early) == len({body["id"] for body in early})
    assert all("could not store" in body["evidence"][0] and body["rule"] != "killed" for body in early)
    daemon.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
    receipt = client.deliver(Envelope(run=run, process=process, steps=steps[5:]))
    assert "divergence" in [warning.rule for warning in receipt.warnings]
    wait_for(lambda: [(known.step, known.faults) for known in client.runs()] == [(100, 3)])
    wait_for(lambda: not client.status()["alerts_waiting"])
    assert [request.body["rule"] for request in receiver.requests[len(early) :]] == ["killed"]
    assert [delivery.outcome for delivery in client.incident(fault.id).deliveries] == ["delivered"]


@LINUX_ONLY
def test_a_death_that_waits_in_the_spool_behind_steps_is_alerted_on_a_full_disk(workspace, receiver):
    configure(workspace.home, lab={"url": receiver.url})
    client, run = workspace.client(), a_run()
    daemon = psutil.Process(client.status()["pid"])
    daemon.rlimit(psutil.RLIMIT_FSIZE, (1024, psutil.RLIM_INFINITY))
    spool.put(workspace.home, envelope([1.0]))
    death = Vitals(pid=1, time=time.time(), ending=Ending(time=time.time(), outcome="killed", signal="SIGSEGV"))
    spool.put(workspace.home, Envelope(run=run, process=run.id, vitals=death))
    assert "SIGSEGV" in wait_for(lambda: receiver.received)[0]["summary"]
    wait_for(lambda: not client.status()["alerts_waiting"])
    daemon.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
    wait_for(lambda: client.incidents() and not client.status()["alerts_waiting"])
    assert (client.run(run.id).verdict.state, receiver.attempts) == ("killed", 1)


@LINUX_ONLY
def test_a_process_that_cannot_write_still_reaches_the_daemon(workspace):
    client = workspace.client()
    code = """if True:
        import resource
        from stepwatch.home.paths import Home
        from stepwatch.probe.output import sender
        from support.records import *
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        sender.EXIT_SECONDS = sender.EXIT_SECONDS_WITHOUT_A_DAEMON = 60
        own = sender.Sender(Home.current(), a_run(), 0)
        own.add_step(a_step(1))
        own.add_incident(a_fault(own.run))
        own.close("failed", lambda: None)
    """
    done = workspace.python("-c", code, env={"PYTHONPATH": os.pathsep.join(sys.path)})
    assert (done.returncode, len(done.stderr.splitlines())) == (0, 1)
    assert [(run.status, run.step, run.faults) for run in client.runs()] == [("failed", 1, 1)]


@pytest.mark.slow
def test_ten_runs_that_race_to_start_the_daemon_share_one(workspace):
    code = """if True:
        import sys
        from stepwatch.home.paths import Home
        from stepwatch.probe.output.sender import Sender
        from support.records import *
        sender = Sender(Home.current().prepare(), a_run(), 0)
        print(flush=True)
        sys.stdin.read()
        for number in range(1, 51):
            sender.add_step(a_step(number))
        sender.close("finished", lambda: None)
    """
    options = {"env": workspace.environment({"PYTHONPATH": os.pathsep.join(sys.path)})}
    options |= {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [workspace.adopt(subprocess.Popen([sys.executable, "-c", code], **options)) for _ in range(10)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    assert [racer.wait(120) for racer in racers] == [0] * 10
    client = Client.wait(workspace.home, 120)
    wait_for_empty_spool(workspace.home)
    assert [(run.status, run.step) for run in client.runs()] == [("finished", 50)] * 10
    wait_for(lambda: len(workspace.daemons()) == 1)
    assert workspace.home.service_file("daemon", "log").read_text().count("listens on") == 1


def test_a_daemon_with_another_home_gets_a_run_that_ended_while_it_was_down(workspace, senders, monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    monkeypatch.setenv("STEPWATCH_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("STEPWATCH_TOKEN", "a token")
    run = a_run()
    sender, fault = senders(run), a_fault(run, snapshot="somewhere")
    (workspace.home.snapshots / fault.id).mkdir()
    (workspace.home.snapshots / fault.id / "batch.safetensors").write_bytes(b"the batch")
    sender.add_step(a_step(1))
    sender.add_incident(fault)
    end(sender)
    (tmp_path / "lab").mkdir()
    with Workspace(tmp_path / "lab") as lab:
        lab.start("daemon", "--port", port, env={"STEPWATCH_TOKEN": "a token"}, stderr=subprocess.DEVNULL)
        wait_for(lambda: not services.undelivered(workspace.home))
        client = Client.find(Home.current())
        assert [(known.status, known.step, known.faults) for known in client.runs()] == [("finished", 1, 1)]
        assert client.snapshot_file(fault.id, "batch.safetensors") == b"the batch"


def test_a_name_beyond_the_limit_is_cut_short_and_costs_no_step(workspace, senders):
    client, run = workspace.client(), a_run("n" * 10_000)
    sender = senders(run)
    sender.add_step(a_step(1, metrics={"m" * 10_000: 1.0, "\udcff": 2.0}))
    sender.add_incident(a_fault(run))
    wait_for(lambda: [(len(known.name), known.step, known.faults) for known in client.runs()] == [(4096, 1, 1)])


def test_bad_files_in_the_spool_hold_up_nothing(workspace):
    home, newer = workspace.home.prepare(), envelope(faults=1)
    newer.version = 99
    damaged, later = spool.put(home, envelope(faults=1)), spool.put(home, newer)
    damaged.write_bytes(damaged.read_bytes()[:40])
    spool.put(home, envelope([1.0]))
    assert [run.step for run in workspace.client().runs()] == [1]
    assert set(home.spool.iterdir()) == {damaged.with_suffix(".refused"), later}
    assert workspace.client().status()["dropped_deliveries"] == 1
    assert "format 99 is newer" in home.service_file("daemon", "log").read_text()
