"""on_fault = stop and skip."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stepwatch import TrainingStopped
from support.watching import classification, fit, is_finite, loader_of, network, same_weights

BAD = [13, 140, 301]


def with_batch_norm():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4))


def poisoned(kind):
    torch.manual_seed(0)
    features, labels = classification(400)
    clean = features.clone(), labels.clone()
    if kind == "nan":
        features[BAD] = torch.nan
    else:
        labels[BAD] = 255
    return (features, labels), clean


def test_stop_raises_before_the_weights_are_harmed(watch):
    model, (data, _) = network(), poisoned("nan")
    watched = watch(lambda: fit(model, loader_of(*data)), on_fault="stop", raises=TrainingStopped)
    assert is_finite(model)
    assert watched.fault.samples == [13]
    assert watched.fault.id[:8] in str(watched.error)


def test_stop_comes_before_a_hand_written_update(watch):
    model, (data, _) = network(), poisoned("nan")

    def train():
        for x, y in loader_of(*data):
            F.cross_entropy(model(x), y).backward()
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
                parameter.grad = None

    watch(train, on_fault="stop", raises=TrainingStopped)
    assert is_finite(model)


@pytest.mark.parametrize("row", [2, 29])
def test_an_optimizer_that_only_clears_the_gradients_does_not_hide_the_cause(watch, row):
    def train():
        optimizer = torch.optim.SGD((model := network()).parameters())
        for x, y in loader_of(features, labels):
            optimizer.zero_grad()
            F.cross_entropy(model(x.log()), y).backward()
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad

    features, labels = torch.ones(64, 6), torch.arange(64) % 4
    features[row] = -1
    fault = watch(train).fault
    assert (fault.rule, fault.op, fault.samples) == ("nonfinite-forward", "log", [row])


@pytest.mark.parametrize("kind", ["nan", "label"])
def test_the_very_first_batch_is_skipped_before_the_optimizer_has_been_called(watch, kind):
    data, clean = poisoned(kind)

    def train(batches):
        torch.manual_seed(1)
        optimizer = torch.optim.AdamW((model := network()).parameters(), 0.02)
        for x, y in batches:
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    watched = watch(lambda: train(loader_of(*(field[8:64] for field in data))), on_fault="skip")
    assert same_weights(watched.result, train(loader_of(*(field[16:64] for field in clean))))
    assert (watched.fault.step, watched.fault.samples) == (1, [5])


@pytest.mark.parametrize("kind", ["nan", "label"])
def test_skip_trains_exactly_as_if_the_bad_batches_were_not_there(watch, kind):
    data, (features, labels) = poisoned(kind)

    def train(batches):
        model = with_batch_norm()
        return fit(model, batches, epochs=6, optimizer=torch.optim.AdamW(model.parameters(), 0.02))

    watched = watch(lambda: train(loader_of(*data)), on_fault="skip")
    skipped, bad_batches = watched.result, {sample // 8 for sample in BAD}
    without = train([batch for number, batch in enumerate(loader_of(*data)) if number not in bad_batches])
    skipped[1].num_batches_tracked.copy_(without[1].num_batches_tracked)
    assert same_weights(skipped, without)
    assert (skipped.eval()(features).argmax(1) == labels).float().mean() > 0.9
    assert (watched.fault.skipped_samples, watched.fault.occurrences) == (BAD, 18)


class Momentum(torch.optim.Optimizer):
    """As a beginner writes one: it expects every parameter to have a gradient."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["speed"] = 0.5 * state.get("speed", 0) + parameter.grad
            parameter.mul_(0.999).sub_(self.param_groups[0]["lr"] * state["speed"])


@pytest.mark.parametrize("policy", ["skip", "recover"])
def test_an_optimizer_that_needs_every_gradient_does_not_run_for_a_skipped_batch(watch, policy):
    data, _ = poisoned("nan")

    def train(batches):
        model = with_batch_norm()
        optimizer = Momentum(model.parameters())
        # It keeps a reference of its own to the step.
        torch.optim.lr_scheduler.StepLR(optimizer, 10)
        return fit(model, batches, epochs=1, optimizer=optimizer)

    skipped = watch(lambda: train(loader_of(*data)), on_fault=policy).result
    without = train([(x, y) for x, y in loader_of(*data) if x.isfinite().all()])
    skipped[1].num_batches_tracked.copy_(without[1].num_batches_tracked)
    assert same_weights(skipped, without)


def test_a_script_may_read_its_gradients_between_the_steps_of_two_optimizers(watch):
    def train(batches):
        torch.manual_seed(1)
        model = network()
        first, second = (torch.optim.AdamW(layer.parameters(), 0.02) for layer in model[::2])
        for x, y in batches:
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            first.step()
            model[2].weight.grad.mul_(2)
            second.step()
            assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
        return model

    data, _ = poisoned("nan")
    skipped = watch(lambda: train(loader_of(*data)), on_fault="skip").result
    assert same_weights(skipped, train([(x, y) for x, y in loader_of(*data) if x.isfinite().all()]))


def test_a_bad_id_is_skipped_where_a_frozen_model_meets_it_first(watch):
    def train():
        ids, reference, policy = torch.randint(9, (48, 3)), nn.Embedding(9, 2), nn.Embedding(9, 2)
        ids[29, 1], optimizer = 9, torch.optim.SGD(policy.parameters(), 0.1)
        for (batch,) in loader_of(ids):
            with torch.no_grad():
                target = reference(batch)
            optimizer.zero_grad()
            F.mse_loss(policy(batch), target).backward()
            optimizer.step()

    assert watch(train, on_fault="skip").fault.skipped_samples == [29]


def test_a_bad_id_in_a_batch_that_is_only_scored_raises_as_it_does_unwatched(watch):
    def train():
        ids, model, caught = torch.randint(9, (48, 3)), nn.Embedding(9, 2), []
        ids[29, 1], optimizer = 9, torch.optim.SGD(model.parameters(), 0.1)
        for number, (batch,) in enumerate(loader_of(ids)):
            try:
                with torch.set_grad_enabled(number != 3):
                    loss = model(batch).mean()
            except IndexError:
                caught.append(number)
                continue
            loss.backward()
            optimizer.step()
        return caught

    assert watch(train, on_fault="skip").result == [3]


def test_giving_up_says_so_where_the_nan_lives_on_in_a_hidden_state(watch):
    def train():
        cell, hidden, (features, _) = nn.GRUCell(6, 4), torch.zeros(8, 4), classification(160)
        features[20, 0], optimizer = math.nan, torch.optim.SGD(cell.parameters(), 0.1)
        for (x,) in loader_of(features):
            optimizer.zero_grad()
            (hidden := cell(x, hidden.detach())).sum().backward()
            optimizer.step()

    assert "made before this step" in str(watch(train, on_fault="skip", raises=TrainingStopped).error)


def test_skip_under_a_grad_scaler_restores_the_buffers(watch):
    def train():
        model, scaler = with_batch_norm(), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in loader_of(*poisoned("nan")[0]):
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
        return model

    watched = watch(train, on_fault="skip")
    assert is_finite(watched.result)
    assert watched.fault.skipped_samples == BAD


def test_skip_gives_up_after_too_many_in_a_row(watch, monkeypatch):
    monkeypatch.setenv("STEPWATCH_MAX_SKIPS_IN_A_ROW", "3")
    model, (features, labels) = network(), classification()
    features[16:] = torch.nan
    watched = watch(lambda: fit(model, loader_of(features, labels)), on_fault="skip", raises=TrainingStopped)
    assert "after 3 skipped updates in a row" in str(watched.error)
    assert (is_finite(model), watched.run.step) == (True, 6)


def test_skip_leaves_a_deliberate_probe_before_the_training_alone(watch):
    def train():
        table = nn.Embedding(3, 2)
        with pytest.raises(IndexError):
            table(torch.tensor([3]))
        fit(network(), loader_of(*classification()))

    assert watch(train, on_fault="skip").incidents == []


def test_a_nan_in_the_first_accumulation_is_blamed_on_its_own_batch(watch):
    def train():
        features, labels = classification()
        features[9, 0] = math.nan
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for number, (x, y) in enumerate(loader_of(features, labels), 1):
            F.cross_entropy(model(x), y).backward()
            if number % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
        return model

    watched = watch(train, on_fault="skip")
    assert (watched.fault.step, watched.fault.skipped_samples, is_finite(watched.result)) == (2, [9], True)


def test_skip_saves_the_running_statistics_from_a_batch_that_the_script_passes_over(watch):
    def train():
        features, labels = classification()
        features[29, 0] = math.nan
        model = with_batch_norm()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for x, y in loader_of(features, labels):
            loss = F.cross_entropy(model(x), y)
            if loss.isfinite():
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        return model

    watched = watch(train, on_fault="skip")
    assert (watched.fault.skipped_samples, is_finite(watched.result)) == ([29], True)


@pytest.mark.parametrize("on_fault", ["report", "skip"])
def test_clipping_that_refuses_a_nan_from_an_earlier_batch_of_the_accumulation(watch, on_fault):
    def train():
        model, (features, labels) = network(), classification()
        features[37] = torch.nan
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, (x, y) in enumerate(loader_of(features, labels), 1):
            F.cross_entropy(model(x), y).backward()
            if step % 4 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
                optimizer.step()
                optimizer.zero_grad()
        return model

    watched = watch(train, on_fault=on_fault, raises=RuntimeError if on_fault == "report" else None)
    assert (watched.fault.rule, watched.fault.samples) == ("nonfinite-input", [37])
    assert on_fault == "report" or is_finite(watched.result)


def test_clipping_still_raises_where_no_update_is_dropped(watch):
    def train():
        model, (features, labels) = network(), classification(8)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        fit(model, [(features, labels)], optimizer=optimizer)
        F.cross_entropy(model(features), labels).backward()
        model[0].bias.grad.numpy()[0] = torch.nan
        nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)

    assert "non-finite" in str(watch(train, on_fault="skip", raises=RuntimeError).error)


def test_training_that_goes_on_in_eval_mode_and_sums_its_losses_is_still_skipped(watch):
    def train():
        model, (features, labels) = network(), classification(64)
        batches, optimizer, total = loader_of(features, labels), torch.optim.SGD(model.parameters(), 0.01), 0
        fit(model, batches, optimizer=optimizer).eval()
        labels[10] = 9
        for number, (x, y) in enumerate(batches, 1):
            total = total + F.cross_entropy(model(x), y)
            if number % 4 == 0:
                total.backward()
                optimizer.step()
                optimizer.zero_grad()
                total = 0

    fault = watch(train, on_fault="skip").fault
    assert (fault.phase, fault.epoch, fault.samples) == ("train", 2, [10])


def twice_for_each_batch(model, optimizer, x, y, step):
    """As adversarial training does."""
    for _ in range(2):
        F.cross_entropy(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()


def once_more_for_the_log(model, optimizer, x, y, step):
    fit(model, [(x, y)], optimizer=optimizer)
    with torch.no_grad():
        model(x)


def accumulating(model, optimizer, x, y, step):
    F.cross_entropy(model(x), y).backward()
    if step % 4 == 3:
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("train_on", [twice_for_each_batch, once_more_for_the_log, accumulating])
def test_buffers_that_bad_data_reaches_again_after_the_decision_to_skip(watch, train_on):
    model, (features, labels) = nn.Sequential(nn.BatchNorm1d(6), network()), classification()
    features[[33, 45]] = torch.nan

    def train():
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, (x, y) in enumerate(loader_of(features, labels)):
            train_on(model, optimizer, x, y, step)

    assert watch(train, on_fault="skip").fault.samples == [33]
    assert is_finite(model)


@pytest.mark.parametrize(("on_fault", "is_saved"), [("skip", False), ("recover", True)])
def test_a_large_buffer_that_a_skipped_batch_has_spoilt(watch, on_fault, is_saved):
    class WithABank(nn.Linear):
        def forward(self, x):
            self.bank[:6] += x.mean(0)
            return super().forward(x)

    model, (features, labels) = WithABank(6, 4), classification(400)
    model.register_buffer("bank", torch.zeros(70_000))
    features[333] = torch.nan
    watched = watch(lambda: fit(model, loader_of(features, labels)), on_fault=on_fault)
    assert "there is NaN in buffer bank too" in watched.text
    assert (watched.fault.samples, is_finite(model)) == ([333], is_saved)
