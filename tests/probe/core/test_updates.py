"""The count of updates, and each update's own loss and gradient norm."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from support.watching import classification, fit, loader_of, network


def test_under_accumulation_each_update_has_the_numbers_that_the_script_logs(watch):
    features, labels = classification(56)
    logged = []

    def train():
        model, total = network(), 0
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for epoch in range(2):
            labels[33] = 9 if epoch else 0
            for number, (x, y) in enumerate(loader_of(features, labels), 1):
                loss = F.cross_entropy(model(x), y) / 3
                loss.backward()
                total += loss.item()
                if number % 3 == 0 or number == 7:
                    logged.extend([total, nn.utils.clip_grad_norm_(model.parameters(), 1e-3).item()])
                    optimizer.step()
                    optimizer.zero_grad()
                    total = 0

    watched = watch(train, raises=IndexError)
    steps = watched.steps()
    assert [step.update for step in steps] == [1, None, 1, 2, 2, 2, 3, 4, 4, 4, 5, 5]
    ends = [step for step in steps if step.update_loss is not None]
    assert [step.step for step in ends] == [3, 6, 7, 10]
    assert [n for step in ends for n in (step.update_loss, step.update_gradient_norm)] == pytest.approx(logged, 1e-5)
    assert (watched.fault.update, watched.run.update, watched.run.update_loss) == (5, 5, ends[-1].update_loss)
    assert "a script that counts from 0 calls this epoch 1" in watched.text
    assert "step 12 (update 5):" in watched.text


def test_an_update_that_a_scaler_leaves_out_still_counts(watch):
    def train():
        model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=2.0**127)
        optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model[0].weight.clone()
        for x, y in loader_of(*classification(24)):
            optimizer.zero_grad()
            scaler.scale(1e4 * F.cross_entropy(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert torch.equal(before, model[0].weight)

    assert [(step.update, step.update_loss) for step in watch(train).steps()] == [(1, None), (2, None), (3, None)]


def test_updates_that_cannot_be_seen_are_not_counted(watch):
    def train():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in loader_of(*classification(24)):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad

    assert [step.update for step in watch(train).steps()] == [1, None, None]


@pytest.mark.parametrize("epoch", [1, 2])
def test_a_fault_in_a_later_fold_gives_that_models_own_epoch(watch, epoch):
    def train():
        x, y = classification()
        for fold in range(3):
            model = network()
            for number in (1, 2):
                y[0] = 9 if (fold, number) == (2, epoch) else 0
                fit(model, loader_of(x, y, batch_size=4))

    watched = watch(train, raises=IndexError)
    assert (watched.fault.epoch, watched.fault.epochs_before) == (4 + epoch, 4)
    assert f"the latest model's epoch {epoch}," in watched.text and "counts from 0" not in watched.text
