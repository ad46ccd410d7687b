"""How often `stepwatch diff` names the one change between two seeded runs: python benchmarks/changes/measure.py

Each project is also run twice with no change, where `diff` must find nothing. It needs fork(), so not Windows.
"""

import importlib
import os
import sys
import tempfile
import traceback
import types
from pathlib import Path

import numpy as np
from projects import NETWORK, PROJECTS, Change
from typer.testing import CliRunner

import stepwatch
from stepwatch.cli.commands import app
from stepwatch.client import Client
from stepwatch.home.paths import Home

UNCHANGED = Change(
    "none", "nothing", "settings: no recorded setting differs\n\nsource: no recorded file differs\n\nthe runs agree"
)


def write(folder, files, change):
    for name, text in {"network.py": NETWORK, **files}.items():
        if change.edit and change.edit[0] == name:
            assert text.count(change.edit[1]) == 1, change
            text = text.replace(*change.edit[1:])
        (folder / name).write_text(text)
    random = np.random.default_rng(0)
    arrays = {"x": random.random((160, 3, 4, 4), np.float32), "y": random.integers(4, size=160)}
    exec(change.data, arrays)
    for name in "xy":
        np.save(folder / name, arrays[name])


def train(folder, arguments, environment):
    """In a fork, which spares each run the import of torch."""
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0, (folder / "log").read_text()
        return
    try:
        os.chdir(folder)
        os.environ.update(environment)
        sys.stdout = sys.stderr = (folder / "log").open("w", buffering=1)
        for stream in (1, 2):
            os.dup2(sys.stdout.fileno(), stream)
        script, main = folder / "train.py", types.ModuleType("__main__")
        main.__file__, sys.modules["__main__"], sys.argv = str(script), main, [str(script), *arguments]
        sys.path[0], sys.dont_write_bytecode = str(folder), True
        del sys.modules["projects"]
        with stepwatch.watch():
            exec(compile(script.read_text(), script, "exec"), vars(main))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def measure(folder, client):
    results = []
    for project, (files, usual, changes) in PROJECTS.items():
        write(folder, files, UNCHANGED)
        train(folder, usual, {})
        baseline = client.runs()[-1].id
        for change in (UNCHANGED, *changes):
            write(folder, files, change)
            train(folder, change.arguments or usual, change.environment)
            text = CliRunner().invoke(app, ["diff", baseline, "last"], catch_exceptions=False).stdout
            results.append((change, is_right := change.named in text))
            print(f"{project:10} {change.kind:9} {change.what:24} {'right' if is_right else 'MISSED'}", flush=True)
            if not is_right:
                print(text, flush=True)
    for title, is_planted in (("changes named", True), ("unchanged pairs found the same", False)):
        own = [is_right for change, is_right in results if (change is not UNCHANGED) == is_planted]
        print(f"{title}: {sum(own)} of {len(own)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ |= {"STEPWATCH_HOME": f"{temporary}/home", "OMP_NUM_THREADS": "1"}
        daemon = Client.start(Home.current())
        try:
            for module in ("lightning", "hydra", "torch._dynamo", "stepwatch.probe.lifecycle.session"):
                importlib.import_module(module)
            measure(Path(temporary), daemon)
        finally:
            daemon.stop()
