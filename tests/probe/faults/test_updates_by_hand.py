"""`skip`, `recover` and `exclude` in a loop with no torch optimizer."""

import math

import pytest
import torch
from torch.nn import functional as F

from stepwatch import StepwatchError, TrainingStopped
from support.regression import readings, regressor
from support.watching import classification, fit, is_finite, loader_of, network, same_weights


def descend(model, batches, loss_of=F.cross_entropy, epochs=1, rate=lambda step: 0.02):
    for step, (x, y) in enumerate((batch for _ in range(epochs) for batch in batches), 1):
        loss_of(model(x), y).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= rate(step) * parameter.grad
                parameter.grad = None
    return model


def classify(batches):
    torch.manual_seed(1)
    return descend(network(), batches, lambda scores, y: F.cross_entropy(scores.abs().sqrt() + scores, y))


@pytest.mark.parametrize(("field", "value", "sample"), [(0, math.nan, 2), (0, math.nan, 29), (1, 255, 29)])
def test_skip_trains_as_if_the_bad_batch_were_not_there(watch, field, value, sample):
    data = classification()
    data[field][sample] = value
    watched = watch(lambda: classify(loader_of(*data)), on_fault="skip")
    others = [batch for number, batch in enumerate(loader_of(*data)) if number != sample // 8]
    assert same_weights(watched.result, classify(others))
    assert watched.fault.skipped_samples == [sample]


def test_a_loop_with_no_module_is_saved_too(watch):
    x = torch.rand(64, 6) + 1
    x[29] = -1

    def train():
        weights = torch.ones(6, requires_grad=True)
        for (batch,) in loader_of(x):
            (batch @ weights).sqrt().mean().backward()
            weights.data -= 0.01 * weights.grad
            weights.grad.zero_()
        return weights

    watched = watch(train, on_fault="skip")
    assert watched.result.isfinite().all()
    assert (watched.fault.rule, watched.fault.skipped_samples) == ("nonfinite-forward", [29])


def test_an_optimizer_that_has_not_been_called_yet_does_not_decay_its_weights_in_a_skipped_step(watch):
    def train():
        optimizer = torch.optim.AdamW([weights], 0.1, weight_decay=0.5)
        for (batch,) in loader_of(torch.full((8, 6), math.nan)):
            (batch @ weights).mean().backward()
            optimizer.step()

    weights = torch.ones(6, requires_grad=True)
    watch(train, on_fault="skip")
    assert weights.tolist() == [1] * 6


def test_a_hand_written_loss_scaler_still_sees_its_overflows(watch):
    def has_overflowed(model):
        return not all(each.grad.isfinite().all() for each in model.parameters())

    def train():
        model, scale = regressor(), 2.0**20
        for x, y in loader_of(*readings(96)):
            model.zero_grad()
            (scale * F.mse_loss(model(x).half().float(), y)).backward()
            scale /= 2 if has_overflowed(model) else 1
        return scale

    watched = watch(train, on_fault="recover")
    assert watched.result == train() < 2**20 and watched.incidents == []


@pytest.mark.parametrize(("bad_batches", "raises"), [(slice(1, None, 2), None), (slice(1, None), TrainingStopped)])
def test_only_skips_in_a_row_end_the_run(watch, monkeypatch, bad_batches, raises):
    monkeypatch.setenv("STEPWATCH_MAX_SKIPS_IN_A_ROW", "3")
    (x, y), model = classification(), network()
    x.view(12, 8, 6)[bad_batches, 0] = math.nan
    watch(lambda: descend(model, loader_of(x, y)), on_fault="skip", raises=raises)
    assert is_finite(model)


def test_recover_drops_a_spike_and_leaves_its_sample_out(watch):
    x, y = (part[:640] for part in readings())
    y[403] = -9999
    watched = watch(lambda: descend(regressor(), loader_of(x, y), F.mse_loss, epochs=2), on_fault="recover")
    (spike,) = watched.incidents
    assert (spike.samples, spike.occurrences) == ([403], 1)
    assert [(action.step, action.kind) for action in spike.actions] == [(51, "dropped")]
    assert F.mse_loss(watched.result(x[:400]), y[:400]) < 1


def test_recover_claims_no_rollback(watch):
    def train():
        return descend(regressor(norm=True), loader_of(*readings()), F.mse_loss, rate=lambda at: 1e30 * (at == 30))

    watched = watch(train, on_fault="recover", raises=TrainingStopped)
    assert "rolled back" not in [action.kind for incident in watched.incidents for action in incident.actions]


def test_recover_leaves_a_healthy_run_as_it_is(watch):
    batches = loader_of(*classification(400))
    watched = watch(lambda: classify(batches), on_fault="recover")
    assert same_weights(watched.result, classify(batches)) and watched.incidents == []


def test_a_list_that_does_not_fit_is_refused_before_any_update(watch):
    model = network()
    before = model[0].weight.clone()
    watched = watch(lambda: descend(model, loader_of(*classification())), exclude=[500], raises=StepwatchError)
    assert "another dataset" in str(watched.error) and torch.equal(model[0].weight, before)


def test_a_loop_that_repairs_its_own_gradients_is_left_as_it_is(watch):
    def train():
        model = regressor()
        for batch, targets in loader_of(x, y):
            model.zero_grad()
            (model(batch) - targets).square().nanmean().backward()
            for parameter in model.parameters():
                parameter.data -= 0.02 * parameter.grad.nan_to_num()
        return model

    x, y = readings(96)
    y[::17] = math.nan
    watched = watch(train, on_fault="recover")
    assert same_weights(watched.result, train()) and watched.incidents == []


def test_no_skip_is_claimed_for_gradients_that_are_divided_by_their_norm(watch, capsys):
    def train():
        for batch, labels in loader_of(x, y):
            model.zero_grad()
            F.cross_entropy(model(batch), labels).backward()
            for parameter in model.parameters():
                parameter.data -= 0.02 * parameter.grad / parameter.grad.norm()

    (x, y), model = classification(), network()
    x[29] = math.nan
    assert watch(train, on_fault="skip").fault.skipped_samples == []
    assert "cannot drop this update" in capsys.readouterr().err


def test_no_skip_is_claimed_in_a_later_stage_that_does_without_the_optimizer(watch):
    def train():
        optimizer = torch.optim.SGD((first := network()).parameters())
        fit(first, loader_of(*classification()), optimizer=optimizer)
        descend(regressor(), loader_of(x, y), F.mse_loss)

    x, y = readings(96)
    y[29] = math.nan
    fault = watch(train, on_fault="skip").fault
    assert (fault.samples, fault.skipped_samples) == ([29], [])


def test_a_weight_that_is_updated_by_hand_beside_an_optimizer_is_kept_from_the_nan_too(watch):
    def train():
        optimizer = torch.optim.SGD((model := network()).parameters())
        for batch, labels in loader_of(x, y):
            optimizer.zero_grad()
            F.mse_loss(model(batch), centres[labels]).backward()
            optimizer.step()
            centres.data -= 0.5 * centres.grad
            centres.grad.zero_()

    (x, y), centres = classification(), torch.zeros(4, 4, requires_grad=True)
    x[29] = math.nan
    assert watch(train, on_fault="skip").fault.skipped_samples == [29] and centres.isfinite().all()
