"""Real processes die and hang under plain `watch()`, with a real daemon looking on."""

import os
import signal
import subprocess
import sys

import pytest

from stepwatch.text.explanation import explain
from support.fates import Fates
from support.workspace import Workspace, wait_for

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has imported torch"),
    pytest.mark.xdist_group("deaths"),
]

BATCH = [120, 121, 122, 123]
NO_FAULT = {
    "sigterm": ("preempted", -15),
    "sigterm_in_c": ("preempted", -15),
    "sigterm_handled_then_sigkill": ("preempted", -9),
    "sigterm_after_a_framework": ("preempted", -15),
    "sigterm_answered_with_an_error": ("preempted", 1),
    "sigterm_outlived": ("finished", 0),
    "exit_without_atexit": ("finished", 0),
    "exit_with_an_error": ("failed", 3),
    "exec_another_program": ("finished", 0),
    "sigkill_after_the_watch": ("finished", -9),
}
NO_STALL = {
    "at_a_breakpoint": "paused",
    "suspended": "paused",
    "idle_after_training": "elsewhere",
    "gil_after_training": "elsewhere",
}
FAULTS = [
    "sigkill",
    "sigkill_with_no_capture",
    "segfault_in_the_dataset",
    "segfault_with_own_faulthandler",
    "error_long_after_sigterm",
]
STALLS = ["deadlock", "stuck_worker", "gil"]


@pytest.fixture(scope="module")
def fates(tmp_path_factory):
    with Workspace(tmp_path_factory.mktemp("fates")) as workspace:
        yield Fates(workspace, workspace.client(), [*FAULTS, *STALLS, *NO_FAULT, *NO_STALL, "busy_for_a_while"])


def test_sigkill_leaves_the_step_the_samples_and_the_memory(fates):
    incident = fates.incident("sigkill")
    assert (incident.rule, incident.epoch, incident.step, incident.samples) == ("killed", 1, 6, BATCH)
    assert incident.update == 3
    assert "in flight: samples 120, 121, 122, 123" in explain(incident)
    assert "MB at step 6; the limit is" in explain(incident)
    assert "its memory was far below the limit" in incident.summary
    assert fates.ended("sigkill").verdict.run.status == "killed"


def test_with_no_capture_no_sample_is_named(fates):
    incident = fates.incident("sigkill_with_no_capture")
    assert (incident.step, incident.samples) == (6, [])


def test_a_segfault_has_its_line_and_the_samples_being_loaded(fates):
    incident = fates.incident("segfault_in_the_dataset")
    assert (incident.step, incident.samples) == (5, BATCH)
    assert incident.summary.endswith("SIGSEGV (a segmentation fault) while loading a batch")
    assert "ctypes.string_at(0)" in incident.source
    assert "__getitem__" in [frame.function for frame in incident.stacks[0].frames]
    assert fates.exit_status("segfault_in_the_dataset") == -signal.SIGSEGV


def test_the_scripts_own_faulthandler_gets_the_stack(fates):
    assert fates.incident("segfault_with_own_faulthandler").rule == "killed"
    assert "Segmentation fault" in (fates.folder / "own.txt").read_text()


@pytest.mark.parametrize("name", NO_FAULT)
def test_a_deliberate_end_is_no_fault_and_keeps_its_exit_status(fates, name):
    exit_status, detail = fates.exit_status(name), fates.ended(name)
    assert (detail.verdict.run.status, exit_status, detail.incidents) == (*NO_FAULT[name], [])


def test_a_sigterm_that_training_has_outlived_hides_no_error(fates):
    assert fates.incident("error_long_after_sigterm").rule == "crash"
    assert fates.ended("error_long_after_sigterm").verdict.run.status == "failed"


def test_a_deadlock_shows_every_thread_and_resolves(fates):
    incident = fates.incident("deadlock")
    assert (incident.rule, incident.step, incident.samples) == ("stalled", 6, BATCH)
    assert "lock.acquire()" in incident.source
    assert [stack.thread for stack in incident.stacks] == ["MainThread", "holder"]
    assert fates.detail("deadlock").verdict.state == "stalled"
    wait_for(lambda: f"next: stepwatch show {incident.id[:8]}" in fates.log.read_text())
    fates.tell("deadlock")
    assert fates.incident("deadlock", lambda incident: incident.resolved_at).resolved_at >= 6
    assert fates.ended("deadlock").verdict.state == "finished"


def test_a_stuck_worker_is_found_with_the_samples_it_was_asked_for(fates):
    incident = fates.incident("stuck_worker")
    assert (incident.rule, incident.step, incident.samples) == ("stalled", 5, BATCH)
    assert "num_workers=0" in incident.fix
    (process,) = fates.process("stuck_worker", lambda process: process.usage.processes == 2).processes
    assert 0 < process.usage.memory < process.usage.memory_limit


def test_a_call_that_holds_the_gil_is_found_and_not_interrupted(fates):
    incident = fates.incident("gil")
    assert "PyDLL" in incident.source
    assert "holds the GIL" in explain(incident)
    assert not (fates.folder / "gil.exit").exists()
    os.close(os.open(fates.folder / "gil.pipe", os.O_WRONLY))
    assert fates.exit_status("gil") == 0


@pytest.mark.parametrize("name", NO_STALL)
def test_a_pause_or_other_work_is_no_stall(fates, name):
    assert fates.process(name, lambda process: process.activity == NO_STALL[name]).incidents == []
    if NO_STALL[name] == "paused":
        os.kill(fates.detail(name).processes[0].pid, signal.SIGKILL)
        assert (fates.ended(name).verdict.run.status, fates.detail(name).incidents) == ("interrupted", [])


def test_a_step_that_computes_is_given_longer_than_one_that_waits(fates):
    assert fates.ended("busy_for_a_while").incidents == []


@pytest.mark.parametrize("route", ["url", "spool"])
def test_a_process_whose_daemon_is_elsewhere_has_a_watchdog_of_its_own(workspace, tmp_path, route):
    client = workspace.client()
    remote = {"STEPWATCH_HOME": str(tmp_path / "node"), "STEPWATCH_URL": client.url, "STEPWATCH_TOKEN": client.token}
    names = ["sigkill_when_told", "sigterm_when_told"]
    environment = remote if route == "url" else {"STEPWATCH_SPOOL_ONLY": "1"}
    fates = Fates(workspace, client, names, environment | {"STEPWATCH_RULES": "stalled=off"})
    for name in names:
        (machine,) = fates.detail(name, lambda detail: detail.machines).machines
        assert 0 < machine.memory_used < machine.memory_total
        fates.tell(name)
    assert fates.incident(names[0], lambda incident: incident.rule == "killed").samples == BATCH
    assert fates.ended(names[1]).verdict.run.status == "preempted"


def test_an_idle_shell_that_is_killed_is_no_fault(workspace):
    client = workspace.client()
    options = {"stdin": subprocess.PIPE, "text": True, "env": workspace.environment(), "cwd": workspace.folder}
    shell = workspace.adopt(subprocess.Popen([sys.executable, "-i"], **options))
    with shell.stdin:
        print("import stepwatch, torch; stepwatch.watch()", file=shell.stdin)
        print("for _ in range(5): torch.nn.Linear(2, 1)(torch.ones(2)).backward()\n", file=shell.stdin, flush=True)
        (run,) = wait_for(client.runs)
        wait_for(lambda: [process.activity for process in client.run(run.id).processes] == ["elsewhere"])
        shell.kill()
    wait_for(lambda: client.runs()[0].status != "running")
    assert (client.runs()[0].status, client.incidents()) == ("interrupted", [])


RANKS = """
    import os, time, torch
    from torch import distributed
    from torch.utils.data import DataLoader

    distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    for step, x in enumerate(DataLoader(torch.ones(40, 1), 2), 1):
        loss = model(x).sum()
        if step == 5 and distributed.get_rank() == 1:
            while not os.path.exists("go"):
                time.sleep(0.2)
        if step == 9 and distributed.get_rank() == 1:
            os.kill(os.getpid(), 9)
        loss.backward()
"""


@pytest.mark.slow
def test_one_rank_falls_behind_and_is_later_killed(workspace):
    client, path = workspace.client(), workspace.write("ranks.py", RANKS)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    supervisor = workspace.start("run", "--rule", "stalled=0.1", *launcher, path, stderr=subprocess.DEVNULL)
    (stall,) = wait_for(client.incidents, 180)
    assert (stall.rule, stall.rank, stall.step, stall.ranks) == ("stalled", 1, 5, [0, 1])
    assert "rank 1 is behind" in stall.summary
    assert {stack.rank for stack in stall.stacks} == {0, 1}
    workspace.write("go", "")
    assert supervisor.wait(120) == 1
    wait_for(lambda: client.incident(stall.id).incident.resolved_at)
    (death,) = (incident for incident in client.incidents() if incident.rule == "killed")
    assert (death.rank, death.step, death.samples, client.runs()[0].status) == (1, 9, [16, 17], "killed")
