"""One home that several hosts share. Another host is a process that gives another name."""

import os
import sqlite3
import subprocess
import sys
from collections import namedtuple
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from stepwatch.client import Client
from stepwatch.daemon.storage.store import Store
from stepwatch.home import lease
from stepwatch.home.lease import Lease, LeaseLost
from stepwatch.home.paths import is_on_network
from stepwatch.transport import services
from support.records import envelope
from support.workspace import wait_for

EXAMPLE = Path(__file__).parents[2] / "examples" / "slurm" / "train.sbatch"
DIVERGING = """
    import itertools, pathlib, socket, sys, time
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    def refuse(event, arguments):
        if event == "socket.connect":
            print("opened a connection")
    sys.addaudithook(refuse)

    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    batches = DataLoader(TensorDataset(torch.rand(8, 4), torch.arange(8) % 3), 8)
    for step in itertools.count():
        for x, y in batches:
            optimizer.zero_grad()
            (torch.nn.functional.cross_entropy(model(x), y) * 1.2 ** min(step, 60)).backward()
            optimizer.step()
        if step > 60:
            time.sleep(0.05)
        if list(pathlib.Path("home/snapshots").glob("[!.]*")):
            break
    for x, y in batches:
        torch.nn.functional.cross_entropy(model(x), y + 1).backward()
"""


def on_host(workspace, name):
    site = workspace.write(f"{name}/sitecustomize.py", f"import socket\nsocket.gethostname = lambda: {name!r}")
    return {"PYTHONPATH": str(site.parent)}


def serve(workspace, *options, **more):
    process = workspace.start("daemon", *options, stderr=subprocess.PIPE, text=True, **more)
    return process, Client.wait(workspace.home, 60)


def test_the_sbatch_example_reports_through_the_spool_alone(workspace, receiver, program):
    _, client = serve(workspace, "--webhook", receiver.url)
    workspace.write("train.py", DIVERGING)
    # The script waits for a warning of the daemon's, and this one would come from its own process.
    workspace.write("stepwatch.toml", 'rules = { loss-spike = "off" }')
    workspace.write("bin/srun", '#!/bin/sh\nexec "$@"\n').chmod(0o755)
    path = os.pathsep.join([str(workspace.folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = workspace.environment(on_host(workspace, "node7") | {"PATH": path})
    command = [program("bash"), EXAMPLE]
    done = subprocess.run(command, cwd=workspace.folder, env=environment, capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    assert "warning[divergence]" in done.stderr and "stepwatch: " not in done.stderr
    assert [(run.host, run.status) for run in client.runs()] == [("node7", "failed")]
    incidents = {incident.rule: incident for incident in client.incidents()}
    assert Path(incidents["divergence"].snapshot, "batch.safetensors").exists()
    assert incidents["index-out-of-range"].warned_by
    wait_for(lambda: all(incident.id in str(receiver.received) for incident in incidents.values()))
    assert not list(workspace.home.root.glob("daemon-node7*"))


def test_another_host_starts_no_second_daemon_but_can_read_and_stop_the_first(workspace):
    process, client = serve(workspace)
    elsewhere = on_host(workspace, "node7")
    done = workspace.stepwatch("run", "-c", "pass", env=elsewhere)
    assert (done.returncode, done.stderr) == (0, "")
    assert [(run.host, run.status) for run in client.runs()] == [("node7", "finished")]
    assert workspace.python("-m", "stepwatch.daemon", env=elsewhere).returncode == 0
    assert not workspace.home.root.joinpath("daemon-node7.json").exists()
    wait_for(lambda: "finished" in workspace.stepwatch("runs", env=elsewhere).stdout)
    assert "is running on" in workspace.stepwatch("daemon", "status", env=elsewhere).stdout
    assert "run this command there" in workspace.stepwatch("prune", env=elsewhere).stderr
    assert workspace.stepwatch("daemon", "stop", env=elsewhere).returncode == 0
    assert process.wait(30) == 0


def test_a_daemon_that_a_job_started_gives_way(workspace):
    command, environment = [sys.executable, "-m", "stepwatch.daemon"], on_host(workspace, "node7")
    temporary = subprocess.Popen(command, env=workspace.environment(environment), stderr=subprocess.DEVNULL)
    wait_for(workspace.adopt(temporary) and workspace.home.root.joinpath("daemon-node7.json").exists)
    workspace.start("daemon", stderr=subprocess.DEVNULL)
    assert temporary.wait(60) == 0
    wait_for(lambda: services.find(workspace.home, "daemon"))


def test_a_lapsed_lease_passes_on_and_its_old_owner_writes_no_more(workspace, monkeypatch):
    home = workspace.home.prepare()
    monkeypatch.setattr(lease, "RENEW_SECONDS", -1)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("socket.gethostname", lambda: "node7")
        first = Lease.take(home, temporary=False)
    assert (Lease.take(home, temporary=False), lease.holder_elsewhere(home).host) == (None, "node7")
    with closing(Store(home.database, first.confirm)) as store:
        store.add(envelope([1.0]))
        (path,) = home.lease.iterdir()
        os.utime(path, (1000, path.stat().st_mtime - lease.LAPSE_SECONDS - 5))
        assert Lease.take(home, temporary=False)
        with pytest.raises(LeaseLost):
            store.add(envelope([1.0]))
        assert len(store.runs()) == 1


@pytest.mark.parametrize(
    ("file_system", "is_shared"),
    [("nfs4", True), ("lustre", True), ("fuse.sshfs", True), ("9p", True), ("ext4", False), ("fuseblk", False)],
)
def test_a_database_on_a_network_keeps_no_write_ahead_log(workspace, monkeypatch, file_system, is_shared):
    home, mount = workspace.home.prepare(), namedtuple("Mount", "mountpoint fstype")
    with closing(Store(home.database)) as made_on_a_local_disk:
        made_on_a_local_disk.add(envelope([1.0]))
    mounts = [mount(home.root.anchor, "nfs"), mount(str(home.root), "autofs"), mount(str(home.root), file_system)]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    with closing(Store(home.database)) as store, closing(sqlite3.connect(home.database)) as other:
        store.add(envelope([1.0]))
        assert is_on_network(home.database) == is_shared
        assert home.root.joinpath("stepwatch.db-shm").exists() != is_shared
        assert other.execute("SELECT count(*) FROM runs").fetchone() == (2,)
