"""`stepwatch run` as a stand-in for `python`, and what it does about bad input."""

import json
import os
import select
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from stepwatch.cli import main
from support.workspace import wait_for

POSIX_ONLY = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

# The update is by hand, since making an optimizer takes seconds.
TRAINING = """
    import sys
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    def train(bad_label=None, **options):
        torch.manual_seed(0)
        labels = torch.arange(64) % 3
        if bad_label is not None:
            labels[bad_label] = 3
        model = torch.nn.Linear(4, 3)
        for x, y in DataLoader(TensorDataset(torch.rand(64, 4), labels), 8, **options):
            model.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            model.weight.data -= 0.1 * model.weight.grad
        print(model.weight.sum().item())
"""


@pytest.fixture
def script(workspace):
    return lambda body, name="train.py": workspace.write(name, TRAINING + "    " + body.replace("\n", "\n    "))


@pytest.mark.parametrize("how", [["tools/show.py"], ["-m", "tools.show"], ["-u", "-X", "utf8", "tools/show.py"]])
@pytest.mark.fresh_python
def test_the_script_sees_what_python_would_show_it(workspace, how):
    workspace.write("site/sitecustomize.py", "MINE = True")
    workspace.write(
        "tools/show.py",
        """
        import sys, sitecustomize
        print(sys.argv, sys.path, __name__, sitecustomize.MINE, "torch" in sys.modules, input())
        sys.exit(7)
        """,
    )
    args, options = [*how, "--name", "its own", "--", "--help"], {"env": {"PYTHONPATH": "site"}, "input": "typed"}
    bare, watched = workspace.python(*args, **options), workspace.stepwatch("run", "--name", "ours", *args, **options)
    assert (watched.returncode, watched.stdout, watched.stderr) == (7, bare.stdout, "")
    assert [(run["name"], run["status"], run["exit_code"]) for run in workspace.runs()] == [("ours", "failed", 7)]


@pytest.mark.fresh_python
def test_a_fault_keeps_its_traceback_and_is_read_back_with_no_daemon(workspace, script, command):
    path = script("train(bad_label=42)", "训练 一/训练.py")
    bare, watched = (
        workspace.python(path),
        workspace.stepwatch("run", "--name", "第一 次 🎉", "--", sys.executable, path),
    )
    assert watched.returncode == bare.returncode == 1
    assert watched.stderr.startswith(bare.stderr)
    assert watched.stderr.count("fault[index-out-of-range] epoch 1, step 6") == 1
    workspace.stop_daemon()
    (incident,) = workspace.incidents()
    assert (incident["file"], incident["samples"], incident["run_name"]) == (str(path), [42], "第一 次 🎉")
    assert command("show", "last")[1].partition("  snapshot:")[0] in watched.stderr
    piped = [line for name in ("runs", "incidents", "status") for line in command(name)[1].splitlines()]
    assert (len(piped), [line.rstrip() for line in piped]) == (7, piped)
    gbk = {"env": {"PYTHONIOENCODING": "gbk", "PYTHONUTF8": "0"}, "encoding": "gbk"}
    for listing in ("runs", "incidents"):
        assert "第一 次" in workspace.stepwatch(listing, **gbk).stdout
    assert json.loads(workspace.stepwatch("runs", "--json", **gbk).stdout)[0]["name"] == "第一 次 🎉"
    assert "训练.py" in workspace.stepwatch("show", incident["id"][:5], **gbk).stdout
    assert command("daemon", "status")[0] == 1


@pytest.mark.fresh_python
def test_watch_in_the_script_needs_no_command_and_does_not_report_twice_under_it(workspace, script):
    path = script("import gc, stepwatch\nassert gc.isenabled()\nstepwatch.watch(name='inner')\ntrain(bad_label=1)")
    workspace.python(path)
    workspace.stepwatch("run", path)
    assert [(run["name"], run["status"], run["faults"]) for run in workspace.runs()] == [("inner", "failed", 1)] * 2


def test_spawned_loader_workers_stay_unwatched(workspace, script):
    path = script(
        "import stepwatch\nstepwatch.watch()\n"
        "def collate(rows):\n    assert 'hooks' not in torch.nn.Module.__call__.__code__.co_filename\n"
        "    return torch.utils.data.default_collate(rows)\n"
        "if __name__ == '__main__':\n    train(num_workers=1, multiprocessing_context='spawn', collate_fn=collate)"
    )
    done = workspace.python(path, children=1)
    assert done.returncode == 0, done.stderr
    assert [(run["status"], run["step"]) for run in workspace.runs()] == [("finished", 8)]


def test_disabled_leaves_no_trace(workspace, script):
    path = script("import stepwatch\nstepwatch.watch().log(a=1)\ntrain(bad_label=1)")
    done = workspace.stepwatch("run", path, env={"STEPWATCH_DISABLED": "1"})
    assert (done.returncode, "fault[" in done.stderr, workspace.home.root.exists()) == (1, False, False)


def test_with_a_dead_daemon_the_evidence_waits_on_disk(workspace, script):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        done = workspace.stepwatch("run", script("train(bad_label=42)"), env={"STEPWATCH_URL": url})
    assert done.stderr.count("no daemon answers") == 1
    assert [incident["samples"] for incident in workspace.incidents()] == [[42]]
    (run,) = workspace.client().runs()
    assert (run.status, run.step, run.faults) == ("failed", 6, 1)


def test_an_unwritable_home_does_not_stop_a_script_that_has_started(workspace, script):
    path, blocked = script("import stepwatch\nstepwatch.watch()\ntrain()"), workspace.write("a file", "")
    done = workspace.python(path, env={"STEPWATCH_HOME": str(blocked / "home")})
    assert (done.returncode, len(done.stderr.splitlines())) == (0, 1)
    assert "set STEPWATCH_HOME" in done.stderr


@POSIX_ONLY
def test_a_killed_script_is_recorded_and_posted_before_the_command_exits(workspace, script, receiver):
    workspace.client()
    path = script("train()\nimport os\nos.kill(os.getpid(), 9)")
    assert workspace.stepwatch("run", "--webhook", receiver.url, path).returncode == -signal.SIGKILL
    (incident,) = workspace.incidents()
    assert (incident["rule"], incident["snapshot"], workspace.runs()[0]["status"]) == ("killed", None, "killed")
    assert wait_for(lambda: receiver.received)[0]["id"] == incident["id"]


@POSIX_ONLY
@pytest.mark.parametrize(("name", "status"), [("SIGTERM", "preempted"), ("SIGINT", "interrupted")])
def test_a_signal_reaches_the_script_and_is_no_fault(workspace, name, status):
    path = workspace.write("wait.py", "import time; print('ready', flush=True); time.sleep(200)")
    number = getattr(signal, name)
    process = workspace.start(
        "run",
        path,
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    )
    with process.stdout:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(60) == -number
    assert (workspace.runs()[0]["status"], workspace.incidents()) == (status, [])


@POSIX_ONLY
def test_a_requeued_job_continues_its_run_though_sigkill_ended_its_grace(workspace):
    path = workspace.write(
        "job.py",
        """
        import os, signal, time
        if "SLURM_RESTART_COUNT" not in os.environ:
            signal.signal(signal.SIGTERM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
            print("ready", flush=True)
            time.sleep(200)
        """,
    )
    job = {"SLURM_JOB_ID": "77", "STEPWATCH_OWNER": "vision", "STEPWATCH_PROJECT": "unet"}
    process = workspace.start("run", path, env=job, stdout=subprocess.PIPE)
    with process.stdout:
        process.stdout.readline()
        process.terminate()
        assert process.wait(60) == -signal.SIGKILL
    assert [run["status"] for run in workspace.runs()] == ["preempted"]
    workspace.stepwatch("run", path, env=job | {"SLURM_RESTART_COUNT": "1"})
    (run,) = workspace.runs()
    assert (run["status"], run["attempt"], run["owner"], run["project"]) == ("finished", 1, "vision", "unet")
    assert workspace.incidents() == []


@POSIX_ONLY
def test_a_supervisor_that_is_killed_with_its_script_is_missed_by_the_daemon(workspace):
    client, path = workspace.client(), workspace.write("job.py", "import os, signal; os.killpg(0, signal.SIGKILL)")
    assert workspace.start("run", path, start_new_session=True).wait(60) == -signal.SIGKILL
    assert [incident.rule for incident in wait_for(client.incidents)] == ["killed"]
    assert client.runs()[0].status == "killed"


@POSIX_ONLY
@pytest.mark.parametrize("by", ["the kernel", "the sentinel"])
def test_sigkill_to_the_command_ends_the_script_and_the_run(workspace, by):
    # As on macOS, which has no parent-death signal.
    setup = "lifetime.parent_death_signal = lambda: None" if by == "the sentinel" else "pass"
    code = f"from stepwatch.cli import main; from stepwatch.cli.supervise import lifetime; {setup}; main()"
    path = workspace.write("wait.py", "import os, time; print(os.getpid(), flush=True); time.sleep(200)")
    client, options = workspace.client(), {"env": workspace.environment(), "stdout": subprocess.PIPE}
    process = workspace.adopt(subprocess.Popen([sys.executable, "-c", code, "run", path], **options))
    with process.stdout:
        script = psutil.Process(int(process.stdout.readline()))
        wait_for(lambda: len(psutil.Process(process.pid).children()) == 2)
        process.kill()
        has_ended = select.select([process.stdout], [], [], 60)[0]
        if not has_ended:
            script.kill()
        assert has_ended
    wait_for(lambda: [run.status for run in client.runs()] == ["killed"])
    assert [incident.rule for incident in client.incidents()] == ["killed"]


@POSIX_ONLY
@pytest.mark.parametrize("own_group", [False, True])
def test_a_handler_runs_once_whoever_the_signal_is_sent_to(workspace, own_group):
    path = workspace.write(
        "count.py",
        f"""
        import os, signal
        {own_group} and os.setpgid(0, 0)
        numbers = {{signal.SIGUSR1, signal.SIGALRM, signal.SIGTERM, signal.SIGUSR2}}
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        print("ready", flush=True)
        while (number := signal.sigwait(numbers)) != signal.SIGUSR2:
            print(number.name, flush=True)
        print(sorted(signal.sigpending()))
        """,
    )
    process = workspace.start("run", path, stdout=subprocess.PIPE, start_new_session=True, text=True)
    with process.stdout:
        process.stdout.readline()
        wait_for(lambda: len(psutil.Process(process.pid).children()) == 2)
        for send, number in [(os.kill, signal.SIGUSR1), (os.kill, signal.SIGALRM), (os.killpg, signal.SIGTERM)]:
            send(process.pid, number)
            assert process.stdout.readline() == f"{number.name}\n"
        wait_for(lambda: any(workspace.home.root.glob("processes/*/sigterm")))
        process.send_signal(signal.SIGUSR2)
        assert (process.stdout.read(), process.wait(60)) == ("[]\n", 0)


@pytest.mark.fresh_python
def test_the_script_starts_before_anything_heavy_is_loaded(workspace):
    code = """if True:
        import runpy, subprocess, sys
        def start(*args, **kwargs):
            heavy = {"typer", "rich", "numpy", "torch", "http.client", "sqlite3"}
            print(sorted(heavy & set(sys.modules)))
            sys.exit()
        subprocess.Popen = start
        runpy.run_module("stepwatch", run_name="__main__")
    """
    assert workspace.python("-c", code, "run", "--name", "lean", "-c", "pass").stdout == "[]\n"


@pytest.fixture
def command(workspace, monkeypatch, capsys):
    """Runs the command line in this process. Gives its status, its stdout and its stderr."""

    def run(*args):
        monkeypatch.chdir(workspace.folder)
        monkeypatch.setattr(sys, "argv", ["stepwatch", *args])
        with pytest.raises(SystemExit) as raised:
            main()
        return raised.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["run"], "name a script"),
        (["run", "absent.py"], "there is no script absent.py"),
        (["run", "--", "absent-command"], "there is no command"),
        (["run", "--nmae", "x", "ok.py"], "no such option: --nmae; did you mean --name?"),
        (["run", "--name"], "--name: expected one argument"),
        (["run", "python", "ok.py"], "leave out the word python"),
        (["run", "ok.ipynb"], "call stepwatch.watch()"),
        (["run", "ok.sh"], "stepwatch run -- bash ok.sh"),
        (["run", "--valid", "0..1", "ok.py"], "field=low..high"),
        (["show"], "see stepwatch show --help"),
        (["run", "--on-fault", "halt", "ok.py"], "must be one of report, stop, skip, recover, not 'halt'"),
        (["run", "--webhook", "hooks.example/s3cr3t", "ok.py"], "must be a URL"),
        (["runs", "--jsn"], "--jsn"),
        (["show", "last"], "there is no incident yet"),
        (["replay", "abc"], "there is no snapshot 'abc'"),
        (["daemon", "--port", "many"], "--port"),
        (["frobnicate"], "frobnicate"),
    ],
)
def test_bad_input_gets_one_clear_line(workspace, command, args, words):
    for name in ("ok.py", "ok.ipynb", "ok.sh"):
        workspace.write(name, "open('started', 'w')")
    status, out, said = command(*args)
    (line,) = said.splitlines()
    assert (status != 0, out, "s3cr3t" in line, (workspace.folder / "started").exists()) == (True, "", False, False)
    assert words in line


@pytest.mark.parametrize(
    ("args", "words"), [(["--version"], "stepwatch 0."), (["-h"], "replay"), (["run", "-h"], "--on-fault")]
)
def test_it_says_what_it_is(command, args, words):
    status, out, said = command(*args)
    assert (status, words in out, said) == (0, True, "")


@pytest.mark.parametrize("command", ["daemon", "dashboard"])
def test_a_busy_port_gets_one_clear_line(workspace, command):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        done = workspace.stepwatch(command, "--port", busy.getsockname()[1])
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "cannot listen on port" in line) == (1, True)


def test_an_unwritable_home_gets_one_clear_line(workspace):
    blocked = workspace.write("ok.py", "print('started')")
    done = workspace.stepwatch("run", "ok.py", env={"STEPWATCH_HOME": str(blocked / "home")})
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout, "cannot write to" in line) == (1, "", True)


@pytest.mark.parametrize("cause", ["ENOSPC", "EDQUOT"])
def test_a_full_home_leaves_the_script_to_run_unwatched(workspace, cause):
    code = f"""if True:
        import errno, os, runpy
        def refuse(descriptor):
            raise OSError(errno.{cause}, "no room")
        os.fsync = refuse
        runpy.run_module("stepwatch", run_name="__main__")
    """
    done = workspace.python("-c", code, "run", "-c", "print('trained'); exit(3)")
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout, "not watched" in line, "no room" in line) == (3, "trained\n", True, True)
