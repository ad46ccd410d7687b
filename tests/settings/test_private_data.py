"""Secrets stay out of the home, and a project's settings hold however its script is started."""

import json
import os
import shlex
import sys

import pytest

from support.workspace import wait_for

BAD_LABEL = """
data = [(torch.rand(4), 3 if i == 5 else i % 3, f"patient_{i}.dcm") for i in range(8)]
model = torch.nn.Linear(4, 3)
for x, y, name in torch.utils.data.DataLoader(data, batch_size=4):
    torch.nn.functional.cross_entropy(model(x), y).backward()
"""


def files_with(workspace, text):
    workspace.stop_daemon()
    return [path for path in workspace.home.root.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_no_password_from_the_environment_reaches_the_home_or_an_alert(workspace, receiver):
    script = workspace.write(
        "train.py",
        """
        import os, torch
        torch.nn.Linear(1, 1)(torch.ones(1)).backward()
        raise ConnectionError(f"login with {os.environ['SSHPASS']} failed")
        """,
    )
    env = {"SSHPASS": "hunter2-a", "UNMARKED": "hunter2-b", "TOKENIZERS_PARALLELISM": "false", "SEED": "1234"}
    workspace.stepwatch("run", "--webhook", receiver.url, script, "-p", "hunter2-a", env=env)
    alert = json.dumps(wait_for(lambda: receiver.received))
    assert "login with REDACTED failed" in alert and "hunter2" not in alert
    assert files_with(workspace, "hunter2") == []
    (launch,) = workspace.home.launches.iterdir()
    stored = json.loads(launch.read_bytes())["environment"]
    assert stored.keys() & env.keys() == {"TOKENIZERS_PARALLELISM", "SEED"}


def test_a_secret_on_the_lines_of_a_fault_is_not_stored_and_the_fault_replays(workspace):
    script = BAD_LABEL.replace("batch_size=4):", "batch_size=4) if dict(password='hunter2-a') else ():")
    script = script.replace(".backward()", ".backward() if dict(password='hunter2-b') else None")
    workspace.stepwatch("run", workspace.write("train.py", "import torch" + script))
    assert workspace.stepwatch("replay", "--yes", "last").stdout.startswith("reproduced")
    assert files_with(workspace, "hunter2") == []


def test_tidying_takes_the_passwords_out_of_a_launch_of_the_first_release(workspace):
    launch = {"command": ["python", "a.py"], "directory": "/", "webhook": "https://a.example/x", "redacted": False}
    text = json.dumps(launch | {"environment": {"DB_PASS": "hunter2", "SEED": "1234"}})
    path = workspace.write("home/launches/0123456789ab.json", text)
    assert workspace.stepwatch("prune").returncode == 0
    assert files_with(workspace, "hunter2") == []
    assert json.loads(path.read_bytes()).items() >= (launch | {"environment": {"SEED": "1234"}}).items()


@pytest.mark.parametrize("how", ["a shell changes folder", "the script changes folder", "the script leaves it"])
def test_the_settings_of_both_folders_hold(workspace, receiver, how):
    private, other = ("", "project") if how == "the script leaves it" else ("project", "")
    workspace.write(f"./{private}/stepwatch.toml", f'capture = "none"\nwebhook = "{receiver.url}"\nname = "scans"')
    workspace.write(f"./{other}/stepwatch.toml", 'capture = "full"\nproject = "clinic"')
    for folder, owner in (("", "the lab"), ("project", "ada")):
        with (workspace.folder / folder / "stepwatch.toml").open("a") as file:
            file.write(f'\nowner = "{owner}"')
    if how == "a shell changes folder":
        if os.name != "posix":
            pytest.skip("needs a POSIX shell")
        workspace.write("project/train.py", "import torch" + BAD_LABEL)
        workspace.stepwatch("run", "--", "sh", "-c", f"cd project && {shlex.quote(sys.executable)} train.py")
    else:
        script = workspace.write(
            "train.py", "import os, torch, stepwatch\nos.chdir('project')\nstepwatch.watch()" + BAD_LABEL
        )
        workspace.stepwatch("run", script) if private else workspace.python(script)
    (fault,), (run,) = workspace.incidents(), workspace.runs()
    assert (fault["rule"], fault["samples"], fault["snapshot"]) == ("index-out-of-range", [], None)
    assert (run["name"], run["project"], run["owner"]) == ("scans", "clinic", "ada")
    assert wait_for(lambda: receiver.received)[0]["id"] == fault["id"]
    assert files_with(workspace, "patient_5") == []


def test_an_argument_that_only_the_parser_calls_a_password_is_stored_nowhere(workspace):
    script = """
        import argparse, torch
        parser = argparse.ArgumentParser()
        parser.add_argument("-p", "--password")
        parser.add_argument("--db", dest="db_password")
        parser.parse_args()
        torch.nn.Linear(1, 1)(torch.ones(1)).backward()
    """
    workspace.stepwatch("run", workspace.write("train.py", script), "-p", "hunter2222", "--db=swordfish1")
    (run,) = workspace.runs()
    assert workspace.home.launch(run["id"]).command[-3:] == ["-p", "REDACTED", "--db=REDACTED"]
    assert "hunter" not in str(run) and "swordfish" not in str(run)
