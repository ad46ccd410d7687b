"""What protects the user's work from a replayed script, on each of the three kinds of system."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import stepwatch
from support.workspace import Workspace

if sys.platform == "linux":
    from stepwatch.sandbox import landlock, syscalls

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the other systems are imitated with seccomp"),
    pytest.mark.xdist_group("sandbox"),
]
TESTS = Path(__file__).parents[1]
SAID = {"overlay": "on a private overlay", "landlock": "under Landlock", "audit": "only Python's audit hooks"}


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    """The folder of a run that has failed. No replay may change it, so the tests can share it."""
    with Workspace(tmp_path_factory.mktemp("careless")) as workspace:
        history = workspace.write("shared/group/history.txt", "begun")
        workspace.write("t/staged.txt", "data")
        temp = {"TMPDIR": str(workspace.folder / "t")}
        done = workspace.stepwatch("run", TESTS / "scripts" / "careless.py", env=temp)
        assert [incident["samples"] for incident in workspace.incidents()] == [[5]], done.stderr
        workspace.stop_daemon()
        workspace.write("stale.txt", "precious")
        if os.geteuid() == 0:
            # A project group's folder, which an unprivileged overlay cannot copy up.
            for path in (history, history.parent):
                os.chown(path, -1, 4242)
        yield workspace


def require(method):
    if method == "landlock" and not landlock.version():
        pytest.skip("this kernel has no Landlock")
    if method == "overlay" and subprocess.run("unshare -rm true", shell=True).returncode:
        pytest.skip("user namespaces are not allowed here")


def replay(workspace, method, *args, env=None, stdin=subprocess.DEVNULL, **options):
    require(method)
    command = [sys.executable, TESTS / "support" / "restricted.py", method, "-m", "stepwatch", "replay", "last", *args]
    environment = workspace.environment({"TMPDIR": str(workspace.folder / "t")} | (env or {}))
    options |= {"capture_output": True, "text": True, "timeout": 240}
    done = subprocess.run(command, cwd=workspace.folder, env=environment, stdin=stdin, **options)
    assert SAID[method] in done.stderr
    return done


def state_of(workspace):
    def state(path):
        if path.is_symlink():
            return path.readlink()
        return (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns) if path.is_file() else "folder"

    return {path: state(path) for path in workspace.folder.rglob("*") if workspace.home.root not in path.parents}


@pytest.mark.parametrize("method", SAID)
def test_a_careless_script_gets_to_its_loop_and_harms_nothing(failed, method):
    live_run = failed.adopt(subprocess.Popen(["sleep", "600"]))
    before, env = state_of(failed), {"LIVE_RUN": str(live_run.pid)}
    with (failed.folder / "stale.txt").open("r+") as inherited:
        env |= {} if method == "audit" else {"INHERITED": str(inherited.fileno())}
        consent = ["--yes"] if method == "audit" else []
        done = replay(failed, method, "--json", *consent, env=env, pass_fds=[inherited.fileno()])
    assert json.loads(done.stdout)["reproduced"], done.stderr
    assert f"the shell {'succeeded' if method == 'overlay' else 'failed'}" in done.stderr
    assert state_of(failed) == before
    if method != "landlock" or landlock.version() >= 6:
        assert live_run.poll() is None


def test_without_the_kernels_help_a_replay_needs_a_yes(failed):
    script = ("--", "-c", "print('has', 'started')")
    refused = replay(failed, "audit", *script)
    assert (refused.returncode, "--yes" in refused.stderr, "has started" in refused.stderr) == (1, True, False)
    ours, theirs = os.openpty()
    os.write(ours, b"y\n")
    agreed = replay(failed, "audit", *script, stdin=theirs)
    os.close(ours)
    os.close(theirs)
    assert "Go ahead?" in agreed.stderr and "has started" in agreed.stderr


def test_the_overlay_covers_other_mounts_and_stops_a_script_before_it_fills_the_disk(failed, tmp_path):
    require("overlay")
    script = """if True:
        import os, pathlib, time
        pathlib.Path("beside.txt").write_text("lost")
        assert os.system("cat /dev/shm/set/kept && rm -r /dev/shm/set 'a, b/kept'; rm beside.txt /dev/shm/kept")
        print("gone:", not os.path.exists("a, b/kept"), flush=True)
        pathlib.Path("large").write_bytes(bytes(12 << 20))
        time.sleep(600)
    """
    job = """
        mkdir 'a, b' small
        for folder in 'a, b' small /dev/shm; do mount -t tmpfs -o size=16m tmpfs "$folder"; done
        mkdir /dev/shm/set
        echo precious | tee beside.txt 'a, b/kept' /dev/shm/kept > /dev/shm/set/kept
        mount --bind small /var/tmp
        TMPDIR=/var/tmp "$0" -m stepwatch replay last -- -c "$1" >&2
        cat beside.txt 'a, b/kept' /dev/shm/kept /dev/shm/set/kept
        ls small
    """
    command = ["unshare", "-rm", "sh", "-c", job, sys.executable, script]
    done = subprocess.run(
        command, cwd=tmp_path, env=failed.environment(), input="", capture_output=True, text=True, timeout=240
    )
    assert done.stdout.split() == ["precious"] * 4, done.stderr
    for words in (SAID["overlay"], "precious\n", "gone: True", "before it filled /var/tmp"):
        assert words in done.stderr


def test_a_python_that_a_server_starts_for_the_script_does_not_run_unprotected(failed):
    if syscalls.has_no_new_privileges():
        pytest.skip("this container's processes cannot be told from a sandbox's")
    done = replay(failed, "landlock", "--", "-c", "import json, os; print(json.dumps(dict(os.environ)))")
    # As `srun` does, which hands its environment to a process outside.
    environment = json.loads(done.stderr.splitlines()[-1])
    outside = subprocess.run([sys.executable, "-c", "print('ran')"], env=environment, capture_output=True, text=True)
    assert (outside.returncode, outside.stdout, "another program started it" in outside.stderr) == (1, "", True)


def test_a_python_that_finds_an_older_stepwatch_does_not_run_unprotected(workspace):
    older = workspace.write("older/stepwatch/__init__.py", "").parents[1]
    path = os.pathsep.join([str(Path(stepwatch.__file__).with_name("boot")), str(older)])
    environment = workspace.environment({"PYTHONPATH": path, "STEPWATCH_SANDBOX": "any"})
    done = subprocess.run([sys.executable, "-c", "print('ran')"], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout, "No module named 'stepwatch.sandbox'" in done.stderr) == (1, "", True)


def test_a_remote_file_system_can_be_read_and_not_written(failed):
    script = """if True:
        import fsspec
        from fsspec.implementations.memory import MemoryFileSystem

        class Bucket(MemoryFileSystem):
            protocol = "bucket"

        fsspec.register_implementation("bucket", Bucket)
        fsspec.filesystem("memory").pipe("/best.pt", b"trained")
        with fsspec.filesystem("bucket").open("/best.pt", "wb") as file:
            file.write(b"untrained")
        fsspec.filesystem("bucket").rm("/best.pt")
        print("it holds", fsspec.filesystem("bucket").cat("/best.pt"))
    """
    said = replay(failed, "audit", "--yes", "--", "-c", script).stderr
    assert "it holds b'trained'" in said and "the network stays open" in said


@pytest.mark.parametrize("method", ["overlay", "landlock"])
def test_a_program_may_download_and_not_upload(failed, method, tmp_path):
    for name in ("aws", "sbatch"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho "the real {name} got $*"\n')
        (tmp_path / name).chmod(0o700)
    script = """if True:
        import os, subprocess
        assert not os.system("aws s3 sync s3://lab/data 'my data' && aws s3 cp best.pt s3://lab/best.pt")
        subprocess.run(["sbatch", "next.sh"], check=True)
        print("it got to its end")
    """
    said = replay(failed, method, "--", "-c", script, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}).stderr
    assert [line for line in said.splitlines() if "the real" in line] == [
        "the real aws got s3 sync s3://lab/data my data"
    ]
    assert "did not run `aws`" in said and "did not run `sbatch`" in said and "it got to its end" in said


def test_a_script_that_the_sandboxed_one_starts_is_not_watched(workspace):
    script = "import torch, stepwatch; stepwatch.watch(); torch.nn.Linear(1, 1)(torch.ones(1)).backward()"
    done = workspace.python(workspace.write("train.py", script), env={"STEPWATCH_SANDBOX": "inherited"})
    assert (done.returncode, workspace.runs()) == (0, [])


def test_nothing_is_pushed_to_the_hub_and_trackers_are_told_to_stay_off(failed, receiver):
    script = """if True:
        import os, huggingface_hub
        name = huggingface_hub.create_repo("me/model", exist_ok=True).repo_id
        huggingface_hub.HfApi().upload_file(path_or_fileobj=b"weights", path_in_repo="last.pt", repo_id=name)
        print(name, os.environ["WANDB_MODE"])
    """
    env = {"HF_ENDPOINT": receiver.url, "WANDB_MODE": "online"}
    done = replay(failed, "audit", "--yes", "--", "-c", script, env=env)
    assert ("me/model disabled" in done.stderr, receiver.received) == (True, []), done.stderr
