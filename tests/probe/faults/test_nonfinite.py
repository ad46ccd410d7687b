"""Where a NaN or Inf was born, and whose fault it is."""

import os
import queue
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from support.watching import classification, fit, is_finite, loader_of, network

GUILTY = 37


def with_zero_weight():
    """Each sample has a weight, and one weight is exactly 0."""
    weights = torch.rand(96, 1) * 0.5 + 0.25
    weights[GUILTY] = 0
    return loader_of(torch.randn(96, 6), weights, shuffle=True)


def positive(output, weight):
    return (output.sigmoid() * 0.5 + 0.25) * weight


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sqrt()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (2 * ctx.saved_tensors[0].sqrt())


LOSSES = {
    "log of exactly 0 is -inf": ("forward", "log", lambda out, w: -positive(out, w).log().mean()),
    "div by exactly 0": ("forward", "div", lambda out, w: (out / w).mean()),
    "sqrt of -0.01 is NaN": ("forward", "sqrt", lambda out, w: (positive(out, w) - 0.01).sqrt().mean()),
    "exp of 100 overflows float32": ("forward", "exp", lambda out, w: (100 - 400 * w + 0 * out).exp().mean()),
    "acos of 1.01 is NaN": ("forward", "acos", lambda out, w: (1.01 - positive(out, w)).acos().mean()),
    "sqrt of exactly 0 has an infinite gradient": ("gradient", "sqrt", lambda out, w: positive(out, w).sqrt().mean()),
    "acos of exactly 1 has an infinite gradient": (
        "gradient",
        "acos",
        lambda out, w: (1 - positive(out, w)).acos().mean(),
    ),
    "pow of exactly 0 to the power 0.5": ("gradient", "pow", lambda out, w: (positive(out, w) ** 0.5).mean()),
    "log of exactly 0 has an infinite": (
        "gradient",
        "log",
        lambda out, w: positive(out, w).log().where(w > 0, 0).mean(),
    ),
    "the gradient of Root": ("gradient", "Root", lambda out, w: Root.apply(positive(out, w)).mean()),
    "every position in a row is masked": (
        "forward",
        "sub",
        lambda out, w: ((masked := out.masked_fill(w == 0, -torch.inf)) - masked.logsumexp(1, True)).exp().mean(),
    ),
    "row that is all -inf": (
        "forward",
        "softmax",
        lambda out, w: out.masked_fill(w == 0, -torch.inf).softmax(1).square().mean(),
    ),
    "mul of 0 by an infinity": ("forward", "mul", lambda out, w: (out.masked_fill(w == 0, -torch.inf) * w).mean()),
}


@pytest.mark.parametrize("words", LOSSES)
def test_the_op_its_operands_and_the_sample_are_named(watch, words):
    kind, op, loss_of = LOSSES[words]
    fault = watch(lambda: fit(network(), with_zero_weight(), loss_of, epochs=2)).fault
    assert (fault.rule, fault.op, fault.samples, fault.file) == (f"nonfinite-{kind}", op, [GUILTY], __file__)
    assert words in fault.summary


def test_an_innocent_mask_and_a_masked_out_nan_are_passed_over(watch):
    def loss_of(output, weight):
        banned = output.masked_fill(torch.arange(4) == 3, -torch.inf).softmax(1)
        with_gaps = (torch.zeros(4) / torch.arange(4)).nan_to_num()
        harmful = positive(output, weight).log()
        return (banned + with_gaps - harmful).mean()

    assert watch(lambda: fit(network(), with_zero_weight(), loss_of)).fault.source.startswith("harmful =")


class Normalise(nn.Module):
    def forward(self, x):
        return x / x.norm(dim=1, keepdim=True)


def zero_row():
    features, labels = classification()
    features[GUILTY] = 0
    return loader_of(features, labels, shuffle=True)


@pytest.mark.parametrize("wrap", ["plain", "checkpoint", "reentrant", "compiled"])
def test_the_module_is_named(watch, wrap):
    def train():
        model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Sequential(nn.Identity(), Normalise()), nn.Linear(6, 4))
        forward = {
            "plain": model,
            "checkpoint": lambda x: checkpoint(model, x, use_reentrant=False),
            "reentrant": lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=True),
            "compiled": torch.compile(model, backend="aot_eager"),
        }[wrap]
        model(torch.ones(1, 6))
        fit(forward, zero_row(), optimizer=torch.optim.SGD(model.parameters(), 0.1))

    fault = watch(train).fault
    assert (fault.module, fault.source, fault.samples) == ("1.1", "return x / x.norm(dim=1, keepdim=True)", [GUILTY])


def test_a_fault_that_depends_on_dropout_is_found_again(watch):
    def train():
        fit(
            nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.5), Normalise(), nn.Linear(8, 4)),
            loader_of(*classification()),
            epochs=30,
        )

    fault = watch(train).fault
    assert (fault.op, len(fault.rows)) == ("div", 1)


def test_diagnosis_has_no_effect_on_what_the_script_does_next(watch, capsys):
    class Busy(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls, self.seen = nn.BatchNorm1d(6), 0, []
            self.generator, self.total = torch.Generator().manual_seed(1), torch.zeros(())

        def forward(self, x):
            print("forward")
            self.calls += 1
            self.total += 1
            self.seen.append(random.random() + torch.rand((), generator=self.generator).item())
            return self.norm(x)[:, :4] + torch.rand(())

    def train():
        torch.manual_seed(0)
        random.seed(0)
        model, hooked = Busy(), []
        model.norm.register_forward_hook(lambda *args: hooked.append("forward"))
        model.norm.weight.register_hook(lambda gradient: hooked.append("backward"))
        fit(model, with_zero_weight(), LOSSES["sqrt of exactly 0 has an infinite gradient"][2])
        buffers = [buffer.tolist() for buffer in model.buffers()]
        return (
            model.calls,
            model.total.item(),
            model.seen,
            hooked,
            buffers,
            torch.rand(()).item(),
            capsys.readouterr().out,
        )

    watched = watch(train)
    assert watched.fault.op == "sqrt"
    assert watched.result == train()


def test_huge_weights_are_not_blamed_on_the_few_samples_that_reach_them(watch):
    def train():
        model, features = nn.Sequential(nn.Linear(6, 1, bias=False), nn.ReLU(), nn.Linear(1, 4)), -torch.rand(8, 6)
        features[[2, 5]] *= -1
        for layer in model[::2]:
            nn.init.constant_(layer.weight, 1e25)
        fit(model, loader_of(features, torch.zeros(8, 4)), F.mse_loss)

    watched = watch(train)
    assert (watched.fault.rule, watched.fault.samples) == ("nonfinite-forward", [])
    assert "the weights reach 1e+25" in watched.text


@pytest.mark.parametrize(
    ("inputs", "targets", "rate", "words"),
    [(1000, 1, 0.01, "field 0 has mean"), (1, 1e5, 5, "most targets are larger than 100"), (1, 1, 50, None)],
)
def test_a_loss_that_explodes_from_the_start_points_at_data_in_raw_units(watch, inputs, targets, rate, words):
    def train():
        model, loader = nn.Linear(6, 1), loader_of(torch.rand(512, 6) * inputs, torch.rand(512, 1) * targets)
        optimizer = torch.optim.SGD(model.parameters(), rate)
        for x, y in loader:
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()

    fix = watch(train).fault.fix
    assert words in fix if words else "standardise" not in fix


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda out, _: -torch.sigmoid(out).log().mean(),
        lambda out, _: out.exp().mean(),
        lambda out, _: (out * 80 / out.detach().max()).exp().mean(),
    ],
    ids=["log of 0", "exp", "the square of a gradient"],
)
def test_a_fault_in_the_first_step_points_at_data_in_raw_units_and_at_no_outlier(watch, loss_of):
    def train():
        torch.manual_seed(0)
        model, features = nn.Linear(6, 4), torch.rand(8, 6) * 1000
        fit(model, loader_of(features, features), loss_of, optimizer=torch.optim.Adam(model.parameters()))

    fix = watch(train).fault.fix
    assert fix.startswith("standardise the data") and "drop" not in fix


@pytest.mark.parametrize(
    ("columns", "words"), [([2], "in column 2 of"), ([1, 4], "in columns 1, 4 of"), (slice(6), None)]
)
def test_the_columns_that_hold_a_missing_value_are_named(watch, columns, words):
    def train():
        features = torch.rand(32, 6)
        features[21, columns] = torch.nan
        fit(nn.Linear(6, 4), loader_of(features, torch.zeros(32, 4)), F.mse_loss)

    text = watch(train).text
    assert words in text if words else "column" not in text


def test_one_large_parameter_does_not_hide_a_sample_that_overflows(watch):
    def train():
        model, features = nn.Linear(6, 4), torch.randn(96, 6)
        model.modulus, features[GUILTY, 2] = nn.Parameter(torch.tensor(2e7)), 3e30
        fit(model, loader_of(features, torch.zeros(96, 4)), F.mse_loss)

    assert watch(train).fault.samples == [GUILTY]


def test_divergence_blames_the_weights_and_no_sample(watch):
    def train():
        model = nn.Linear(6, 4)
        fit(
            model,
            loader_of(torch.randn(96, 6), torch.randn(96, 4)),
            F.mse_loss,
            20,
            torch.optim.SGD(model.parameters(), 20),
        )

    watched = watch(train)
    assert (watched.fault.rule, watched.fault.samples) == ("nonfinite-forward", [])
    assert "no sample stands out" in watched.text


def test_a_weight_that_was_loaded_as_nan_is_named(watch):
    def train():
        model = network()
        model[2].bias.data[1] = torch.nan
        fit(model, loader_of(*classification()))

    fault = watch(train).fault
    assert (fault.rule, fault.samples) == ("nonfinite-state", [])
    assert "2.bias" in fault.summary


def test_adam_on_float16_weights_is_blamed_on_the_update(watch):
    def train():
        model, (features, labels) = network().half(), classification()
        fit(model, loader_of(features.half(), labels), optimizer=torch.optim.Adam(model.parameters()))

    watched = watch(train)
    assert (watched.fault.rule, watched.fault.source, watched.fault.step) == ("nonfinite-state", "optimizer.step()", 1)
    assert "eps=1e-4" in watched.fault.fix
    assert "as they were found" in watched.text


def test_a_buffer_ruined_in_a_batch_that_the_script_skips_is_reported(watch):
    def train():
        model, (features, labels) = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 4)), classification()
        features[GUILTY, 0] = torch.inf
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in loader_of(features, labels):
            loss = F.cross_entropy(model(x), y)
            if loss.isfinite():
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        with torch.no_grad():
            model.eval()(features[:8])

    watched = watch(train)
    assert (watched.fault.rule, watched.fault.samples) == ("nonfinite-input", [GUILTY])
    assert "0.running_mean" in watched.text


@pytest.mark.parametrize("reaction", ["raises", "breaks", "clips"])
def test_a_script_that_gives_up_on_a_nan_gets_the_origin(watch, reaction):
    def train():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, weight in with_zero_weight():
            loss = (model(x) / weight).mean()
            if reaction != "clips" and not loss.isfinite():
                if reaction == "breaks":
                    break
                raise RuntimeError("something is wrong")
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
            optimizer.step()

    fault = watch(train, raises=None if reaction == "breaks" else RuntimeError).fault
    assert (fault.rule, fault.op, fault.samples) == ("nonfinite-forward", "div", [GUILTY])


def test_a_script_that_skips_every_batch_is_told(watch):
    def train():
        model = network()
        for x, _ in loader_of(*classification(400)):
            loss = (model(x) - 100).sqrt().mean()
            if not loss.isnan():
                loss.backward()

    assert "nothing is being learnt" in watch(train).text


@pytest.mark.parametrize(
    ("rejects", "error"),
    [
        (lambda p: F.binary_cross_entropy(p.sigmoid(), torch.ones_like(p)), RuntimeError),
        (lambda p: p.gather(1, torch.multinomial(p.softmax(1), 1)).mean(), RuntimeError),
        (lambda p: torch.distributions.Normal(p, 1).log_prob(torch.zeros(())).mean(), ValueError),
    ],
)
def test_an_op_that_rejects_a_nan_is_only_the_symptom(watch, rejects, error):
    def train():
        fit(nn.Sequential(Normalise(), nn.Linear(6, 4)), zero_row(), lambda output, _: rejects(output))

    fault = watch(train, raises=error).fault
    assert (fault.rule, fault.op, fault.samples) == ("nonfinite-forward", "div", [GUILTY])
    assert fault.symptom.startswith(error.__name__)


def test_a_later_crash_points_back_at_its_cause(watch):
    def loss_of(output, weight):
        return F.binary_cross_entropy(positive(output, weight).sqrt(), torch.zeros_like(output))

    cause, crash = watch(lambda: fit(network(), with_zero_weight(), loss_of, epochs=2), raises=RuntimeError).incidents
    assert (cause.op, crash.caused_by, crash.step) == ("sqrt", cause.id, cause.step + 1)


def test_nan_in_a_validation_output(watch):
    def train():
        model = fit(nn.Sequential(Normalise(), nn.Linear(6, 4)), loader_of(*classification())).eval()
        with torch.no_grad():
            for x, _ in zero_row():
                model(x)
        return is_finite(model)

    watched = watch(train)
    assert (watched.result, watched.fault.phase, watched.fault.op, watched.fault.samples) == (
        True,
        "eval",
        "div",
        [GUILTY],
    )


@pytest.mark.parametrize(
    "pick", [lambda start: slice(start, start + 8), lambda start: torch.arange(start, start + 8).flip(0)]
)
def test_with_no_loader_the_sample_is_found_through_the_indexing(watch, pick):
    def train():
        features, labels = classification()
        features[GUILTY, 3] = torch.nan
        fit(network(), ((features[pick(start)], labels[pick(start)]) for start in range(0, 96, 8)))

    fault = watch(train).fault
    assert (fault.rule, fault.step, fault.epoch, fault.samples) == ("nonfinite-input", 5, None, [GUILTY])


def test_out_of_time_it_says_so_and_keeps_the_snapshot(watch, monkeypatch):
    monkeypatch.setenv("STEPWATCH_DIAGNOSIS_SECONDS", "0")
    watched = watch(lambda: fit(network(), with_zero_weight(), LOSSES["div by exactly 0"][2]))
    assert (watched.fault.rule, watched.fault.op) == ("nonfinite-forward", None)
    assert "time limit" in watched.text
    assert watched.fault.snapshot


@pytest.mark.parametrize(
    "loss_of",
    [lambda out, w: F.layer_norm(out * 1e17 * (1 + 1e4 * (w == 0)), [4]), lambda out, w: 1e-30 * out / (1e-30 * w)],
    ids=["huge", "tiny"],
)
def test_the_first_row_over_the_edge_is_not_blamed_when_all_are_near_it(watch, loss_of):
    weights = torch.ones(32, 1)
    weights[11] = 0
    fault = watch(
        lambda: fit(network(), loader_of(torch.randn(32, 6), weights), lambda *a: 0 * loss_of(*a).mean())
    ).fault
    assert (fault.step, fault.samples) == (2, [])
    assert "across the batch" in fault.evidence[0]


@pytest.mark.parametrize(
    ("op", "loss_of"), [("pow", lambda spectrum: spectrum.abs() ** 0.3), ("div", lambda s: (s / s.abs()).real)]
)
def test_a_silent_clip_is_found_through_complex_numbers(watch, op, loss_of):
    clips = torch.randn(32, 6)
    clips[19] = 0
    model, batches = nn.Linear(6, 8, bias=False), loader_of(clips, clips)
    fault = watch(lambda: fit(model, batches, lambda out, _: loss_of(torch.fft.rfft(out)).mean())).fault
    assert (fault.op, fault.samples, "exactly 0" in fault.summary) == (op, [19], True)


def test_an_evaluation_that_ruins_batch_norm_is_one_incident(watch):
    def train():
        model, (features, labels) = nn.Sequential(nn.BatchNorm1d(6), network()), classification(32)
        features[19, 0] = torch.inf
        for _ in range(2):
            fit(model.train(), loader_of(*classification(32)))
            with torch.no_grad():
                for x, _ in loader_of(features, labels):
                    model(x)
                for x, _ in loader_of(*classification(8)):
                    model.eval()(x)

    fault = watch(train).fault
    assert (fault.rule, fault.samples) == ("nonfinite-input", [19])
    assert "it also ruined buffers 0.running_mean, 0.running_var" in fault.evidence[-1]


def test_an_infinite_class_weight_is_not_put_down_to_the_training(watch):
    loss_of = nn.CrossEntropyLoss(1 / torch.tensor([5.0, 5, 0, 5]))
    fault = watch(lambda: fit(network(), loader_of(*classification()), loss_of)).fault
    assert fault.summary == "CrossEntropyLoss.weight holds 1 infinite value, and was not finite before training either"


def test_a_missing_value_that_every_batch_has_is_not_blamed_for_a_nan_whose_op_is_unknown(watch, monkeypatch):
    monkeypatch.setenv("STEPWATCH_DIAGNOSIS_SECONDS", "1e-9")

    def train():
        model, targets = nn.Linear(6, 1), torch.randn(96, 1)
        targets[3::8] = torch.nan
        for step, (x, y) in enumerate(loader_of(torch.randn(96, 6), targets)):
            fit(model, [(x, y.nan_to_num())], lambda output, y, step=step: F.mse_loss(output, y) / (step != 6))

    fault = watch(train).fault
    assert (fault.step, fault.op, fault.samples) == (7, None, [])


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_an_input_that_overflows_when_autocast_converts_it_in_an_evaluation(watch, context):
    def train():
        model, (features, labels) = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 4)), classification()
        fit(model, loader_of(features, labels))
        features[40, 0] = 1e6
        with context(), torch.autocast("cpu", torch.float16):
            for x, _ in loader_of(features, labels):
                model.eval()(x)

    fault = watch(train).fault
    assert (fault.rule, fault.op, fault.samples) == ("nonfinite-forward", "cast", [40])


@pytest.mark.parametrize(("number", "group"), [(float, 0), (np.float64, 1), (torch.tensor, 1)])
def test_a_schedule_that_gives_nan_is_caught_at_its_update(watch, number, group):
    def train():
        model = network()
        optimizer = torch.optim.SGD([{"params": layer.parameters()} for layer in model[::2]], 0.1)
        for step, batch in enumerate(loader_of(*classification()), 1):
            optimizer.param_groups[group]["lr"] = number(0.1 if step < 7 else torch.nan)
            fit(model, [batch], optimizer=optimizer)

    fault = watch(train).fault
    assert (fault.step, fault.op, fault.evidence[1]) == (
        7,
        "SGD.step",
        "no sample is to blame: the learning rate is NaN",
    )


def test_gradients_that_a_hook_of_the_optimizer_spoils_are_told_from_a_bad_update(watch):
    def train():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.register_step_pre_hook(lambda *_: divide_in_place(model[0].weight))
        model(torch.zeros(8, 6)).sum().backward()
        optimizer.step()

    assert "finite after backward" in watch(train).fault.evidence[0]


def divide_in_place(weight):
    weight.grad.data.div_(weight.grad.norm())


def divide_and_assign(weight):
    weight.grad = weight.grad / weight.grad.norm()


def train_on_normalised_gradients(normalise, mend=None):
    """The inputs of step 30 are 0, and so is the gradient of the first weight."""
    model, (features, labels) = network(), classification(320)
    features[232:240] = 0
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if mend == "in a hook":
        optimizer.register_step_pre_hook(lambda *_: model[0].weight.grad.nan_to_num_().numel() and None)
    for x, y in loader_of(features, labels):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        normalise(model[0].weight)
        if mend == "in the loop":
            model[0].weight.grad.nan_to_num_()
        optimizer.step()
    return model


@pytest.mark.parametrize("on_fault", ["report", "skip"])
@pytest.mark.parametrize("normalise", [divide_in_place, divide_and_assign])
def test_gradients_that_the_script_spoils_are_found_before_their_update(watch, normalise, on_fault):
    watched = watch(lambda: train_on_normalised_gradients(normalise), on_fault=on_fault)
    fault = watched.fault
    assert (fault.rule, fault.step, fault.line) == ("nonfinite-gradient", 30, normalise.__code__.co_firstlineno + 1)
    assert "0.weight" in fault.summary
    assert is_finite(watched.result) == (on_fault == "skip")


@pytest.mark.parametrize("mend", ["in the loop", "in a hook"])
def test_gradients_that_the_script_spoils_and_mends_are_no_fault(watch, mend):
    assert watch(lambda: train_on_normalised_gradients(divide_in_place, mend)).incidents == []


@pytest.mark.parametrize("value", [torch.inf, -torch.inf])
def test_an_infinite_input_that_reaches_the_softmax_is_not_taken_for_a_mask(watch, value):
    features, labels = classification(32)
    features[19, 0] = value
    fault = watch(lambda: fit(nn.Linear(6, 4), loader_of(features, labels))).fault
    assert (fault.rule, fault.samples) == ("nonfinite-input", [19])


@pytest.mark.parametrize("on_fault", ["report", "skip"])
def test_a_loop_that_sets_its_gradients_from_autograd_grad(watch, on_fault):
    features, labels = classification(32)
    features[19, 0] = torch.nan

    def train():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in loader_of(features, labels):
            gradients = torch.autograd.grad(F.cross_entropy(model(x), y), [*model.parameters()])
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
        return model

    watched = watch(train, on_fault=on_fault)
    assert (watched.fault.rule, watched.fault.step, watched.fault.samples) == ("nonfinite-input", 3, [19])
    assert (is_finite(watched.result), len(watched.steps())) == (on_fault == "skip", 4)


def test_an_update_that_bypasses_the_scaler_is_told_to_use_it(watch):
    def train():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(8, 6)).float().sum()
        torch.amp.GradScaler("cpu", init_scale=2.0**30).scale(loss).backward()
        optimizer.step()

    assert "scaler.step(optimizer)" in watch(train).fault.fix


def fit_with_a_blank_sample(model, loss_of=F.cross_entropy):
    x, y = classification()
    x[GUILTY] = 0
    fit(model, loader_of(x, y), loss_of)


def test_a_nan_that_a_forward_hook_makes_is_located_and_leaves_no_trace(watch):
    def normalise(module, inputs, output):
        calls.append(1)
        return output / output.norm(dim=1, keepdim=True)

    model, calls = nn.Sequential(nn.Linear(6, 8, bias=False), nn.Linear(8, 4)), []
    model[0].register_forward_hook(normalise)
    watched = watch(lambda: fit_with_a_blank_sample(model))
    assert (watched.fault.op, watched.fault.samples, len(calls)) == ("div", [GUILTY], len(watched.steps()))


def test_a_nan_that_a_hook_makes_in_place_is_located(watch):
    def normalise(module, inputs, output):
        output /= output.detach().norm(dim=1, keepdim=True)

    model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.Linear(8, 4))
    model[0].register_forward_hook(normalise)
    fault = watch(lambda: fit_with_a_blank_sample(model)).fault
    assert (fault.op, fault.samples) == ("div", [GUILTY])


def test_features_that_a_hook_hands_to_the_loss_are_traced(watch):
    model, kept = nn.Sequential(nn.Linear(6, 8, bias=False), nn.Linear(8, 4)), {}
    model[0].register_forward_hook(lambda module, inputs, output: kept.update(features=output))

    def loss_of(output, labels):
        return F.cross_entropy(output, labels) + (kept["features"] / kept["features"].norm(dim=1, keepdim=True)).mean()

    fault = watch(lambda: fit_with_a_blank_sample(model, loss_of)).fault
    assert (fault.op, fault.samples) == ("div", [GUILTY])


@pytest.mark.parametrize("holder", ["attribute", "new list", "growing list", "dict"])
def test_a_loss_term_that_a_module_keeps_is_traced(watch, holder):
    class Regularised(nn.Linear):
        def forward(self, x):
            output = super().forward(x)
            terms = [output.mean(), output.norm(dim=1).log().mean()]
            if holder == "growing list":
                self.terms += terms
            else:
                self.terms = {"attribute": terms[1], "new list": terms, "dict": dict(enumerate(terms))}[holder]
            return output

    model = Regularised(6, 4, bias=False)
    model.terms = []

    def loss_of(output, labels):
        last = model.terms if holder == "attribute" else model.terms[len(model.terms) - 1]
        return F.cross_entropy(output, labels) + 0.01 * last

    fault = watch(lambda: fit_with_a_blank_sample(model, loss_of)).fault
    assert (fault.op, fault.samples) == ("log", [GUILTY])


def test_a_stored_term_with_a_backward_pass_of_its_own_does_not_hide_the_first_ones_op(watch):
    class Encoder(nn.Linear):
        def forward(self, x):
            self.term = (code := super().forward(x.log())).square().mean()
            return code

    def train():
        features = torch.ones(32, 6)
        features[21] = -1
        optimizer = torch.optim.SGD((model := Encoder(6, 4)).parameters(), 0.01)
        for (x,) in loader_of(features):
            optimizer.zero_grad()
            model(x).sum().backward(retain_graph=True)
            (0.1 * model.term).backward()
            optimizer.step()

    fault = watch(train).fault
    assert (fault.op, fault.samples) == ("log", [21])


def test_a_watching_hook_is_not_called_again_beside_one_that_feeds_the_loss(watch):
    model, kept, sent = nn.Sequential(nn.Linear(6, 4, bias=False), nn.Linear(4, 4)), {}, queue.Queue()

    def keep(module, inputs, output):
        kept.update(features=output)

    def send(module, inputs, output):
        sent.put(len(output))

    def loss_of(output, labels):
        sent.get_nowait()
        return F.cross_entropy(output, labels) + kept["features"].norm(dim=1).log().mean()

    model[0].register_forward_hook(keep)
    model[1].register_forward_hook(send)
    assert watch(lambda: fit_with_a_blank_sample(model, loss_of)).fault.samples == [GUILTY]
    assert sent.empty()


def test_a_constant_that_equals_a_field_by_chance_proves_no_sample(watch):
    class Ranked(nn.Linear):
        def forward(self, x):
            return super().forward(x) / self.ranks[:, None]

    model = Ranked(6, 4)
    model.ranks, batches = torch.arange(8), loader_of(*classification(), torch.arange(96))
    assert watch(lambda: fit(model, ((x, y) for x, y, _ in batches))).fault.samples == []


def test_features_that_forward_reads_from_its_own_hook_are_traced(watch):
    class Perceptual(nn.Linear):
        def __init__(self):
            super().__init__(6, 4)
            self.frozen = nn.Linear(6, 4, bias=False).requires_grad_(False)
            self.frozen.register_forward_hook(self.keep)

        def keep(self, module, inputs, output):
            self.features = output.detach()

        def forward(self, x):
            self.frozen(x)
            return super().forward(x) / self.features.norm(dim=1, keepdim=True)

    fault = watch(lambda: fit_with_a_blank_sample(Perceptual(), F.cross_entropy)).fault
    assert (fault.op, fault.samples) == ("div", [GUILTY])


def test_a_field_that_is_handed_to_the_model_as_an_attribute_is_traced(watch):
    class Conditioned(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.condition.log()

    def batches(model):
        conditions = torch.rand(96, 1)
        conditions[21] = -1
        for x, y, model.condition in loader_of(*classification(), conditions):
            yield x, y

    fault = watch(lambda: fit(model := Conditioned(6, 4), batches(model))).fault
    assert (fault.op, fault.samples) == ("log", [21])


@pytest.mark.parametrize("on_fault", ["report", "skip"])
def test_an_update_inside_the_backward_pass_is_reported_at_its_step(watch, on_fault):
    def train():
        model, (features, labels) = network(), classification(320)
        features[21, 0], optimizers = torch.nan, {p: torch.optim.SGD([p], 0.1) for p in model.parameters()}
        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(lambda p: optimizers[p].step() or optimizers[p].zero_grad())
        for x, y in loader_of(features, labels):
            F.cross_entropy(model(x), y).backward()

    fault = watch(train, on_fault=on_fault).fault
    assert (fault.step, fault.samples, fault.skipped_samples) == (3, [21], [])


@pytest.mark.parametrize(
    ("function", "words"),
    [(lambda x: torch.xlogy(0.5, x), "xlogy takes the log of exactly 0"), (torch.lgamma, "lgamma of exactly 0 is inf")],
)
def test_a_pole_is_not_called_an_overflow(watch, function, words):
    model = nn.Linear(6, 4, bias=False)
    assert (
        watch(lambda: fit_with_a_blank_sample(model, lambda out, _: function(out.abs()).mean())).fault.summary == words
    )


def test_a_hook_that_makes_a_value_safe_does_so_in_the_second_run_too(watch):
    class Logs(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).log()) / x[:, :1]

    x, y = classification()
    x, model = x.abs(), Logs(nn.Identity(), nn.Linear(6, 4))
    x[GUILTY - 1, 1] = x[GUILTY, 0] = 0
    model[0].register_forward_hook(lambda module, inputs, output: output.clamp_min(0.01))
    fault = watch(lambda: fit(model, loader_of(x, y))).fault
    assert (fault.op, fault.samples) == ("div", [GUILTY])


def test_hidden_states_that_a_librarys_hooks_collect_are_there_in_the_second_run(watch):
    import transformers

    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
            self.bert = transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes))

        def forward(self, ids):
            states = self.bert(ids, output_hidden_states=True).hidden_states[-1]
            return states.sum(1) / (ids > 0).sum(1, keepdim=True)

    ids = torch.randint(1, 9, (32, 3))
    ids[21] = 0
    fault = watch(lambda: fit(Pooled(), loader_of(ids, torch.arange(32) % 4))).fault
    assert (fault.op, fault.samples) == ("div", [21])


def test_of_two_layers_that_make_nan_of_one_input_the_first_is_named(watch):
    class Scaled(nn.Module):
        def forward(self, hidden, degrees):
            return degrees.sqrt() * hidden

    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.first, self.second = nn.Linear(1, 4), Scaled(), Scaled()

        def forward(self, degrees):
            return self.second(self.first(self.linear(degrees), degrees), degrees)

    degrees = torch.rand(32, 1)
    degrees[21] = -1
    assert watch(lambda: fit(Twice(), loader_of(degrees, torch.arange(32) % 4))).fault.module == "first"


def test_a_hook_that_only_watches_is_not_called_again(watch):
    def send(module, inputs, output):
        os.write(writing, b"x")

    model, (reading, writing) = nn.Linear(6, 4, bias=False), os.pipe()
    model.register_forward_hook(send)
    watched = watch(lambda: fit_with_a_blank_sample(model, lambda output, _: output.abs().log().mean()))
    os.close(writing)
    with os.fdopen(reading) as sent:
        assert (watched.fault.op, len(sent.read())) == ("log", len(watched.steps()))


def test_gradients_from_torch_func_are_checked(watch):
    def train():
        model, (x, y) = network(), classification()
        x[GUILTY] = torch.nan
        optimizer, weights = torch.optim.SGD(model.parameters(), 0.1), dict(model.named_parameters())
        gradients_of = torch.func.grad(lambda own, x, y: F.cross_entropy(torch.func.functional_call(model, own, x), y))
        for batch in loader_of(x, y):
            for name, gradient in gradients_of({name: w.detach() for name, w in weights.items()}, *batch).items():
                weights[name].grad = gradient
            optimizer.step()

    fault = watch(train).fault
    assert (fault.step, fault.samples) == (GUILTY // 8 + 1, [GUILTY])


def test_log_probabilities_as_the_target_of_kl_div_are_not_to_be_clamped(watch):
    def loss_of(output, _):
        return F.kl_div(output.log_softmax(1), output.detach().log_softmax(1), reduction="batchmean")

    assert "log_target=True" in watch(lambda: fit(network(), loader_of(*classification()), loss_of)).fault.fix


def test_no_replay_is_offered_for_a_nan_that_is_made_before_the_models_call_with_no_loader(watch):
    def train():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for gains in (torch.rand(8), torch.rand(8), torch.zeros(8)):
            weights = gains / gains.sum()
            (model(torch.rand(8, 6))[:, 0] * weights).mean().backward()
            optimizer.step()

    watched = watch(train)
    assert watched.fault.op == "div" and "stepwatch replay" not in watched.text


@pytest.mark.parametrize("row", [3, 29])
def test_an_op_in_a_prefetcher_is_located_though_it_ran_a_step_earlier(watch, row):
    def standardised_ahead(loader):
        ready = None
        for x, y in loader:
            following = x / x.std(1, keepdim=True), y
            if ready:
                yield ready
            ready = following
        yield ready

    features, labels = torch.randn(48, 6), torch.arange(48) % 4
    features[row] = 0
    fault = watch(lambda: fit(network(), standardised_ahead(loader_of(features, labels)))).fault
    assert (fault.rule, fault.op, fault.samples) == ("nonfinite-forward", "div", [row])


def test_a_script_that_exits_on_a_nan_loss_is_told_why_it_was_not_recovered(watch):
    def loss_of(output, labels):
        return loss if (loss := F.cross_entropy(output, labels)).isfinite() else sys.exit(1)

    features, labels = torch.randn(48, 6), torch.arange(48) % 4
    features[29] = torch.nan
    watched = watch(lambda: fit(network(), loader_of(features, labels), loss_of), on_fault="recover", raises=SystemExit)
    assert watched.fault.samples == [29]
    assert "ended before the update could be skipped" in watched.text


def test_a_prefetcher_with_a_running_mean_does_not_hide_a_later_op(watch):
    def centred_ahead(loader):
        ready, mean = None, torch.zeros(6)
        for x, y in loader:
            mean = 0.9 * mean + 0.001 * x.mean(0)
            following = x - mean, y
            if ready:
                yield ready
            ready = following

    features, labels = torch.rand(96, 6) + 1, torch.arange(96) % 4
    for row in (45, 53):
        bad = features.index_fill(0, torch.tensor(row), -1)
        batches = ((x.log(), y) for x, y in centred_ahead(loader_of(bad, labels)))
        assert watch(lambda batches=batches: fit(network(), batches)).fault.op == "log"


class WithItsLoss(nn.Linear):
    def forward(self, x, y):
        return {"scores": (scores := super().forward(x)), "loss": (scores - y).pow(2).mean()}


def validated(loss_of, model, held_x, held_y):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x, y in loader_of(torch.rand(24, 6), torch.rand(24, 1)):
        loss_of(model, x, y).backward()
        optimizer.step()
    with torch.no_grad():
        return [loss_of(model.eval(), x, y).item() for x, y in loader_of(held_x, held_y)]


@pytest.mark.parametrize("field", ["0", "1"])
@pytest.mark.parametrize("maker", ["function", "model"])
def test_a_nan_validation_loss_that_no_loss_module_made_is_one_fault(watch, maker, field):
    held = [torch.rand(24, 6), torch.rand(24, 1)]
    held[int(field)][13, 0] = torch.nan
    if maker == "function":
        fault = watch(lambda: validated(lambda m, x, y: F.mse_loss(m(x), y), nn.Linear(6, 1), *held)).fault
    else:
        fault = watch(lambda: validated(lambda m, x, y: m(x, y)["loss"], WithItsLoss(6, 1), *held)).fault
    assert (fault.phase, fault.samples, fault.field, fault.occurrences) == ("eval", [13], field, 1)


@pytest.mark.parametrize("missing", [torch.nan, -1])
def test_a_validation_batch_whose_targets_are_all_masked_out_is_no_fault(watch, missing):
    held = [torch.rand(24, 6), torch.rand(24, 1)]
    held[1][8:16] = missing
    watched = watch(lambda: validated(lambda m, x, y: F.mse_loss(m(x)[y >= 0], y[y >= 0]), nn.Linear(6, 1), *held))
    assert (watched.incidents, torch.tensor(watched.result).isnan().tolist()) == ([], [False, True, False])


@pytest.mark.parametrize(("missing", "incidents"), [([13], 1), ([8, 11, 14, 17], 0)])
def test_a_validation_loss_that_the_script_may_not_use_stops_no_run(watch, missing, incidents):
    held = [torch.rand(24, 6), torch.rand(24, 1)]
    held[1][missing] = torch.nan
    watched = watch(lambda: validated(lambda m, x, y: m(x, y)["loss"], WithItsLoss(6, 1), *held), on_fault="stop")
    assert (len(watched.result), len(watched.incidents)) == (3, incidents)


def test_a_models_masked_mean_over_no_validation_target_is_no_fault(watch):
    class Masked(nn.Linear):
        def forward(self, x, y):
            return {"scores": (scores := super().forward(x)), "loss": (scores * (y >= 0)).sum() / (y >= 0).sum()}

    held = [torch.rand(24, 6), torch.rand(24, 1)]
    held[1][16:] = -1
    assert watch(lambda: validated(lambda m, x, y: m(x, y)["loss"], Masked(6, 1), *held)).incidents == []


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_validation_batch_whose_labels_are_all_ignored_is_no_fault(watch, reduction):
    def train():
        model, (x, y) = fit(network(), loader_of(*classification())).eval(), classification(24)
        y[8:16] = -100
        with torch.no_grad():
            for inputs, labels in loader_of(x, y):
                F.cross_entropy(model(inputs), labels, reduction=reduction)

    assert watch(train).incidents == []


def test_an_infinite_input_that_was_made_the_largest_number_is_mentioned(watch):
    class Cleaning(nn.Module):
        def forward(self, x):
            return 10 * x.nan_to_num()

    x, y = classification()
    x[29, 2] = torch.inf
    watched = watch(lambda: fit(nn.Sequential(Cleaning(), nn.Linear(6, 4)), loader_of(x, y)))
    assert watched.fault.samples == [29] and "batch field 0 holds" in watched.text


def test_a_bad_sample_is_named_although_sam_has_moved_the_weights_by_its_gradients(watch):
    def train():
        model, (x, y) = network(), classification()
        x[45, 1], optimizer = torch.nan, torch.optim.SGD(model.parameters(), 0.1)
        for inputs, labels in loader_of(x, y):
            F.cross_entropy(model(inputs), labels).backward()
            moves = [0.05 * parameter.grad for parameter in model.parameters()]
            torch._foreach_add_([parameter.data for parameter in model.parameters()], moves)
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            torch._foreach_sub_([parameter.data for parameter in model.parameters()], moves)
            optimizer.step()
            optimizer.zero_grad()

    fault = watch(train).fault
    assert (fault.rule, fault.samples) == ("nonfinite-input", [45])


def test_a_padding_mask_that_hides_a_whole_row_gets_a_word_on_its_meaning(watch):
    class Attending(nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, x, key_padding_mask=x[..., 0] != 0)[0].mean(1)

    x = torch.rand(8, 3, 4)
    x[1:, 2] = 0
    fault = watch(lambda: fit(Attending(4, 1, batch_first=True), loader_of(x, torch.arange(8) % 4))).fault
    assert "hide what is True" in fault.fix


def test_the_first_step_is_recorded_where_a_model_returns_no_tensor(watch):
    class Conditional(nn.Linear):
        def forward(self, x):
            return torch.distributions.Normal(super().forward(x), 1, validate_args=False).log_prob

    x, y = torch.rand(16, 6), torch.rand(16, 1)
    y[3] = 0
    fault = watch(lambda: fit(Conditional(6, 1), loader_of(x, y), lambda score, y: score(y.log()).mean())).fault
    assert (fault.step, fault.op, fault.samples) == (1, "log", [3])


def test_an_infinite_target_that_is_made_finite_is_not_put_on_the_learning_rate(watch):
    x, y = torch.rand(32, 6), torch.rand(32, 1)
    y[19] = torch.inf
    fault = watch(lambda: fit(nn.Linear(6, 1), loader_of(x, y), lambda out, y: F.mse_loss(out, y.nan_to_num()))).fault
    assert (fault.samples, fault.field) == ([19], "1") and fault.fix.startswith("repair that sample")


def test_probabilities_that_have_all_rounded_to_0_or_1_are_no_mask(watch):
    def entropy(output, y):
        probabilities = (1e9 * output).softmax(1)
        return -(probabilities * probabilities.log()).sum()

    assert watch(lambda: fit(network(), loader_of(*classification()), entropy)).fault.op == "log"


@pytest.mark.parametrize("count", [0, 1])
def test_the_advice_for_a_variance_works_for_as_many_values_as_it_got(watch, count):
    fault = watch(lambda: fit(network(), loader_of(*classification()), lambda out, y: out[0, :count].var())).fault
    assert ("correction=0" in fault.fix) is bool(torch.ones(count).var(correction=0).isfinite())


def test_a_teacher_that_runs_under_inference_mode(watch):
    class Teacher(nn.Linear):
        @torch.inference_mode()
        def forward(self, x):
            return super().forward(x.view(-1, 2, 3).transpose(1, 2).reshape(-1, 6).half().float()).softmax(1)

    features, teacher = torch.rand(96, 6), Teacher(6, 4)
    features[40, 0] = 1e6
    loader = loader_of(features, features)
    fault = watch(lambda: fit(network(), loader, lambda output, x: F.cross_entropy(output, teacher(x).clone()))).fault
    assert (fault.op, fault.samples) == ("cast", [40])


def test_an_infinite_gradient_that_detect_anomaly_finds_first(watch):
    def train():
        features = torch.rand(96, 6).index_fill(0, torch.tensor(40), 0)
        with torch.autograd.set_detect_anomaly(True):
            fit(nn.Linear(6, 4, bias=False), loader_of(features, features), lambda out, _: out.square().sqrt().mean())

    fault = watch(train, raises=RuntimeError).fault
    assert (fault.rule, fault.op, fault.samples) == ("nonfinite-gradient", "sqrt", [40])


def test_a_nan_that_an_evaluation_makes_before_it_calls_the_model_is_not_said_to_be_old(watch):
    def train():
        model, features = fit(network(), loader_of(*classification())), torch.rand(16, 6)
        features[9] = 0
        with torch.no_grad():
            for (x,) in loader_of(features):
                model.eval()(x / x.amax(1, keepdim=True))

    assert "made in code that was not recorded" in watch(train).fault.summary


def test_samples_of_neighbouring_batches_that_another_thread_has_cropped(watch):
    def train():
        features, labels = torch.rand(96, 8), torch.zeros(96, dtype=torch.long)
        features[[33, 41, 49, 57], 0] = torch.nan
        with ThreadPoolExecutor(1) as pool:
            fit(network(), ((pool.submit(x.narrow_copy, 1, 0, 6).result(), y) for x, y in loader_of(features, labels)))

    assert watch(train, on_fault="skip").fault.skipped_samples == [33, 41, 49, 57]


def test_the_bad_one_of_several_weights_in_one_storage_is_named(watch):
    model = network()
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()).detach(), model.parameters())
    model[0].bias.data[3] = torch.nan
    assert watch(lambda: fit(model, loader_of(*classification()))).fault.summary.startswith("0.bias holds 1 NaN")


def test_a_batch_with_no_targets_is_a_fault_if_the_script_stops_at_its_nan(watch):
    def train():
        model, (x, y) = network(), classification()
        y[24:32] = -100
        for inputs, labels in loader_of(x, y):
            if (loss := F.cross_entropy(model(inputs), labels)).isnan():
                return
            loss.backward()
            model.zero_grad()

    fault = watch(train).fault
    assert (fault.step, fault.op) == (4, "cross_entropy")


def test_a_metric_in_eval_mode_between_the_parts_of_a_batch_does_not_hide_the_sample(watch):
    def train():
        model, (x, y) = network(), classification()
        x[29, 0], optimizer = torch.nan, torch.optim.SGD(model.parameters(), 0.1)
        for inputs, labels in loader_of(x, y):
            total = torch.zeros(())
            for part, targets in zip(inputs.split(4), labels.split(4), strict=True):
                loss = F.cross_entropy(model(part * 2), targets)
                torch.zeros(()).add_(loss).backward()
                total += loss.detach()
                model.eval().train()
            optimizer.step()
            optimizer.zero_grad()

    assert watch(train).fault.samples == [29]


def test_a_layer_that_sets_itself_up_from_a_bad_first_batch_that_the_script_passes_over(watch):
    class Centred(nn.Linear):
        is_set_up = False

        def forward(self, x):
            if not self.is_set_up:
                self.bias.data, self.is_set_up = -(x @ self.weight.T).mean(0).detach(), True
            return super().forward(x)

    def train():
        optimizer = torch.optim.SGD((model := Centred(6, 4)).parameters())
        for x, y in loader_of(features, labels):
            if (loss := F.cross_entropy(model(x), y)).isfinite():
                loss.backward()
                optimizer.step()

    features, labels = classification()
    features[5, 0] = torch.nan
    fault = watch(train).fault
    assert (fault.rule, fault.samples) == ("nonfinite-input", [5])


def test_a_test_that_a_nan_fails_is_put_down_to_the_nan(watch):
    def train():
        model = network()
        for x, y in loader_of(features, labels):
            x = x.log()
            with torch.no_grad():
                assert model(x).abs().max() >= 0, "the step size has underflowed"
            F.cross_entropy(model(x), y).backward()

    features, labels = torch.rand(64, 6) + 1, torch.arange(64) % 4
    features[GUILTY, 1] = -1
    fault = watch(train, raises=AssertionError).fault
    assert (fault.rule, fault.op, fault.samples) == ("nonfinite-forward", "log", [GUILTY])


def test_the_value_that_nan_to_num_makes_of_an_infinity_is_recognised(watch):
    features, labels = classification()
    features[69, 1] = torch.inf
    model = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.Linear(8, 4))
    watched = watch(lambda: fit(model, loader_of(features.nan_to_num(), labels)))
    assert watched.fault.samples == [69] and "batch field 0 holds 3.403e+38" in watched.text
    assert "posinf" in watched.fault.fix


def test_a_nan_in_every_row_points_to_what_the_rows_share(watch):
    def normalised():
        mean = torch.zeros(6)
        for step in range(6):
            mean += torch.nan if step == 4 else 0
            yield torch.randn(8, 6) - mean, torch.arange(8) % 4

    assert "running mean" in watch(lambda: fit(network(), normalised())).fault.fix
