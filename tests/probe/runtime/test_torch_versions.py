"""Old releases of torch, and new ones that drop a private name."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import torch

import stepwatch
from stepwatch.probe.runtime import torch_compat
from support.workspace import INTERNAL_ERROR

SCRIPTS = Path(__file__).parents[2] / "scripts"
NAMES = dict(torch_compat.looked_up)
# Torch would import the first again, and the second has a stand-in in old releases alone.
KEPT = ("_C._dynamo.eval_frame", "amp.GradScaler")


@pytest.mark.parametrize("name", NAMES)
def test_the_pinned_torch_has_the_name(name):
    owner = torch
    for part in name.split("."):
        owner = getattr(owner, part, None) or __import__(f"{owner.__name__}.{part}", fromlist=["_"])
    assert torch_compat.notice() is None


def test_private_names_stay_in_one_module():
    private = re.compile(r"\b(torch|dist|nn)(\.\w+)*\._[a-zA-Z]|from torch\S*\._|\b(iterator|op|node|tensor)\._[a-z]")
    sources = [path for path in Path(stepwatch.__file__).parent.rglob("*.py") if path.name != "torch_compat.py"]
    lines = [(path.name, re.sub('".*"', "", line)) for path in sources for line in path.read_text().splitlines()]
    assert [(name, line) for name, line in lines if private.search(line)] == []


@pytest.mark.parametrize("feature", [None, *torch_compat.Feature])
def test_without_its_names_a_feature_is_off_with_one_notice_and_the_rest_works(workspace, feature):
    names = [name for name, needed_for in NAMES.items() if needed_for is feature and name not in KEPT]
    done = workspace.python(SCRIPTS / "without_private_names.py", *names)
    assert done.stdout == "True\n", done.stderr
    notices = [line for line in done.stderr.splitlines() if "so they are off" in line]
    assert [notice.rpartition(": ")[2] for notice in notices] == ([feature.value] if feature else [])
    (fault,) = workspace.incidents()
    assert (fault["rule"], fault["step"], fault["rows"]) == ("nonfinite-input", 6, [3])
    assert fault["samples"] == ([] if feature is torch_compat.Feature.LOADERS else [43])


def runner(request, workspace, option):
    python = request.config.getoption(option) or pytest.skip(f"{option} is not given")

    def run(*arguments):
        options = {"cwd": workspace.folder, "env": workspace.environment(), "capture_output": True, "text": True}
        done = subprocess.run([python, *arguments], timeout=240, **options)
        assert done.returncode == 0 and INTERNAL_ERROR not in done.stderr, done.stderr
        return done

    return run


def test_the_newest_python(request, workspace):
    """Python's releases differ in the frames from which the user's line is read."""
    run = runner(request, workspace, "--newest-python")
    assert run("-c", "import sys; print(sys.version_info >= (3, 14))").stdout == "True\n"
    assert "so they are off" not in run("-m", "stepwatch", "run", SCRIPTS / "failures" / "focal_loss.py").stderr
    fault = next(incident for incident in workspace.incidents() if incident["severity"] == "fault")
    assert (fault["rule"], fault["samples"], fault["source"][-8:]) == ("nonfinite-gradient", [204], "# guilty")
    assert "passed    cpu: replay" in run("-m", "stepwatch", "doctor", "--device", "cpu").stdout


def test_the_oldest_python_and_torch(request, workspace):
    run = runner(request, workspace, "--oldest-python")
    versions = "import sys, numpy, torch; print(sys.version[:4], torch.__version__[:4], numpy.__version__[:4])"
    assert run("-c", versions).stdout.split() == ["3.10", "1.11", "1.23"]
    training = f"import runpy; print(runpy.run_path({str(SCRIPTS / 'without_private_names.py')!r})['train']())"
    script = workspace.write("train.py", training)
    watched = run("-m", "stepwatch", "run", "--on-fault", "skip", script)
    assert watched.stdout == run(script).stdout
    assert watched.stderr.count("so they are off") == 1
    (fault,) = json.loads(run("-m", "stepwatch", "incidents", "--json").stdout)
    assert (fault["rule"], fault["step"], fault["skipped_samples"]) == ("nonfinite-input", 6, [43])
    assert json.loads(run("-m", "stepwatch", "replay", "last", "--json").stdout)["reproduced"]
    run("-m", "stepwatch", "report", "last", "--output", "report.html")
    assert "sample 43" in (workspace.folder / "report.html").read_text(encoding="utf-8")
