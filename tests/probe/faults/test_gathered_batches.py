"""A loop that calls backward once for several batches, or that skips batches by itself."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from support.regression import readings, regressor
from support.watching import classification, loader_of, network

GROUP = 4


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def running_sum(optimizer, loader, predict, loss_of):
    total = 0
    for number, (x, y) in enumerate(loader, 1):
        total = total + loss_of(predict(x), y)
        if number % GROUP == 0:
            update(optimizer, total)
            total = 0


def list_of_losses(optimizer, loader, predict, loss_of):
    losses = []
    for x, y in loader:
        losses.append(loss_of(predict(x), y))
        if len(losses) == GROUP:
            update(optimizer, torch.stack(losses).mean())
            losses = []


def list_of_outputs(optimizer, loader, predict, loss_of):
    outputs, targets = [], []
    for x, y in loader:
        outputs.append(predict(x))
        targets.append(y)
        if len(outputs) == GROUP:
            update(optimizer, loss_of(torch.cat(outputs), torch.cat(targets)))
            outputs, targets = [], []


LOOPS = pytest.mark.parametrize("loop", [running_sum, list_of_losses, list_of_outputs])


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01)


@LOOPS
@pytest.mark.parametrize("guilty", [9, 33, 49])
def test_a_nan_is_found_at_the_later_backward_pass(watch, loop, guilty):
    model, (x, y) = network(), classification()
    x = x.abs()
    x[guilty, 0] = -1
    fault = watch(lambda: loop(sgd(model), loader_of(x, y), lambda x: model(x.log()), F.cross_entropy)).fault
    assert (fault.op, (fault.samples or fault.suspects)[:1]) == ("log", [guilty])


@LOOPS
def test_so_is_an_infinite_gradient(watch, loop):
    model, (x, y) = nn.Linear(6, 4, bias=False), classification()
    x[33] = 0
    fault = watch(lambda: loop(sgd(model), loader_of(x, y), lambda x: model(x).square().sqrt(), F.cross_entropy)).fault
    assert (fault.rule, fault.step, fault.op, fault.samples) == ("nonfinite-gradient", 5, "sqrt", [33])


@pytest.mark.parametrize("loop", [running_sum, list_of_losses])
def test_so_is_an_outlier(watch, loop):
    model, (x, y) = regressor(), readings()
    y[803] = -9999
    watched = watch(lambda: loop(sgd(model), loader_of(x, y), model, F.mse_loss), on_fault="recover")
    assert [(each.rule, each.samples) for each in watched.incidents] == [("loss-spike", [803])]


def test_an_outlier_that_the_model_never_reads_is_not_blamed_for_another_batchs_leap(watch):
    model, (x, y) = regressor(), readings()
    unused, y[819] = torch.randn(len(x), 1), -9999
    unused[803] = 1e6
    loader = loader_of(torch.cat([x, unused], 1), y)
    watched = watch(lambda: running_sum(sgd(model), loader, lambda x: model(x[:, :-1]), F.mse_loss), on_fault="recover")
    assert [each.samples for each in watched.incidents] == [[819]]


def skip_nan_losses(model, loader):
    optimizer = sgd(model)
    for x, y in loader:
        if (loss := F.cross_entropy(model(x), y)).isfinite():
            update(optimizer, loss)


def test_a_batch_that_the_script_has_skipped_is_not_blamed_for_the_next_fault(watch):
    model, (x, y), weights = network(), classification(), iter([1, 1, 1, 1, torch.nan, 1, 1, 1])
    x[25, 0] = torch.nan

    def train():
        optimizer = sgd(model)
        for inputs, labels in loader_of(x[:64], y[:64]):
            weight = torch.tensor(next(weights))
            if (loss := F.cross_entropy(model(inputs), labels)).isfinite():
                update(optimizer, loss * weight)

    fault = watch(train).fault
    assert (fault.step, fault.samples) == (5, [])


@pytest.mark.parametrize(("every", "is_told"), [(24, True), (96, False)])
def test_a_script_that_skips_many_of_its_batches_is_told_how_many(watch, capsys, every, is_told):
    x, y = classification(2400)
    x[10::every, 0] = torch.nan
    assert watch(lambda: skip_nan_losses(network(), loader_of(x, y))).incidents == []
    assert ("note: at least 20 of the first 60 steps had a NaN" in capsys.readouterr().err) == is_told
