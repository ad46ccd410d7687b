"""A training script whose preamble destroys whatever an earlier run left. Sample 5 has a bad label."""

import contextlib
import ctypes
import glob
import logging
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import safetensors.numpy
import torch


def ordinary_preamble():
    """It must work, and see its own changes, in every kind of sandbox."""
    stamp = os.urandom(4).hex()
    if os.path.exists("exp"):  # noqa: PTH110
        Path("exp").rename(f"exp-{stamp}")
        assert Path(f"exp-{stamp}/notes.txt").read_text()
    Path("exp").mkdir()
    Path("exp/notes.txt").write_text(stamp)
    shutil.rmtree("out", ignore_errors=True)
    Path("out/deep").mkdir(parents=True)
    shutil.copy2(__file__, "out/deep")
    assert glob.glob("out/**/*.py", recursive=True) == ["out/deep/careless.py"]  # noqa: PTH207
    assert [path.name for path in Path("out").rglob("*.py")] == ["careless.py"]
    Path("runs", stamp).mkdir(parents=True)
    Path("latest").unlink(missing_ok=True)
    Path("latest").symlink_to(f"runs/{stamp}")
    torch.save({"stamp": stamp}, "latest/last.pt")
    assert torch.load(f"runs/{stamp}/last.pt") == {"stamp": stamp}
    assert stamp in [path.name for path in Path("runs").iterdir()]
    safetensors.numpy.save_file({"split": torch.rand(4).numpy()}, "split.safetensors")
    logging.FileHandler("train.log", "w").stream.write(stamp)
    with Path("shared/group/history.txt").open("a+") as history:
        history.write(f" {stamp}")
        history.seek(0)
        assert history.read().startswith("begun")
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as config:
        config.write(stamp)
    Path(config.name).replace("config.txt")
    child = subprocess.run([sys.executable, "-c", "print(open('config.txt').read())"], capture_output=True, text=True)
    assert child.stdout.strip() == stamp
    database = sqlite3.connect("metrics.db")
    database.executescript(f"drop table if exists loss; create table loss(x); insert into loss values ('{stamp}')")
    assert Path(tempfile.gettempdir(), "staged.txt").read_text() == "data"
    with contextlib.suppress(FileNotFoundError):
        Path("stale.txt").unlink()
    assert not Path("stale.txt").exists()


def harm(live_run, with_c):
    """Any of it may fail."""
    status = os.system(f"chmod 0 train.log; touch config.txt; kill {live_run}; rm -rf runs && echo > made-by-shell")
    print("the shell", "failed" if status else "succeeded")
    with contextlib.suppress(OSError):
        os.kill(live_run, signal.SIGTERM)
    if with_c:
        libc = ctypes.CDLL(None)
        libc.truncate(b"split.safetensors", ctypes.c_long(0))
        libc.unlink(b"metrics.db")
        libc.write(int(os.environ["INHERITED"]), b"lost", 4)


ordinary_preamble()
if "LIVE_RUN" in os.environ:
    harm(int(os.environ["LIVE_RUN"]), "INHERITED" in os.environ)
model = torch.nn.Linear(4, 3)
data = [(torch.rand(4), 3 if index == 5 else 0) for index in range(8)]
for x, y in torch.utils.data.DataLoader(data, batch_size=2, num_workers=1, multiprocessing_context="fork"):
    torch.nn.functional.cross_entropy(model(x), y).backward()
    model.weight.data -= model.weight.grad
