"""Keras 3 on torch, whose optimizers and loss scaler are its own."""

import json
import math
import statistics
from pathlib import Path

import pytest

from support.records import steps_of
from support.workspace import Workspace

pytestmark = pytest.mark.xdist_group("keras")
SCRIPT = Path(__file__).parents[1] / "scripts" / "keras_fits.py"
HEALTHY = ("plain", "constant scale", "dynamic scale", "turns")


@pytest.fixture(scope="module")
def fits(tmp_path_factory):
    """For each way: what the script has printed, its steps and its incidents."""
    with Workspace(tmp_path_factory.mktemp("keras")) as workspace:
        done = workspace.python(SCRIPT, *HEALTHY, "bad samples")
        assert done.returncode == 0, done.stderr
        printed, client = json.loads(done.stdout), workspace.client()
        return {
            run.name: (
                printed[run.name] | {"config": run.config},
                steps_of(client, run.id, "train"),
                [each for each in client.incidents() if each.run == run.id],
            )
            for run in client.runs()
        }


@pytest.mark.parametrize("way", HEALTHY)
def test_a_healthy_fit_is_unchanged_and_shown_with_the_numbers_of_keras(fits, way):
    printed, steps, incidents = fits[way]
    assert printed["watched"] == printed["bare"] and incidents == []
    means = [statistics.mean(step.loss for step in steps if step.epoch == epoch) for epoch in (1, 2)]
    assert means == pytest.approx(printed["bare"]["losses"], rel=1e-3)
    assert (steps[-1].update, steps[-1].learning_rate) == (printed["bare"]["updates"], pytest.approx(0.01))
    assert [step.update for step in steps] == sorted(step.update for step in steps)
    assert steps[-1].gradient_norm < 3


@pytest.mark.parametrize("way", HEALTHY)
def test_the_settings_of_the_optimizer_that_is_used_are_recorded(fits, way):
    config = fits[way][0]["config"]
    assert (config["optimizer.class"], config["optimizer.lr"], config["optimizer.beta_1"]) == ("Adam", 0.01, 0.9)


def test_the_overflows_of_a_loss_scaler_count_as_no_update(fits):
    first, second, *_ = fits["dynamic scale"][1]
    assert [(step.loss_scale, step.update) for step in (first, second)] == [(2**19, 1), (2**18, 1)]


def test_recover_saves_a_fit_with_bad_samples(fits):
    printed, _, incidents = fits["bad samples"]
    assert sorted((each.rule, each.samples) for each in incidents) == [
        ("index-out-of-range", [77]),
        ("nonfinite-input", [29]),
    ]
    assert all(math.isfinite(weight) for row in printed["watched"]["weights"] for weight in row)
