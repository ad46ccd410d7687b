"""What a watchdog makes of a status directory, on a clock that the test turns."""

import errno
import os
from pathlib import Path

import pytest

from stepwatch.home.paths import Home, Launch
from stepwatch.schema.records import Run
from stepwatch.schema.vitals import Ending, Frame, Stack
from stepwatch.system import processes
from stepwatch.watchdog import exit_cause, progress_format
from stepwatch.watchdog.machine import Host, Tree
from stepwatch.watchdog.status_dir import Status, StatusDir, framed
from stepwatch.watchdog.watchdog import Watchdog

RUN = Run(id="abcdef", name="a run", host="here", started=0)


def directory_at(home, frame, **facts):
    stacks = [Stack(thread="training", frames=[frame, Frame("/x/torch/optim/sgd.py", 1, "step")])]
    pid = os.getpid()
    return StatusDir.create(
        home, Status(run=RUN, process=RUN.id, pid=pid, born=processes.birth(pid), time=1, stacks=stacks, **facts)
    )


def test_a_death_shows_the_source_without_the_runs_webhook(tmp_path):
    home, script = Home(tmp_path).prepare(), tmp_path / "train.py"
    script.write_text('URL = "https://a.example/s3cr3t"\ntrain()\n')
    home.save_launch(RUN.id, Launch(command=None, directory="", environment={}, webhook="https://a.example/s3cr3t"))
    directory = directory_at(home, Frame(str(script), 2, "<module>"))
    assert exit_cause.examine(directory, directory.status()).scene.context == ['URL = "REDACTED"', "train()"]


def test_a_process_that_leaves_while_the_disk_is_full_was_not_killed(tmp_path, monkeypatch):
    def create_and_fail(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    directory = directory_at(Home(tmp_path), Frame("train.py", 2, "<module>"))
    monkeypatch.setattr(Path, "write_bytes", create_and_fail)
    directory.end(Ending(time=2, outcome="failed"))
    assert exit_cause.examine(directory, directory.status()).outcome == "failed"


def stalls_within(seconds, directory, monkeypatch, **tree):
    """At step 501."""
    monkeypatch.setattr(Host, "start", lambda self: None)
    monkeypatch.setattr(Tree, "read", lambda self, now: vars(self).update(tree))
    directory.mark_file.write_bytes(
        progress_format.HEADER.pack(1, 501, 0, 0, 0, progress_format.COMPUTING, False, True, 0)
    )
    status, watchdog, activities = directory.status(), Watchdog(directory, directory.status(), Host()), set()
    for status.time in range(2, seconds, 2):
        directory.status_file.write_bytes(framed(status))
        if envelope := watchdog.look(2):
            activities.add(envelope.vitals.checkup.activity)
    return "stalled" in activities


@pytest.mark.parametrize(("first_step", "stalls"), [(1, True), (501, False), (None, False)])
def test_the_first_steps_after_a_resume_may_be_slow(tmp_path, monkeypatch, first_step, stalls):
    directory = directory_at(Home(tmp_path), Frame("/u/train.py", 1, "forward"), first_step=first_step)
    assert stalls_within(100, directory, monkeypatch) == stalls


@pytest.mark.parametrize(
    ("file", "moves_data", "stalls"),
    [("storage.py", False, True), ("storage.py", True, False), ("serialization.py", False, False)],
)
def test_saving_is_not_taken_for_a_spinning_gpu(tmp_path, monkeypatch, file, moves_data, stalls):
    directory = directory_at(Home(tmp_path), Frame(f"/x/torch/{file}", 1, "f"), first_step=1, gpus=["a"])
    assert stalls_within(100, directory, monkeypatch, busy=True, moves_data=moves_data) == stalls
