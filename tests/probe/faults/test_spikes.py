"""loss-spike: its cause is proved, and a run that only looks alike stays quiet."""

import json
import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from stepwatch.probe.stats.levels import Level
from stepwatch.text.explanation import explain
from support.regression import rate_leaps, readings, regress, regressor
from support.watching import fit, loader_of, same_weights


def spikes(watched):
    return [incident for incident in watched.incidents if incident.rule == "loss-spike"]


def with_sentinels(*samples):
    x, y = readings()
    y[[*samples]] = -9999
    return x, y


@pytest.mark.parametrize("options", [{}, {"accumulation": 4}, {"scaler": True}], ids=str)
def test_an_outlying_target_is_named_and_the_run_is_untouched(watch, options):
    def train():
        scaler = {"scaler": torch.amp.GradScaler("cpu")} if "scaler" in options else {}
        return regress(regressor(), loader_of(*with_sentinels(803)), **options | scaler)

    watched = watch(train)
    (spike,) = spikes(watched)
    assert (spike.step, spike.samples, spike.field, spike.severity) == (101, [803], "1", "warning")
    assert "holds -9999, where 100 batches before it lay in" in spike.summary
    assert "without it, the loss is" in explain(spike)
    assert same_weights(watched.result, train())


def test_repeats_are_one_incident_and_the_samples_of_a_batch_are_ranked(watch):
    x, y = with_sentinels(643, 1100)
    y[645] = -30_000
    (spike,) = spikes(watch(lambda: regress(regressor(), loader_of(x, y))))
    assert (spike.samples, spike.occurrences) == ([645, 643, 1100], 2)
    assert "their shares of the excess loss, in that order: 90%, 10%" in spike.evidence


def test_a_tiny_value_that_the_loss_divides_by_is_named(watch):
    x, y = readings()
    targets = torch.stack([y.flatten(), 0.5 + torch.rand(len(y))], 1)
    targets[803, 1] = 1e-7

    def weighted(output, given):
        return ((output.flatten() - given["value"]) ** 2 / given["variance"]).mean()

    samples = [
        (features, {"value": value, "variance": variance})
        for features, (value, variance) in zip(x, targets, strict=True)
    ]
    (spike,) = spikes(watch(lambda: fit(regressor(), DataLoader(samples, 8), weighted)))
    assert (spike.samples, spike.field) == ([803], "1.variance")
    assert "holds 1e-07, where 100 batches before it lay in 0.5" in spike.summary


def test_a_spike_that_shows_only_in_the_gradient(watch):
    class Periodic(nn.Linear):
        def forward(self, x):
            return super().forward(x).sin()

    x, y = readings()
    x[803, 2] = 1e7
    (spike,) = spikes(watch(lambda: regress(nn.Sequential(Periodic(6, 8), nn.Linear(8, 1)), loader_of(x, y))))
    assert (spike.samples, spike.summary[:23]) == ([803], "the gradient norm leapt")


@pytest.mark.parametrize("documents", [1, 3], ids=["one-in-a-batch", "packed"])
def test_a_document_of_ordinary_tokens_in_no_order(watch, documents):
    torch.manual_seed(0)
    texts = (torch.randint(16, (130 * documents, 1)) + torch.randint(1, 3, (130 * documents, 40)).cumsum(1)) % 16
    texts[bad := 120 * documents + 1] = torch.randint(16, (40,))

    def train():
        model = nn.Embedding(16, 16)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for tokens in DataLoader([*texts], documents, collate_fn=lambda rows: torch.cat(rows)[None]):
            optimizer.zero_grad()
            F.cross_entropy(model(tokens[0, :-1]), tokens[0, 1:]).backward()
            optimizer.step()

    (spike,) = spikes(watch(train))
    assert (spike.samples, spike.field) == ([bad], None)


def test_with_no_loader_a_bad_target_is_found_by_its_row(watch):
    x, y = with_sentinels(803)
    batches = ((x[at : at + 8], y[at : at + 8]) for at in range(0, len(x), 8))
    (spike,) = spikes(watch(lambda: regress(regressor(), batches)))
    assert (spike.rows, spike.samples) == ([3], [803])


def test_a_leap_of_the_learning_rate_blames_no_sample(watch):
    (spike,) = spikes(watch(lambda: regress(regressor(), loader_of(*readings()), before_step=rate_leaps(100))))
    assert (spike.samples, spike.suspects) == ([], [])
    assert "leapt at step 101" in spike.summary
    assert "the learning rate rose from 0.01 to 3" in spike.summary
    assert "with the present weights it has" in explain(spike)
    assert "the weights that grew most" in explain(spike)
    assert "the updates grew: from step" in explain(spike)


@pytest.mark.parametrize(
    "rate_at",
    [lambda step: 0.05 if step < 100 else -0.05, lambda step: 0.05 * 1.03 ** max(step - 80, 0)],
    ids=["ascent", "growing rate"],
)
def test_a_loss_that_climbs_steadily_is_a_divergence_and_no_spike(watch, rate_at):
    def train():
        batches, model = loader_of(*readings(2400)), nn.Linear(6, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for step, (x, y) in enumerate(batches, 1):
            optimizer.param_groups[0]["lr"] = rate_at(step)
            optimizer.zero_grad()
            (loss := F.mse_loss(model(x), y)).backward()
            optimizer.step()
            if loss > 1e12:
                break

    rules = [incident.rule for incident in watch(train).incidents]
    assert "divergence" in rules and "loss-spike" not in rules


def test_weights_that_go_wrong_for_only_some_samples_blame_none(watch):
    x, y = readings()
    x[:, 5] = (torch.arange(len(x)) % 8 == 3).float()
    model = regressor()

    def spoil(step, optimizer):
        if step == 100:
            model[0].weight[:, 5] = 1e4

    (spike,) = spikes(watch(lambda: regress(model, loader_of(x, y), before_step=spoil)))
    assert spike.samples == []
    assert "leapt at step 100" in spike.summary


def test_an_outlier_that_the_loss_ignores_is_not_blamed_for_a_leap(watch):
    x, y = readings()
    unused = torch.rand(len(x))
    unused[803] = 1e6

    def train():
        batches = (batch[:2] for batch in loader_of(x, y, unused))
        regress(regressor(), batches, before_step=rate_leaps(100))

    assert [spike.samples for spike in spikes(watch(train))] == [[]]


def test_a_new_task_and_a_layer_that_is_reset_are_no_spikes(watch):
    def train():
        model, (x, y) = regressor(), readings(2000)
        y[1400:] = 1 - y[1400:]
        regress(model, loader_of(x, y), before_step=lambda step, _: step == 90 and model[2].reset_parameters())

    assert spikes(watch(train)) == []


def test_a_new_loader_with_larger_targets_is_no_spike(watch):
    def train():
        model, (x, y) = regressor(), readings(3200)
        for scale in (1, 70):
            regress(model, loader_of(x, y * scale, batch_size=32))

    assert spikes(watch(train)) == []


@pytest.mark.parametrize(("value", "count"), [(80, 0), (-99_999, 1)])
def test_a_target_that_is_mostly_zero_is_learnt_from_and_a_sentinel_is_not(watch, value, count):
    x, y = readings(3200)
    y.zero_()[2500] = value
    assert len(spikes(watch(lambda: regress(regressor(), loader_of(x, y, batch_size=32))))) == count


def test_the_rule_can_be_switched_off(watch, monkeypatch):
    monkeypatch.setenv("STEPWATCH_RULES", "loss-spike=off")
    assert spikes(watch(lambda: regress(regressor(), loader_of(*with_sentinels(803))))) == []


SERIES = {
    "log-normal": lambda rng: rng.lognormvariate(0, 1.5),
    "power law": lambda rng: rng.paretovariate(2),
    "either sign": lambda rng: rng.gauss(0, 1) * rng.expovariate(1),
    "mostly 0": lambda rng: max(0, rng.gauss(-0.5, 1)),
    "always 0": lambda rng: 0.0,
}


@pytest.mark.parametrize("name", SERIES)
def test_a_heavy_tail_stays_within_the_limit_and_a_sentinel_does_not(name):
    rng, level = random.Random(0), Level(1.5, 1)
    for number in range(100):
        block = [SERIES[name](rng) for _ in range(32)]
        assert number < 2 or max(block) <= level.limit()
        level.learn(block)
    assert level.limit() == math.inf if name == "always 0" else level.limit() < 1e6


SCRIPT = """
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    torch.manual_seed(0)
    x = torch.randn(400, 4)
    y = x.sum(1, keepdim=True) + torch.randn(400, 1) / 5
    y[303] = -9999
    model = torch.nn.Linear(4, 1)
    for x, y in DataLoader(TensorDataset(x, y), 8):
        model.zero_grad()
        (model(x) - y).square().mean().backward()
        for weight in model.parameters():
            weight.data -= 0.05 * weight.grad
"""


def test_a_spike_replays_until_it_is_mended(workspace):
    workspace.write("train.py", SCRIPT)
    said = workspace.stepwatch("run", "train.py").stderr
    (spike,) = workspace.incidents()
    assert f"stepwatch replay {spike['id'][:8]}" in said
    assert json.loads(workspace.stepwatch("replay", "--json", "last").stdout)["verdict"] == "reproduced"
    workspace.write("train.py", SCRIPT.replace("- y)", "- y.clamp(-9, 9))"))
    assert json.loads(workspace.stepwatch("replay", "--json", "last").stdout)["verdict"] == "no longer fails"


def test_the_first_sample_of_a_rare_class_is_no_spike(watch):
    def train():
        model, labels = nn.Linear(6, 1), torch.zeros(1600, 1)
        labels[1403] = 1
        loss_of = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(100.0))
        fit(model, loader_of(torch.rand(1600, 6), labels, batch_size=16), loss_of)

    assert spikes(watch(train)) == []


def test_a_rare_task_with_larger_targets_is_no_spike(watch):
    def train():
        x, y = readings()
        usual, rare = iter(loader_of(x, y)), iter(loader_of(x[:16], 1000 + y[:16]))
        regress(regressor(), (next(rare if step == 100 else usual) for step in range(104)))

    assert spikes(watch(train)) == []


@pytest.mark.parametrize("seed", [1, 7])
def test_rare_claims_with_a_heavy_tail_among_zeros_are_no_spikes(watch, seed):
    def train():
        torch.manual_seed(seed)
        x, y = torch.randn(6000, 8), (torch.rand(6000, 1) < 0.03) * (torch.randn(6000, 1) * 1.3).exp()
        model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for inputs, targets in loader_of(x[:1600], y[:1600], batch_size=16):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()

    assert spikes(watch(train)) == []


def test_a_guilty_sample_that_returns_to_a_harmed_model_is_the_same_incident(watch):
    def train():
        features = torch.randn(2048, 8)
        targets = features.sum(1).abs() + 5
        targets[700] = 1e-6
        model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
        batches = loader_of(features, targets, batch_size=32, shuffle=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        fit(model, batches, lambda out, y: ((out[:, 0] - y).abs() / y).mean(), 3, optimizer)

    assert [spike.samples for spike in spikes(watch(train))] == [[700]]


def test_a_kl_term_that_is_switched_on_with_a_weight_below_one_is_no_harm(watch):
    def train():
        encoder, decoder = (nn.Sequential(nn.Linear(a, 32), nn.ReLU(), nn.Linear(32, b)) for a, b in [(10, 8), (4, 10)])
        optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 3e-3)
        batches = loader_of(torch.randn(800, 2) @ torch.randn(2, 10), batch_size=16, shuffle=True)
        for weight in (0.0, 0.0, 0.0, 0.0, 0.9, 0.9):
            for (x,) in batches:
                mean, spread = encoder(x).chunk(2, 1)
                error = F.mse_loss(decoder(mean + torch.randn_like(mean) * (spread / 2).exp()), x)
                optimizer.zero_grad()
                (error + weight * (mean**2 + spread.exp() - 1 - spread).sum(1).mean()).backward()
                optimizer.step()

    assert watch(train, on_fault="recover").incidents == []


def test_the_first_positive_of_one_among_several_labels_is_no_spike(watch):
    def train():
        labels = torch.stack([torch.arange(1600.0) % 2, (torch.arange(1600) == 1403).float()], 1)
        loss_of = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1, 1600.0]))
        fit(nn.Linear(6, 2), loader_of(torch.rand(1600, 6), labels, batch_size=16), loss_of)

    assert spikes(watch(train)) == []


def test_a_second_task_of_the_same_length_with_larger_targets_is_not_dropped(watch):
    def train():
        (x, y), model = readings(), regressor()
        optimizer = torch.optim.Adam(model.parameters(), 0.002)
        for targets in (y, 20 * y + 500):
            fit(model, loader_of(x, targets), lambda out, y: F.mse_loss(out.view_as(y), y), 1, optimizer)

    assert spikes(watch(train, on_fault="recover")) == []


@pytest.mark.parametrize(("reward", "count"), [(100, 0), (-99_999, 1)])
@pytest.mark.parametrize("detaches", [False, True])
def test_a_first_reward_is_learnt_from_and_a_sentinel_is_not(watch, reward, count, detaches):
    def train():
        model = nn.Linear(6, 1)
        nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(160):
            states, rewards = torch.rand(32, 6), torch.full((32, 1), -0.1)
            rewards[5] += reward * (step == 150)
            with torch.set_grad_enabled(detaches):
                targets = rewards + 0.5 * model(torch.rand(32, 6)).detach()
            optimizer.zero_grad()
            F.mse_loss(model(states), targets).backward()
            optimizer.step()

    assert len(spikes(watch(train))) == count


def test_a_long_document_under_a_summed_loss_is_no_spike(watch):
    def train():
        documents = [torch.randint(20, (3000 if number == 700 else 5 + number % 11,)) for number in range(800)]
        batches = DataLoader(documents, 4, collate_fn=lambda part: (torch.cat(part)[:-1], torch.cat(part)[1:]))
        model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
        fit(model, batches, nn.CrossEntropyLoss(reduction="sum"), optimizer=torch.optim.Adam(model.parameters()))

    assert watch(train).incidents == []


@pytest.mark.parametrize("on_fault", ["report", "recover"])
def test_a_sentinel_in_a_series_is_found_among_the_inputs_and_the_targets_of_its_windows(watch, on_fault):
    torch.manual_seed(0)
    series = torch.sin(torch.arange(804) / 9)
    series[500] = -2500
    windows = series.unfold(0, 5, 1)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
    optimizer, loader = torch.optim.Adam(model.parameters(), 0.003), loader_of(windows[:, :4], windows[:, 4:])
    (spike,) = watch(lambda: fit(model, loader, F.mse_loss, optimizer=optimizer), on_fault=on_fault).incidents
    # A window whose value meets a weight near 0 does little harm.
    assert (spike.rule, spike.step) == ("loss-spike", 63) and {496} < {*spike.samples} <= {496, 497, 498, 499, 500}


def test_the_rates_of_optimizers_that_take_turns_are_not_taken_for_a_leap(watch):
    def train():
        model, log_weight = regressor(), torch.zeros(1, requires_grad=True)
        optimizers = torch.optim.Adam(model.parameters(), 0.003), torch.optim.Adam([log_weight], 0.15)
        for x, y in loader_of(*readings()):
            size = (output := model(x).view_as(y)).square().mean()
            losses = F.mse_loss(output, y) + log_weight.exp().detach() * size, -log_weight * (size.detach() + 10)
            for optimizer, loss in zip(optimizers, losses, strict=True):
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

    (spike,) = spikes(watch(train))
    assert "learning rate rose" not in explain(spike)


def test_a_spike_that_two_backward_passes_of_a_step_show_is_one_incident(watch):
    def train():
        model = regressor()
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for x, y in loader_of(*with_sentinels(803)):
            optimizer.zero_grad()
            F.mse_loss(model(x).view_as(y), y).backward()
            model(x).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()

    assert [(spike.samples, spike.occurrences) for spike in spikes(watch(train))] == [([803], 1)]


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_code_for_missing_targets_in_many_batches_is_found_from_the_first_step(watch, is_masked):
    missing = [*range(3, 1200, 24)]

    def loss_of(output, target):
        errors = (output.view_as(target) - target).square()
        return (errors[target != -9999] if is_masked else errors).mean() * 100

    def train():
        model = regressor()
        return fit(model, loader_of(*with_sentinels(*missing)), loss_of, optimizer=torch.optim.Adam(model.parameters()))

    watched = watch(train)
    found = [(spike.step, spike.samples[0], {*spike.samples} <= {*missing}) for spike in spikes(watched)]
    assert found == ([] if is_masked else [(1, 3, True)])
    assert same_weights(watched.result, train())


def test_an_overflow_points_back_to_an_outlier_of_the_first_steps(watch):
    x, y = readings()
    y[35] = -7e7
    fault = watch(lambda: fit(regressor(), loader_of(x, y), lambda out, y: F.mse_loss(out.view_as(y), y))).fault
    assert any(line.startswith("an earlier batch held -7e+07 in field 1") for line in fault.evidence)


def test_a_masked_code_beside_a_large_target_is_not_its_cause(watch):
    class Masking(nn.Linear):
        def forward(self, x):
            return super().forward(x.masked_fill(x == -999, 0))[:, 0]

    x, y = torch.randn(320, 4), torch.randn(320)
    x[::10, 2], y[0] = -999, 60
    assert spikes(watch(lambda: fit(Masking(4, 1), loader_of(x, y), F.mse_loss))) == []


def test_a_frozen_backbone_with_no_loader_is_not_taken_for_reinforcement_learning(watch):
    def train():
        backbone, head = nn.Linear(4, 8).requires_grad_(False), nn.Linear(8, 1)
        optimizer, total = torch.optim.SGD(head.parameters(), 0.05), 0
        for step in range(260):
            x = torch.randn(16, 4)
            y = x[:, :1] + 0.1 * torch.randn(16, 1)
            y[3] += 150 * (step == 250)
            loss = F.mse_loss(head(backbone(x)), y)
            total += loss.detach()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    assert [spike.step for spike in spikes(watch(train))] == [251]


def test_a_loss_that_explodes_from_the_start_is_not_put_on_a_batch(watch):
    def train():
        x, weight = torch.linspace(1, 100, 50), torch.ones((), requires_grad=True)
        for _ in range(10):
            (x * weight).square().mean().backward()
            weight.data -= 0.005 * weight.grad
            weight.grad = None

    assert "loss-spike" not in [incident.rule for incident in watch(train).incidents]


@pytest.mark.parametrize("on_fault", ["report", "recover"])
def test_outliers_that_batch_norm_hides_from_the_loss(watch, on_fault):
    model, features = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 1)), torch.randn(800, 6)
    features[[403, 427] if on_fault == "recover" else 403] *= 1e5

    def train():
        fit(model, loader_of(features, features), lambda output, _: 1 + output.mean().square() + 1e-3 * output.sum())

    (warning,) = watch(train, on_fault=on_fault).incidents
    assert "buffer 0.running_var leapt" in warning.summary
    is_sound = bool(model[0].running_var.max() < 10)
    assert (warning.samples, is_sound) == (([403, 427], True) if on_fault == "recover" else ([403], False))


def test_an_absurd_value_that_a_quantiser_clamps_and_keeps_in_its_range(watch):
    class Quantised(nn.Linear):
        def forward(self, x):
            self.reach.lerp_(x.abs().max(), 0.01)
            return super().forward(x.clamp(-3, 3))

    model, x = Quantised(6, 4), torch.randn(400, 6)
    model.register_buffer("reach", torch.tensor(2.5))
    x[301, 1] = -9999
    (spike,) = watch(lambda: fit(model, loader_of(x, torch.randint(4, (400,))))).incidents
    assert spike.samples == [301] and spike.summary.startswith("buffer reach leapt")


def test_a_buffer_that_leaps_with_no_outlying_value_is_no_spike(watch):
    class Annealed(nn.Linear):
        def forward(self, x):
            self.weight_of_a_term.fill_(1 if next(steps) < 50 else 1e4)
            return super().forward(x)

    model, steps = Annealed(6, 4), iter(range(100))
    model.register_buffer("weight_of_a_term", torch.ones(1))
    assert watch(lambda: fit(model, loader_of(torch.randn(800, 6), torch.randint(4, (800,))))).incidents == []


@pytest.mark.parametrize("on_fault", ["report", "recover"])
def test_a_new_head_for_targets_in_larger_units_is_no_harm(watch, on_fault):
    def train():
        model, x = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(800, 6)
        fit(model, loader_of(x, x[:, :1]), F.mse_loss, optimizer=torch.optim.Adam(model.parameters(), 0.003))
        model[2], loader = nn.Linear(16, 1), loader_of(x, 300 + 100 * x[:, :1])
        fit(model, loader, F.mse_loss, optimizer=torch.optim.Adam(model.parameters(), 0.1))

    assert "loss-spike" not in [incident.rule for incident in watch(train, on_fault=on_fault).incidents]
