"""One fault does not hide the next, and a setting does what it says."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import stepwatch
from support.watching import classification, fit, is_finite, loader_of, network


def with_nan(sample):
    features, labels = classification()
    features[sample] = torch.nan
    return loader_of(features, labels)


def evaluate(model, batches):
    model.eval()
    with torch.no_grad():
        for x, _ in batches:
            model(x)
    model.train()


def blamed(watched):
    return [(incident.phase, incident.samples) for incident in watched.incidents]


@pytest.mark.parametrize("trains_on", [False, True])
def test_a_nan_in_evaluation_is_reported_after_a_rollback(watch, trains_on):
    def train():
        model = nn.Sequential(nn.BatchNorm1d(6), network())
        checkpoint = copy.deepcopy(model.state_dict())
        fit(model, with_nan(90))
        evaluate(model, with_nan(10))
        model.load_state_dict(checkpoint)
        if trains_on:
            fit(model, loader_of(*classification()))
        evaluate(model, with_nan(33))

    assert blamed(watch(train)) == [("train", [90]), ("eval", [33])]


def test_an_update_that_ruins_the_weights_is_reported_after_a_rollback(watch):
    def train():
        model = nn.Sequential(nn.BatchNorm1d(6), network())
        checkpoint = copy.deepcopy(model.state_dict())
        fit(model, with_nan(90))
        model.load_state_dict(checkpoint)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        fit(model, loader_of(*classification()), optimizer=optimizer)
        optimizer.param_groups[0]["lr"] = torch.nan
        fit(model, loader_of(*classification(8)), optimizer=optimizer)

    assert [incident.rule for incident in watch(train).incidents] == ["nonfinite-input", "nonfinite-state"]


def test_a_nan_in_evaluation_is_reported_after_a_training_batch_that_was_skipped(watch):
    def train():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in with_nan(20):
            if (loss := F.cross_entropy(model(x), y)).isfinite():
                fit(lambda _: loss, [(x, y)], lambda loss, _: loss, optimizer=optimizer)
        evaluate(model, with_nan(33))

    assert blamed(watch(train)) == [("eval", [33])]


def test_a_range_is_enforced_for_a_second_loader_and_for_any_field(watch):
    def train():
        model, many = network(), [torch.rand(96) for _ in range(40)]
        second, many[39][70] = torch.rand(96, 6), -2
        second[42, 1] = 7
        for (x, y, *_), (u,) in zip(loader_of(*classification(), *many), loader_of(second), strict=True):
            F.cross_entropy(model(x + u), y).backward()

    watched = watch(train, valid={"loader2.0": (0, 1), "41": (0, 1)})
    assert [(incident.summary.partition(",")[0], incident.samples) for incident in watched.incidents] == [
        ("batch field loader2.0 holds 7", [42]),
        ("batch field 41 holds -2", [70]),
    ]


@pytest.mark.parametrize("policy", ["stop", "skip"])
def test_a_rule_that_is_off_neither_stops_nor_skips(watch, monkeypatch, policy):
    monkeypatch.setenv("STEPWATCH_RULES", "nonfinite-input=off")
    watched = watch(lambda: fit(network(), with_nan(20)), on_fault=policy)
    assert (is_finite(watched.result), watched.incidents, len(watched.steps())) == (False, [], 12)


def test_a_bad_index_whose_rule_is_off_still_raises_and_points_at_no_incident(watch, monkeypatch):
    monkeypatch.setenv("STEPWATCH_RULES", "index-out-of-range=off")
    features, labels = classification()
    labels[20] = 9
    watched = watch(lambda: fit(network(), loader_of(features, labels)), on_fault="skip", raises=RuntimeError)
    assert "target 9 is outside 0..3" in str(watched.error)
    assert ("stepwatch show" in str(watched.error), watched.incidents) == (False, [])


@pytest.mark.parametrize(("step", "epoch"), [(1, 1), (3, 1), (4, 2)])
@pytest.mark.parametrize("is_early", [True, False])
def test_an_alert_has_the_batch_in_hand_before_and_after_the_models_call(watch, step, epoch, is_early):
    def train(run):
        model, loader = network(), loader_of(*classification(24))
        for number, batch in enumerate((batch for _ in range(2) for batch in loader), 1):
            if number == step and is_early:
                run.alert("an odd batch")
            fit(model, [batch])
            if number == step and not is_early:
                run.alert("an odd batch")

    (alert,) = (incident for incident in watch(train).incidents if incident.rule == "alert")
    first = (step - 1) % 3 * 8
    assert (alert.step, alert.epoch, alert.phase) == (step, epoch, "train")
    assert stepwatch.load_snapshot(alert.snapshot).indices == [*range(first, first + 8)]


def test_an_error_that_may_have_nothing_to_do_with_an_earlier_nan_is_not_said_to_follow_from_it(watch, tmp_path):
    def train():
        features, labels = classification()
        features[10] = torch.nan
        fit(network(), loader_of(features, labels))
        (tmp_path / "missing").read_text()

    _, crash = watch(train, raises=FileNotFoundError).incidents
    assert crash.fix.startswith("fix the earlier fault first, and see whether this error stays")


def test_a_prediction_with_gradients_after_the_training_is_an_evaluation(watch):
    def train():
        features, labels = classification()
        model = fit(network(), loader_of(features, labels))
        features[10] = torch.nan
        model(features).sum().item()

    watched = watch(train)
    assert (watched.fault.phase, "the model's output holds NaN" in watched.text) == ("eval", True)


def test_alerts_from_one_line_are_bounded(watch):
    def train(run):
        for step, batch in enumerate(loader_of(*classification(400), batch_size=4)):
            fit(network(), [batch])
            for text in (f"the loss is {step / 7}", "the disk is full"):
                run.alert(text)
            run.alert(f"cannot read {'x' * step}.png")

    counts = [incident.occurrences for incident in watch(train).incidents if incident.rule == "alert"]
    assert sorted(counts) == [1] * 7 + [93, 100, 100]


def test_an_evaluation_set_that_is_built_anew_keeps_its_baseline(watch):
    def train():
        model, others = network(), []
        for _ in range(3):
            fit(model, loader_of(*classification(16)))
            for _ in ("clean", "noisy"):
                others.append(torch.utils.data.TensorDataset(torch.zeros(1)))
                evaluate(model, loader_of(*classification(8)))

    watched = watch(train)
    steps = [step for _, block in watched.client.all_steps(watched.run.id) for step in block if step.phase == "eval"]
    feeds = [step.feed for step in sorted(steps, key=lambda step: step.sequence)]
    assert feeds == feeds[:2] * 3
    assert feeds[0] != feeds[1]


@pytest.mark.parametrize("error", [IndexError, OSError])
def test_bad_data_is_not_put_down_to_an_earlier_nan(watch, error):
    features, labels = classification()
    features[10], labels[50] = torch.nan, 9

    class Files(TensorDataset):
        def __getitem__(self, index):
            if index == 50 and error is OSError:
                raise OSError("the file is cut short")
            return super().__getitem__(index)

    first, second = watch(lambda: fit(network(), DataLoader(Files(features, labels), 8)), raises=error).incidents
    assert (first.samples, second.samples, second.caused_by) == ([10], [50], None)
    assert "earlier" not in second.fix


def test_clients_that_each_load_the_weights_have_their_own_baselines(watch):
    def train():
        model = network()
        optimizer, start = torch.optim.SGD(model.parameters(), 0.05), copy.deepcopy(model.state_dict())
        for client in range(4):
            model.load_state_dict(start)
            features, labels = torch.randn(320, 6), torch.arange(320) % 2 + client % 2 * 2
            for _ in range(5):
                fit(model, loader_of(features, labels, batch_size=16), optimizer=optimizer)

    watched = watch(train)
    assert watched.incidents == []
    assert len({step.feed for step in watched.steps()}) == 4


def test_infinite_weights_with_a_finite_loss_are_not_a_second_fault(watch):
    def train():
        model, (features, labels) = network(), classification()

        def with_an_infinite_gradient(_, inputs, output):
            if inputs[0][0, 0] == features[16, 0]:
                return output + (model[0].bias[0] - model[0].bias[0].detach()).sqrt()
            return None

        model[0].register_forward_hook(with_an_infinite_gradient)
        return fit(model, loader_of(features, labels))

    watched = watch(train)
    assert watched.result[0].bias.isinf().any() and watched.steps()[-1].loss < 10
    assert [incident.rule for incident in watched.incidents] == ["nonfinite-gradient"]


def test_an_error_after_a_target_networks_call_is_in_training(watch):
    def train():
        model, target = network(), network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(1, 9):
            states = torch.randn(8, 6)
            with torch.no_grad():
                values = target(states)
            chosen = F.one_hot(torch.full((8,), 4 if step == 6 else 0), 4)
            (chosen * (model(states) - values)).square().mean().backward()
            optimizer.step()

    fault = watch(train, raises=RuntimeError).fault
    assert (fault.phase, fault.step) == ("train", 6)


def test_a_state_that_this_step_has_spoilt_is_not_said_to_have_been_bad_before(watch):
    class Leaky(nn.Linear):
        def forward(self, x):
            self.charge = self.charge.detach() / 2 + super().forward(x).repeat(1, 4096)
            return self.charge[:, :4]

    def train():
        model = Leaky(6, 4)
        model.register_buffer("charge", torch.zeros(8, 4 * 4096))
        features = torch.rand(32, 6)
        features[20] = torch.nan
        fit(model, loader_of(features, torch.arange(32) % 4))

    fault = watch(train).fault
    assert (fault.rule, fault.samples) == ("nonfinite-input", [20])


@pytest.mark.parametrize("guilty", [3, 29])
def test_a_metric_that_raises_on_an_evaluations_nan_follows_from_that_fault(watch, guilty):
    def train():
        model, (x, y) = fit(network(), loader_of(*classification())).eval(), classification(32)
        x[guilty, 0] = torch.nan
        with torch.no_grad():
            scores = [model(inputs).numpy() for inputs, _ in loader_of(x, y)]
        if any((each != each).any() for each in scores):
            raise ValueError("Input contains NaN.")

    crash, first = sorted(watch(train, raises=ValueError).incidents, key=lambda each: each.rule)
    assert (first.samples, crash.rule, crash.caused_by, crash.suspects) == ([guilty], "crash", first.id, [])
