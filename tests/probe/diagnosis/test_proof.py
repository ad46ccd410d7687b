"""What an incident states about a sample, a tensor or a line has been read or proved."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.blame.disguises import rows_follow
from stepwatch.probe.runtime import own_packages
from support.watching import classification, fit, loader_of, network


class Log(nn.Module):
    def forward(self, x):
        return (x + 9).log()


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)], ids=["in order", "reversed"])
@pytest.mark.parametrize("value", [np.nan, -50], ids=["given", "computed"])
def test_a_row_that_went_through_numpy_names_a_sample_only_if_the_order_was_kept(watch, order, value):
    features, labels = classification(8)
    features[2, 0] = 20

    def converted():
        for x, y in loader_of(features, labels):
            yield torch.tensor(np.where(x.numpy() == 20, value, x.numpy() / 2)[order].copy()).float(), y

    def train():
        features[2, 0] = 20 if np.isnan(value) else -100
        fit(nn.Sequential(Log(), network()), converted())

    fault = watch(train).fault
    assert (fault.samples, bool(fault.suspects)) == (([2], False) if order.step is None else ([], True))


@pytest.mark.parametrize("is_sorted", [False, True])
def test_texts_that_the_loop_tokenises(watch, is_sorted):
    texts = ["a " * count + ("zzzzzzzzz" if count == 3 else "bb") for count in (5, 3, 9, 1, 7, 12)]

    def train():
        table = nn.Embedding(8, 2)
        for batch in DataLoader([{"text": text} for text in texts], 6):
            rows = sorted(batch["text"], key=len, reverse=True) if is_sorted else batch["text"]
            table(torch.tensor([[*map(len, row.split()), *[0] * 14][:14] for row in rows])).sum().backward()

    assert watch(train, raises=IndexError).fault.samples == ([] if is_sorted else [1])


@pytest.mark.parametrize("rows", [8, 20_000])
def test_rows_are_known_again_after_each_feature_is_scaled(rows):
    torch.manual_seed(0)
    scales = torch.tensor([1e4, 1, 1e-3, 50])
    scaled = torch.randn(rows, 4)
    batch = Batch([(scaled + 3) * scales])
    assert (rows_follow(scaled, batch), rows_follow(scaled.roll(1, 0), batch)) == (True, False)


def test_the_outlier_that_overflows_adams_float16_state_is_named(watch):
    def train():
        model, targets = nn.Linear(6, 1).half(), torch.rand(32, 1)
        targets[21] = 90_000
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-4)
        fit(model, loader_of(torch.rand(32, 6).half(), targets), lambda x, y: F.mse_loss(x.float(), y), 1, optimizer)

    watched = watch(train)
    assert (watched.fault.rule, watched.fault.samples) == ("nonfinite-state", [21])
    assert "no sample" not in watched.text


def test_two_generator_steps_on_one_image_blame_the_generator(watch):
    def train():
        generator, critic = (nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)) for _ in range(2))
        for_generator, for_critic = (torch.optim.SGD(each.parameters(), 0.1) for each in (generator, critic))
        for real, _ in loader_of(*classification()):
            fake = generator(torch.randn(8, 6))
            (critic(fake.detach()) - critic(real)).mean().backward()
            for_critic.step()
            for _ in range(2):
                (-critic(fake)).mean().backward(retain_graph=True)
                for_generator.step()

    assert watch(train, raises=RuntimeError).fault.source == "for_generator.step()"


def test_the_origin_of_a_nan_in_loose_code_is_the_librarys_line(watch, tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "losses_library.py").write_text("def loss(x, y):\n    return (-x.abs()).log().mean()\n", encoding="utf-8")
    monkeypatch.syspath_prepend(folder)
    loss = importlib.import_module("losses_library").loss
    fault = watch(lambda: fit(network(), loader_of(*classification()), loss)).fault
    assert (Path(fault.file).name, Path(fault.origin.file).name, fault.origin.line) == (
        "watching.py",
        "losses_library.py",
        2,
    )


def test_the_origin_of_a_nan_in_the_users_loose_code_is_that_line(watch):
    fault = watch(lambda: fit(network(), loader_of(*classification()), lambda x, _: (-x.abs()).log().mean())).fault
    assert (fault.origin.file, fault.origin.line) == (fault.file, fault.line)


def test_an_installed_package_is_the_users_if_it_was_started_or_built_from_the_project(tmp_path, monkeypatch):
    packages, project = tmp_path / "site-packages", tmp_path / "my project"
    for name, source in (("mine", project), ("theirs", tmp_path / "elsewhere")):
        (about := packages / f"{name}-1.dist-info").mkdir(parents=True)
        (about / "direct_url.json").write_text(json.dumps({"url": source.as_uri(), "dir_info": {}}))
        (about / "RECORD").write_text(f"{name}/train.py,,\n")
    monkeypatch.setattr(sys, "orig_argv", ["python", "-m", "started.train", "-m", "theirs"])
    monkeypatch.setattr(sys, "argv", ["train.py", "-m", "theirs"])
    found = [own_packages.is_own(str(packages / name / "train.py"), project) for name in ("mine", "started", "theirs")]
    assert found == [True, True, False]
