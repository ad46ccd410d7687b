"""Under the default `on_fault`: where the last weights without NaN are, and which checkpoints are ruined."""

import io
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from stepwatch import StepwatchError
from stepwatch.probe.snapshot.state_dicts import write_state_dicts
from support import trainers
from support.watching import classification, fit, loader_of, network, same_weights


def tied():
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6))
    model[2].weight = model[0].weight
    model.register_buffer("cache", torch.ones(2), persistent=False)
    return model


def epochs_with_a_nan_in_the_third(model, after_epoch):
    features, labels = classification(16)
    for epoch in range(1, 5):
        features[3, 0] = torch.nan if epoch == 3 else 0
        fit(model, loader_of(features, labels))
        after_epoch(epoch)


def test_the_weights_from_before_the_harm_become_an_ordinary_state_dict(watch, workspace):
    model, good, restored = tied(), tied(), tied()
    watched = watch(
        lambda: epochs_with_a_nan_in_the_third(model, lambda e: e == 2 and good.load_state_dict(model.state_dict()))
    )
    short = watched.fault.id[:8]
    assert f"to save them: stepwatch weights {short}" in watched.text
    assert workspace.stepwatch("weights", watched.fault.snapshot).stdout == f"weights-{short}.pt\n"
    restored.load_state_dict(torch.load(path := workspace.folder / f"weights-{short}.pt"))
    assert all(map(torch.equal, restored.parameters(), good.parameters()))
    assert torch.equal(restored[1].running_mean, good[1].running_mean)
    with pytest.raises(StepwatchError, match="exists already"):
        write_state_dicts(Path(watched.fault.snapshot), path)


def test_each_checkpoint_is_judged_by_what_it_holds(watch, tmp_path, capsys):
    model, best = network(), network()
    for each in (model, best):
        each.forbidden = nn.Parameter(torch.tensor([0, -torch.inf]), requires_grad=False)

    def save(epoch):
        torch.save({"epoch": epoch, "model": model.state_dict()}, tmp_path / "partial")
        (tmp_path / "partial").replace(tmp_path / "last.pt")
        safetensors.torch.save_file(model.state_dict(), tmp_path / f"{epoch}.safetensors")
        torch.save({"predictions": model(torch.ones(1, 6))}, tmp_path / "predictions.pt")
        torch.save(model.state_dict(), io.BytesIO())
        if epoch == 2:
            best.load_state_dict(model.state_dict())

    watched = watch(lambda: epochs_with_a_nan_in_the_third(model, save))
    weights = watched.fault.weights
    assert [Path(path).name for path in weights.ruined_checkpoints] == ["3.safetensors", "last.pt", "4.safetensors"]
    assert (Path(weights.last_checkpoint).name, weights.last_checkpoint_step) == ("2.safetensors", 4)
    model.load_state_dict(safetensors.torch.load_file(weights.last_checkpoint))
    assert same_weights(model, best)
    assert capsys.readouterr().err.count("has saved a checkpoint with NaN") == 1


def test_no_file_is_offered_that_was_rewritten_or_holds_only_a_losss_weights(watch, tmp_path):
    def save(epoch):
        torch.save(model.state_dict(), tmp_path / f"{epoch}.pt")
        torch.save(nn.CrossEntropyLoss(torch.ones(4)).state_dict(), tmp_path / "criterion.pt")
        if epoch == 3:
            shutil.copyfile(tmp_path / "3.pt", tmp_path / "2.pt")

    model = network()
    assert watch(lambda: epochs_with_a_nan_in_the_third(model, save)).fault.weights.last_checkpoint.endswith("1.pt")


@pytest.mark.parametrize("saved", [lambda model: model, nn.Module.state_dict], ids=["module", "state dict"])
def test_a_checkpoint_with_infinite_statistics_is_ruined(watch, tmp_path, saved):
    def train():
        model, (features, labels) = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 4)), classification(16)
        for epoch in (1, 2):
            torch.save(saved(fit(model, loader_of(features, labels))), tmp_path / f"{epoch}.pt")
            features[3, 0] = 1e23

    weights = watch(train).fault.weights
    assert (weights.last_checkpoint, weights.ruined_checkpoints) == (str(tmp_path / "1.pt"), [str(tmp_path / "2.pt")])


@pytest.mark.parametrize("evaluates", [False, True])
def test_a_nan_that_is_loaded_after_the_training_is_one_fault_and_not_the_updates(watch, evaluates):
    def train():
        model = network()
        optimizer = torch.optim.Adam(model.parameters())
        fit(model, loader_of(*classification(16)), optimizer=optimizer)
        model.load_state_dict({name: tensor * torch.nan for name, tensor in model.state_dict().items()})
        with torch.no_grad():
            for x, _ in loader_of(*classification(8)) if evaluates else ():
                model.eval()(x)
        return model, optimizer

    (fault,) = watch(train).incidents
    assert (fault.rule, fault.op == "Adam.step") == ("nonfinite-state", False)
    assert evaluates or fault.source.startswith("model.load_state_dict(")


def test_a_trainers_overwritten_checkpoint_is_not_offered(watch, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    job = trainers.Job(tmp_path)
    module = trainers.lightning_module(lightning, job)
    module.on_train_epoch_start = lambda: module.current_epoch and job.training[0][5].fill_(torch.nan)
    trainer = lightning.Trainer(
        max_epochs=2, default_root_dir=tmp_path, logger=False, enable_progress_bar=False, accelerator="cpu"
    )
    weights = watch(lambda: trainer.fit(module, *job.loaders())).fault.weights
    assert weights.ruined_checkpoints == [str(path) for path in tmp_path.glob("checkpoints/*")] != []
    assert (weights.last_checkpoint, weights.in_snapshot) == (None, True)


def test_weights_that_the_script_has_spoilt_by_hand_are_not_offered_as_good(watch):
    def train():
        model, (features, labels) = network(), classification(8)
        model.log_std = nn.Parameter(torch.zeros(1))
        fit(model, loader_of(features, labels))
        model.log_std.data = torch.full((1,), torch.nan)
        features[3] = torch.nan
        fit(model, loader_of(features, labels))

    watched = watch(train)
    assert "last weights without NaN" not in watched.text
    assert "as they were found" in watched.text
