import multiprocessing
import os
import threading
import time
from unittest import mock

import pytest

import stepwatch
from stepwatch.home import identity
from stepwatch.home.paths import Home
from stepwatch.probe.lifecycle import exit_hooks, session
from stepwatch.probe.lifecycle.run_and_rank import RunAndRank
from stepwatch.schema.records import Run
from stepwatch.settings import Settings
from stepwatch.system import processes
from stepwatch.watchdog.status_dir import Status, StatusDir


@pytest.mark.parametrize(
    ("attempt", "is_alive", "continues"),
    [(0, True, False), (0, False, True), (1, True, True)],
    ids=["the original lives", "it has died", "another rank has resumed"],
)
def test_a_resume_continues_a_run_only_if_that_has_stopped(tmp_path, attempt, is_alive, continues):
    home, pid = Home(tmp_path), os.getpid()
    run = Run(id="abcdef", name="a run", host="here", started=0, attempt=attempt)
    born = processes.birth(pid) - (0 if is_alive else 100)
    StatusDir.create(home, Status(run=run, process=run.id, pid=pid, born=born, time=time.time()))
    found = RunAndRank(home, Settings(name=run.name)).continuing(identity.Checkpoint(run.id, 0, run.name, 5))
    assert (found and (found.id, found.attempt)) == ((run.id, 1) if continues else None)


def test_a_pools_worker_keeps_no_closed_session(daemon, monkeypatch):
    registered = []
    monkeypatch.setattr(exit_hooks, "multiprocessing", mock.Mock(wraps=multiprocessing, parent_process=object))
    monkeypatch.setattr(threading, "_register_atexit", registered.append)
    for _ in range(2):
        with stepwatch.watch():
            pass
    assert registered == [session._close_current]
