"""What every step sends, and how steps are told apart."""

import collections
import dataclasses
import itertools
import math
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from support.watching import classification, fit, loader_of, network
from support.workspace import wait_for


def test_a_step_carries_what_the_script_itself_computes(watch):
    features, labels = classification(16)
    expected = []

    def train():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.25)
        for x, y in loader_of(features, labels):
            output = model(x)
            loss = F.cross_entropy(output, y)
            optimizer.zero_grad()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
            optimizer.step()
            expected.append((loss.item(), norm.item(), output.detach(), x, y))

    steps = watch(train).steps()
    assert [(step.step, step.epoch, step.learning_rate) for step in steps] == [(1, 1, 0.25), (2, 1, 0.25)]
    for step, (loss, norm, output, x, y) in zip(steps, expected, strict=True):
        assert step.loss == loss
        assert step.gradient_norm == pytest.approx(norm, rel=1e-5)
        for stats, tensor in ((step.fields["0"], x), (step.output, output)):
            assert (stats.min, stats.max) == (tensor.min().item(), tensor.max().item())
            assert (stats.mean, stats.std) == pytest.approx(
                (tensor.mean().item(), tensor.std(correction=0).item()), abs=1e-5
            )
        assert dict(zip(step.labels.values, step.labels.counts, strict=True)) == collections.Counter(y.tolist())
        assert step.memory.host_limit > step.memory.host > 10e6
        assert (step.memory.gpu_allocated is not None) == torch.cuda.is_initialized()
    layers = steps[0].layers
    assert layers["1"].activation.max <= 1
    assert math.hypot(layers["0"].gradient_norm, layers["2"].gradient_norm) == pytest.approx(expected[0][1], rel=1e-5)


def test_time_spent_in_the_loader_is_counted_as_waiting_for_data(watch):
    class Slow(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            time.sleep(0.01)
            return torch.ones(6), 0

    for step in watch(lambda: fit(network(), DataLoader(Slow(), batch_size=2))).steps():
        assert step.seconds >= step.data_seconds >= 0.02


@pytest.mark.parametrize("no_grad", [True, False])
def test_validation_is_told_from_training(watch, no_grad):
    def train():
        model, training, validation = network(), loader_of(*classification(24)), loader_of(*classification(16))
        for _ in range(2):
            fit(model.train(), training)
            with torch.set_grad_enabled(not no_grad):
                for x, y in validation:
                    nn.CrossEntropyLoss()(model.eval()(x), y)

    watched = watch(train)
    assert [(step.step, step.epoch) for step in watched.steps()] == [(1, 1), (2, 1), (3, 1), (4, 2), (5, 2), (6, 2)]
    assert [(step.step, step.epoch) for step in watched.steps("eval")] == [(3, 1), (6, 2)]


def test_a_peek_and_a_pass_for_statistics_are_neither_steps_nor_epochs(watch):
    def train():
        model, loader = network(), loader_of(*classification(24))
        model(next(iter(loader))[0])
        sum(x.mean() for x, _ in loader)
        fit(model, loader)

    assert [(step.step, step.epoch) for step in watch(train).steps()] == [(1, 1), (2, 1), (3, 1)]


def test_two_optimizers_share_one_step(watch):
    def train():
        generator, critic = nn.Linear(2, 6), nn.Linear(6, 1)
        optimizers = [torch.optim.Adam(model.parameters()) for model in (critic, generator)]
        for real, _ in loader_of(*classification(24)):
            for optimizer, sign in zip(optimizers, (1, -1), strict=True):
                optimizer.zero_grad()
                (sign * (critic(generator(torch.randn(8, 2))).mean() - critic(real).mean())).backward()
                optimizer.step()

    steps = watch(train).steps()
    assert [step.step for step in steps] == [1, 2, 3]
    assert all([*step.metrics] == ["loss 2", "loss of Linear#2", "loss of Linear"] for step in steps)


def test_two_loaders_in_step_make_one_step(watch):
    def train():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for (x, y), (extra, _) in zip(loader_of(*classification(24)), loader_of(*classification(24)), strict=True):
            (F.cross_entropy(model(x), y) + model(extra).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert [(step.step, step.epoch) for step in watch(train).steps()] == [(1, 1), (2, 1), (3, 1)]


def test_with_no_loader_and_no_optimizer_a_step_is_a_backward_pass(watch):
    def train():
        weight = torch.zeros(6, requires_grad=True)
        for _ in range(5):
            (torch.randn(8, 6) @ weight - 1).square().mean().backward()
            with torch.no_grad():
                weight -= 0.1 * weight.grad
            weight.grad = None

    steps = watch(train).steps()
    assert [(step.step, step.epoch) for step in steps] == [(number, None) for number in range(1, 6)]
    assert steps[0].loss == 1
    assert all(step.gradient_norm > 0 for step in steps[1:])


@pytest.mark.parametrize("copy", [lambda x: x, torch.clone], ids=["as they are", "copied, as to a device"])
@pytest.mark.parametrize("batches", [3, 12, 80])
@pytest.mark.parametrize(
    "cached",
    [lambda loader: [*loader] * 3, itertools.cycle, lambda loader: [(x.clone(), y.clone()) for x, y in loader] * 3],
    ids=["list", "cycle", "all moved beforehand"],
)
def test_each_batch_that_is_kept_and_used_again_is_a_step(watch, cached, batches, copy):
    def loss_of(output, labels):
        losses.append(F.cross_entropy(output, labels))
        return losses[-1]

    def train():
        kept = itertools.islice(cached(loader_of(*classification(8 * batches))), 3 * batches)
        fit(network(), ((copy(x), y) for x, y in kept), loss_of)

    losses = []
    steps = watch(train).steps()
    assert [(step.step, step.loss) for step in steps] == [(n, loss.item()) for n, loss in enumerate(losses, 1)]
    firsts = [(step.samples[0], 8 * (number % batches)) for number, step in enumerate(steps) if step.samples]
    assert [pair for pair in firsts if pair[0] != pair[1]] == []


def test_one_batch_that_is_fitted_for_long_still_streams(watch):
    assert 20 <= len(watch(lambda: fit(network(), [next(iter(loader_of(*classification(24))))] * 30)).steps()) <= 30


def test_a_scaled_loss_and_its_gradients_are_reported_unscaled(watch):
    def train(scaler):
        torch.manual_seed(0)
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in loader_of(*classification(8)):
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()

    (scaled,) = watch(lambda: train(torch.amp.GradScaler("cpu", init_scale=1024))).steps()
    (plain,) = watch(lambda: train(torch.amp.GradScaler("cpu", enabled=False))).steps()
    assert (scaled.loss_scale, plain.loss_scale) == (1024, None)
    assert (scaled.loss, scaled.gradient_norm) == pytest.approx((plain.loss, plain.gradient_norm))


@dataclasses.dataclass(slots=True)
class Record:
    inputs: dict
    target: np.ndarray
    names: list


def test_fields_are_found_in_nested_batches(watch):
    def collate(rows):
        x = torch.stack(rows)
        return Record({"views": [x, x + 100], "note": None}, np.zeros(len(rows), dtype=np.int64), ["a"] * len(rows))

    def train():
        loader = DataLoader(torch.rand(8, 6), batch_size=8, collate_fn=collate)
        fit(network(), ((batch.inputs["views"][0], torch.from_numpy(batch.target)) for batch in loader))

    (step,) = watch(train).steps()
    assert list(step.fields) == ["inputs.views.0", "inputs.views.1", "target"]
    assert step.fields["inputs.views.1"].min >= 100


def test_labels_ignored_and_out_of_range_are_counted_apart(watch):
    labels = torch.tensor([0, 1, 1, 255, 255, 9, 3, 3])
    criterion = nn.CrossEntropyLoss(ignore_index=255)
    (step,) = watch(lambda: fit(network(), loader_of(torch.rand(8, 6), labels), criterion), raises=IndexError).steps()
    assert (step.labels.values, step.labels.counts) == ([0, 1, 3], [1, 2, 2])
    assert (step.labels.classes, step.labels.ignored, step.labels.out_of_range) == (4, 2, 1)


@pytest.mark.parametrize(
    ("targets", "loss_of", "kind", "total"),
    [
        (torch.rand(8, 4).softmax(1), F.cross_entropy, "soft", 8),
        (torch.randn(8, 4) * 50, F.mse_loss, "regression", 32),
        (torch.randn(8, 4) * 50, lambda output, target: (output - target).abs().mean(), "regression", 32),
        (torch.eye(8, 4), nn.BCEWithLogitsLoss(), "classes", 32),
    ],
)
def test_other_kinds_of_label(watch, targets, loss_of, kind, total):
    (step,) = watch(lambda: fit(network(), loader_of(torch.rand(8, 6), targets), loss_of)).steps()
    assert (step.labels.kind, sum(step.labels.counts)) == (kind, pytest.approx(total))


def test_a_large_vocabulary_is_binned(watch):
    tokens = torch.randint(50_000, (2048,))
    (step,) = watch(
        lambda: fit(nn.Linear(1, 50_000), loader_of(torch.rand(2048, 1)[:300], tokens[:300], batch_size=300))
    ).steps()
    assert len(step.labels.values) <= 256
    assert (sum(step.labels.counts), step.labels.classes) == (300, 50_000)


def test_logged_metrics_arrive_and_a_bad_one_costs_a_line(watch, capsys):
    def train(run):
        fit(network(), loader_of(*classification(8)))
        run.log(dice=0.8, tensor=torch.tensor(2.0), words="many")

    (step,) = watch(train).steps("eval")
    assert step.metrics == {"dice": 0.8, "tensor": 2.0}
    assert "'words' is not a single number" in capsys.readouterr().err


def test_layers_are_sampled_and_not_taken_on_every_step(watch):
    steps = watch(lambda: fit(network(), loader_of(*classification(800), batch_size=1))).steps()
    assert 2 <= sum(bool(step.layers) for step in steps) < len(steps) / 2


@pytest.mark.parametrize("edits", [False, True])
def test_large_batches_from_a_worker_are_measured_as_the_model_gets_them(watch, edits):
    class Corner(nn.Linear):
        def forward(self, x):
            return super().forward((x.zero_() if edits else x)[:, :6])

    wide = torch.zeros(8, 2**20)
    wide[:, -1] = torch.arange(8)
    batches = loader_of(wide, torch.arange(8) % 4, batch_size=2, num_workers=1)
    steps = watch(lambda: fit(Corner(6, 4), batches)).steps()
    assert [step.fields["0"].max for step in steps] == [1, 3, 5, 7]


def test_every_layer_of_a_model_with_many_small_ones_has_its_gradient_norm(watch):
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(30)))
    steps = watch(lambda: fit(model, loader_of(*classification()), epochs=43)).steps()
    later = [step.layers for step in steps[3:] if step.layers]
    assert later and all(layers[str(n)].gradient_norm > 0 for layers in later for n in range(30))


def test_measuring_on_the_training_loader_without_no_grad_is_no_epoch(watch):
    def train():
        model, batches = network(), loader_of(*classification(24))
        for _ in range(3):
            fit(model.train(), batches)
            model.eval()
            for x, _ in batches:
                model(x).argmax(1)

    watched = watch(train)
    assert [(step.epoch, step.step) for step in watched.steps()] == [(1 + n // 3, n + 1) for n in range(9)]
    assert ([step.step for step in watched.steps("eval")], watched.incidents) == ([3, 6, 9], [])


@pytest.mark.parametrize(("bend", "is_recorded"), [(torch.Tensor.mean, True), (torch.sqrt, False)])
@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_loss_modules_validation_loss_is_recorded_unless_training_takes_its_root(
    watch, bend, is_recorded, with_gradients
):
    def train():
        criterion, x, y = nn.MSELoss(), torch.rand(8, 6), torch.rand(8, 4)
        model = fit(network(), loader_of(x.repeat(3, 1), y.repeat(3, 1)), lambda *pair: bend(criterion(*pair))).eval()
        with torch.set_grad_enabled(with_gradients):
            return [criterion(model(x), y).item() for x, y in loader_of(x + 1, y)]

    watched = watch(train)
    assert [step.loss for step in watched.steps("eval")] == (pytest.approx(watched.result) if is_recorded else [None])


def test_an_attack_before_the_first_update_is_part_of_its_step(watch):
    def train():
        optimizer = torch.optim.SGD((model := network()).parameters(), 0.05)
        for x, y in loader_of(*classification(24)):
            for _ in range(10):
                F.cross_entropy(model(x), y).backward()
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

    assert [step.step for step in watch(train).steps()] == [1, 2, 3]


def test_each_hand_written_update_on_one_batch_is_counted(watch):
    def train():
        model, (x, y) = network(), next(iter(loader_of(*classification())))
        for _ in range(20):
            F.cross_entropy(model(x), y).backward()
            for weight in model.parameters():
                weight.data, weight.grad = weight.data - 0.1 * weight.grad, None

    assert watch(train).steps()[-1].step == 20


def test_what_is_logged_in_an_evaluation_with_no_loader_is_kept(watch):
    def train(run):
        model = fit(network(), [classification()])
        with torch.no_grad():
            model(torch.ones(8, 6))
            run.log(score=0.5)
            model(torch.ones(8, 6))
        fit(model, [classification()])

    assert [(step.step, step.metrics) for step in watch(train).steps("eval")] == [(1, {"score": 0.5})]


def test_a_score_is_sent_before_the_next_step_and_after_a_loop_that_was_left(watch, daemon):
    def train(run):
        model = fit(network(), loader_of(*classification(16)))
        with torch.no_grad():
            for number, (x, _) in enumerate(loader_of(*classification(32))):
                if number == 1:
                    break
                model(x)
        run.log(score=0.5)
        (own,) = wait_for(lambda: [each for each in daemon.runs() if each.status == "running"])
        steps = wait_for(lambda: [step for _, steps in daemon.all_steps(own.id) for step in steps if step.metrics])
        return [(step.step, step.metrics) for step in steps]

    assert watch(train).result == [(2, {"score": 0.5})]


def test_a_rollout_that_logs_all_the_time_makes_few_records_and_keeps_its_last_value(watch):
    def train(run):
        model = network()
        for _ in range(2):
            fit(model, [classification(8)])
            with torch.no_grad():
                for move in range(500):
                    model(torch.ones(1, 6))
                    run.log(move=move)

    watched = watch(train)
    steps = [step for _, steps in watched.client.all_steps(watched.run.id) for step in steps if step.only_metrics]
    assert len(steps) < 20
    assert {step.step: step.metrics["move"] for step in sorted(steps, key=lambda s: s.sequence)} == {1: 499, 2: 499}


def test_what_is_logged_before_the_call_is_that_steps_in_a_loop_that_fetches_ahead(watch):
    def train(run):
        model, batches = network(), iter(loader_of(*classification(32)))
        ahead = next(batches)
        for number in range(1, 5):
            batch, ahead = ahead, next(batches, None)
            run.log(number=number)
            fit(model, [batch])

    assert [step.metrics for step in watch(train).steps()] == [{"number": n} for n in range(1, 5)]


@pytest.mark.parametrize("validates", [False, True])
def test_what_is_logged_after_an_epoch_has_that_epoch_and_its_last_step(watch, validates):
    def train(run):
        model, loader = network(), loader_of(*classification(24))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for epoch in (1, 2, 3):
            for x, y in loader:
                run.log(rows=len(x))
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
            with torch.no_grad():
                for x, _ in loader_of(-torch.rand(16, 6), torch.zeros(16)) if validates else ():
                    model(x)
            run.log(score=epoch)

    watched = watch(train)
    steps = (step for _, steps in watched.client.all_steps(watched.run.id) for step in steps)
    scores = [(step.step, step.epoch, step.metrics) for step in steps if "score" in step.metrics]
    assert scores == [(3 * epoch, epoch, {"score": epoch}) for epoch in (1, 2, 3)]
    assert [step.metrics for step in watched.steps()] == [{"rows": 8}] * 9
