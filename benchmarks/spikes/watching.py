"""Runs trainings in this process under the real probe, with a daemon and a home of their own."""

import argparse
import contextlib
import io
import math
import os
import subprocess
import sys
import tempfile
from typing import NamedTuple

import torch
import workloads

import stepwatch
from stepwatch.client import Client
from stepwatch.home.paths import Home
from stepwatch.probe.runtime import containment
from stepwatch.schema.records import Incident, new_id


class Result(NamedTuple):
    score: float
    """NaN if the training raised."""
    losses: list[float]
    incidents: list[Incident]


def seeds(description, count):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tuning", action="store_true", help="use the seeds that thresholds may be tuned on")
    parser.add_argument("--seeds", type=int, default=count, help="how many")
    options = parser.parse_args()
    first = 0 if options.tuning else 1000
    return range(first, first + options.seeds)


@contextlib.contextmanager
def daemon():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STEPWATCH_HOME"] = folder
        try:
            yield Client.start(Home.current())
        finally:
            subprocess.run([sys.executable, "-m", "stepwatch", "daemon", "stop"], capture_output=True, check=False)


def run(client, task, on_fault):
    """With `on_fault` None, it runs bare."""
    name, score, losses = new_id(), math.nan, []
    with (
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.suppress(stepwatch.TrainingStopped, OSError, IndexError),
        stepwatch.watch(name=name, on_fault=on_fault) if on_fault else contextlib.nullcontext(),
    ):
        score, losses = workloads.train(task)
    assert not containment.errors, containment.errors
    return Result(score, losses, [each for each in client.incidents() if each.run_name == name] if on_fault else [])
