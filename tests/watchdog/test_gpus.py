"""The real pynvml binding, against a stand-in for the driver's library."""

import subprocess
import sys
from pathlib import Path

import pytest

from stepwatch.schema.vitals import Gpu
from support.fates import Fates

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is a Linux library")

MEMORY = {"memory_used": 30_000_000_000, "memory_total": 80_000_000_000}


@pytest.fixture
def driver(program, workspace, monkeypatch):
    """Sets the first GPU's state."""
    source, state = Path(__file__).parents[1] / "support" / "nvml_stand_in.c", workspace.write("state", "0 2 0")
    library = workspace.folder / "libnvidia-ml.so.1"
    subprocess.run([program("cc", "gcc"), "-w", "-shared", "-fPIC", "-o", library, source], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(workspace.folder))
    monkeypatch.setenv("NVML_STATE", str(state))
    return state


def test_readings_and_an_xid_reach_only_the_run_on_that_gpu(workspace, driver):
    fates = Fates(workspace, workspace.client(), ["on_a_gpu", "idle_after_training"])
    detail = fates.process("on_a_gpu", lambda process: process.gpus)
    assert detail.processes[0].gpus == ["GPU-aaaa-0000"]
    readings = {
        "utilisation": 0.93,
        "celsius": 88,
        "watts": 312.5,
        "watts_limit": 400,
        "throttled": ["heat (hardware)"],
    }
    assert detail.machines[0].gpus == [
        Gpu(
            uuid="GPU-aaaa-0000",
            index=0,
            name="Stand-in 80GB",
            ecc_corrected=0,
            ecc_uncorrected=2,
            **MEMORY,
            **readings,
        ),
        Gpu(uuid="GPU-aaaa-0001", index=1, **MEMORY),
    ]
    driver.write_text("1 2 79")
    incident = fates.incident("on_a_gpu")
    assert (incident.rule, incident.summary.startswith("GPU 0 (Stand-in 80GB)")) == ("gpu-error", True)
    detail = fates.detail("on_a_gpu", lambda detail: detail.machines[0].gpus[0].lost)
    assert detail.machines[0].gpus[0] == Gpu(uuid="GPU-aaaa-0000", index=0, name="Stand-in 80GB", lost=True)
    assert len(detail.incidents) == 1
    assert fates.detail("idle_after_training").incidents == []


@pytest.mark.fresh_python
def test_each_error_is_told_once_and_old_ones_never(workspace, driver):
    done = workspace.python(
        "-c",
        "import pathlib\nfrom stepwatch.watchdog.nvml import Nvml\nnvml = Nvml()\n"
        "for state in ('0 2 0', '0 5 48', '0 5 48', '1 5 79', '1 5 79'):\n"
        "    pathlib.Path('state').write_text(state)\n"
        "    print(*(f'{e.kind} {e.number}' for e in (*nvml.read()[1], nvml.next_xid()) if e), sep=', ')",
    )
    assert done.stdout.splitlines() == ["", "ecc 3, xid 48", "", "lost None, xid 79", ""], done.stderr


@pytest.mark.fresh_python
def test_a_library_that_does_not_load_means_no_gpus(workspace):
    workspace.write("libnvidia-ml.so.1", "not a library")
    code = "from stepwatch.watchdog.nvml import Nvml; print(Nvml().read(), Nvml().next_xid())"
    done = workspace.python("-c", code, env={"LD_LIBRARY_PATH": str(workspace.folder)})
    assert (done.stdout, done.stderr) == ("([], []) None\n", "")
