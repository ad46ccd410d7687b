"""The main paths on Windows, with stepwatch installed in a venv. `python dev.py wine` runs them under Wine.

They use no fixture of the other tests, which need Unix: give pytest --noconftest.
"""

import contextlib
import importlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import psutil
import pytest

from stepwatch.home.paths import Home, write_private
from stepwatch.transport import services

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="they are for Windows")
STEPWATCH = str(Path(sys.executable).with_name("stepwatch.exe"))
PATIENCE = 900
TRAINING = """
import os, pathlib, sys, time, torch
from torch.utils.data import DataLoader, TensorDataset

def main(fate):
    torch.manual_seed(0)
    features, labels, model = torch.randn(48, 6), torch.randint(4, (48,)), torch.nn.Linear(6, 4)
    labels[43] = 4
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, (x, y) in enumerate(DataLoader(TensorDataset(features, labels), 8, num_workers=int(fate == "label")), 1):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()  # 损失
        optimizer.step()
        if step == 3 and fate != "label":
            pathlib.Path("pid").write_text(f"{os.getpid()} {sys.prefix != sys.base_prefix}")
            pathlib.Path("pid").rename(fate)
            time.sleep(900)

if __name__ == "__main__":
    main(sys.argv[1])
"""
# It has a console of its own, to which it sends the event.
PRESSING_CTRL_C = """
import ctypes, pathlib, signal, subprocess, sys, time
ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
signal.signal(signal.SIGINT, lambda *_: None)
child = subprocess.Popen(sys.argv[1:], stdout=sys.stdout, stderr=sys.stderr)
while child.poll() is None and not pathlib.Path("ctrl-c").exists():
    time.sleep(0.2)
ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0)
print(child.wait())
"""


class Machine:
    def __init__(self, folder):
        self.folder, self.home = folder, Home(folder / "记录")
        self.options = {
            "cwd": folder,
            "env": os.environ | {"STEPWATCH_HOME": str(self.home.root), "PYTHONIOENCODING": "utf-8"},
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "encoding": "utf-8",
        }

    def stepwatch(self, *arguments):
        done = subprocess.run([STEPWATCH, *arguments], timeout=PATIENCE, **self.options)
        assert "internal error" not in done.stderr, done.stderr
        return done

    def start(self, *arguments):
        return subprocess.Popen([STEPWATCH, *arguments], **self.options)

    def outcome(self, name):
        """A run, once it has ended, and its incidents."""

        def listed(what):
            return json.loads(self.stepwatch(what, "--json").stdout)

        run = wait_for(lambda: next((run for run in listed("runs") if run["name"] == name and run["ended"]), None))
        return run, [incident for incident in listed("incidents") if incident["run"] == run["id"]]


def wait_for(condition, process=None):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None, process.communicate()
        time.sleep(0.5)
    return found


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("windows") / "我的 项目").mkdir()
    (folder / "训练.py").write_text(TRAINING, encoding="utf-8")
    yield (made := Machine(folder))
    made.stepwatch("daemon", "stop")


def test_a_bad_label_from_a_spawned_worker_is_explained_and_replayed(machine):
    done = machine.stepwatch("run", "--name", "标签", "训练.py", "label")
    run, (fault,) = machine.outcome("标签")
    assert (done.returncode, run["status"]) == (1, "failed")
    assert (fault["rule"], fault["step"], fault["samples"]) == ("index-out-of-range", 6, [43])
    assert (Path(fault["file"]).name, fault["source"][-2:]) == ("训练.py", "损失")
    # NUL passes for a terminal, but there is no one to ask.
    assert "no terminal to ask on" in machine.stepwatch("replay", fault["id"]).stderr
    replay = machine.stepwatch("replay", fault["id"], "--yes", "--json")
    assert replay.stdout and json.loads(replay.stdout)["reproduced"], replay


def test_a_kill_as_by_the_task_manager_is_an_incident(machine):
    supervisor = machine.start("run", "--name", "killed", "训练.py", "kill")
    wait_for((machine.folder / "kill").exists, supervisor)
    pid, is_in_the_venv = (machine.folder / "kill").read_text().split()
    assert is_in_the_venv == "True"
    # Wine's own taskkill gives the status 0, where that of Windows gives 1.
    _winapi = importlib.import_module("_winapi")
    _winapi.TerminateProcess(_winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, int(pid)), 1)
    assert "Task Manager" in supervisor.communicate(timeout=PATIENCE)[1]
    run, (death,) = machine.outcome("killed")
    assert (supervisor.returncode, run["status"], death["rule"], death["step"]) == (1, "killed", "killed", 3)


def test_ctrl_c_is_no_incident(machine):
    command = [sys.executable, "-c", PRESSING_CTRL_C, STEPWATCH, "run", "--name", "ctrl-c", "训练.py", "ctrl-c"]
    done = subprocess.run(command, creationflags=subprocess.CREATE_NO_WINDOW, timeout=PATIENCE, **machine.options)
    assert "KeyboardInterrupt" in done.stderr, done
    run, incidents = machine.outcome("ctrl-c")
    assert (run["status"], incidents) == ("interrupted", [])


def test_the_demo_finds_its_fault(machine):
    demo = machine.stepwatch("demo", "--no-dashboard")
    assert (demo.returncode, "nonfinite-forward" in demo.stdout) == (0, True), demo


def test_the_dashboard_starts(machine):
    dashboard = machine.start("dashboard", "--no-browser")
    try:
        address = wait_for(lambda: services.find(machine.home, "dashboard"), dashboard)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert direct.open(f"{address.url}/_stcore/health", timeout=PATIENCE).read() == b"ok"
    finally:
        for process in [*psutil.Process(dashboard.pid).children(recursive=True), dashboard]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def test_the_standard_library_is_not_the_users_however_it_is_spelled():
    from stepwatch.probe.runtime import sites

    assert [sites.is_users(name) for name in (json.__file__.lower(), json.__file__.upper())] == [False, False]
    assert sites.is_users(__file__)


def test_a_port_in_use_is_named_as_such():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(Exception, match="choose another") as refusal:
        services.listen(taken.getsockname()[1])
    assert "Unknown error" not in str(refusal.value)


def test_a_file_is_replaced_although_someone_reads_it(tmp_path):
    (path := tmp_path / "snapshot.json").write_bytes(b"old")
    threading.Timer(0.2, path.open("rb").close).start()
    write_private(path, b"new")
    assert path.read_bytes() == b"new"
