"""`stepwatch doctor`, on the CPU and on the simulated device."""

import json
import os
from pathlib import Path

from stepwatch.doctor import findings, machine

SITE = """
import sys
if "trainings.py" in sys.argv[0]:
    import support.simulated_device
"""
SABOTAGE = """
    from stepwatch.probe.guards import catalogue
    del catalogue.FORWARD["nll_loss_forward"]
"""


def examined(workspace, *options, also=""):
    site = workspace.write("site/sitecustomize.py", SITE + also).parent
    paths = os.pathsep.join(map(str, [site, Path(__file__).parents[1]]))
    done = workspace.stepwatch("doctor", "--json", *options, env={"PYTHONPATH": paths, "STEPWATCH_ON_FAULT": "stop"})
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert report["ok"] == (done.returncode == 0)
    return report["ok"], {check["name"]: (check["result"], check["figure"]) for check in report["checks"]}


def test_it_passes_on_every_kind_of_device_and_leaves_nothing_behind(workspace):
    is_ok, checks = examined(workspace)
    others = {name: result for name, (result, _) in checks.items() if result != "passed" and name != "NVML"}
    assert others == {
        **dict.fromkeys(["your daemon", "cpu: a side-stream prefetcher"], "not run"),
        **dict.fromkeys(["versions", "sandbox of a replay"], "measured"),
        **dict.fromkeys(["cpu: the cost of a step", "sim: the cost of a step"], "measured"),
    }, checks
    assert is_ok
    assert "sample 29 is named (target 4 is outside 0..3" in checks["sim: a bad label"][1]
    assert workspace.runs() == []


def test_it_fails_when_a_guard_is_sabotaged(workspace):
    is_ok, checks = examined(workspace, "--device", "sim", also=SABOTAGE)
    assert (is_ok, checks["sim: a NaN"][0], checks["sim: replay"][0]) == (False, "passed", "not run")
    result, figure = checks["sim: a bad label"]
    assert (result, figure.partition(":")[0]) == ("failed", "the device can no longer be used")


def test_a_home_that_cannot_be_written_fails_and_the_users_name_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setenv("STEPWATCH_HOME", str(tmp_path / "file" / "home"))
    check = machine.home_is_writable()
    assert str(check).startswith(f"failed    data directory: cannot write to {Path('~', 'file', 'home')} (")
    assert findings.summary([check, findings.Check("NVML", "not run", "")]) == "0 passed, 1 failed, 1 not run"
