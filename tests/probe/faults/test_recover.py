"""on_fault = recover."""

import copy
import json
import math
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stepwatch import TrainingStopped
from stepwatch.demo import train_corrupt_digits
from stepwatch.probe.faults import good_states
from support import trainers
from support.regression import error_of, rate_leaps, readings, regress, regressor
from support.watching import classification, fit, is_finite, loader_of, network, same_weights

RANKS = Path(__file__).parents[2] / "scripts" / "recovering_ranks.py"
GOOD_ENOUGH = 0.08


@pytest.fixture(autouse=True)
def copies_at_fixed_steps(monkeypatch):
    monkeypatch.setattr(good_states, "TIME_BUDGET", math.inf)


def actions(watched):
    return [(action.step, action.kind) for incident in watched.incidents for action in incident.actions]


def test_a_healthy_run_is_bit_identical(watch):
    def train():
        return regress(regressor(norm=True), loader_of(*readings(), shuffle=True), accumulation=2)

    watched = watch(train, on_fault="recover")
    assert same_weights(watched.result, train())
    assert watched.incidents == []


@pytest.mark.parametrize("scaled", [False, True])
def test_a_spike_is_dropped_as_if_its_batch_were_not_there(watch, scaled):
    x, y = readings()
    x[803, 0], y[803] = 30, -9999

    def train(batches):
        return regress(regressor(norm=True), batches, scaler=torch.amp.GradScaler("cpu") if scaled else None)

    watched = watch(lambda: train(loader_of(x, y)), on_fault="recover")
    without = train([batch for number, batch in enumerate(loader_of(x, y), 1) if number != 101])
    watched.result[1].num_batches_tracked.copy_(without[1].num_batches_tracked)
    assert same_weights(watched.result, without)
    assert actions(watched) == [(101, "dropped")]


def test_bad_samples_stay_out_and_are_listed_for_the_next_run(watch, capsys):
    x, y = (part[:640] for part in readings())
    y[403], x[77, 1] = -9999, math.nan

    def train():
        return regress(regressor(), loader_of(x, y), epochs=3, accumulation=2)

    watched = watch(train, on_fault="recover")
    assert sorted((each.samples, each.occurrences) for each in watched.incidents) == [([77], 1), ([403], 1)]
    assert error_of(watched.result) < 2 * GOOD_ENOUGH
    said = capsys.readouterr().err
    assert "at step 52, recover dropped the update, and leaves sample 403 out from now on" in said
    assert watch(train, exclude=re.search(r"--exclude (/\S+|\w:\S+)", said)[1]).incidents == []


def test_a_rollback_puts_back_the_weights_the_buffers_the_optimizer_and_the_scaler(watch):
    model, scaler, states = regressor(norm=True), torch.amp.GradScaler("cpu", 2.0, growth_interval=7), {}

    def before_step(step, optimizer):
        rate_leaps(100, 101)(step, optimizer)
        parts = [dict(model.named_parameters()), optimizer.state_dict()["state"], dict(model.named_buffers())]
        states[step] = copy.deepcopy([*parts, scaler.get_scale()])

    watched = watch(
        lambda: regress(model, loader_of(*readings()), scaler=scaler, before_step=before_step), on_fault="recover"
    )
    (action,) = watched.incidents[0].actions
    assert (action.kind, action.text[-7:]) == ("rolled back", "step 91")
    assert action.step - 91 < 50
    torch.testing.assert_close(states[action.step + 1][:2], states[91][:2], rtol=0, atol=0)
    # The copy was taken after that step's forward pass, and the scaler has since counted one more step.
    torch.testing.assert_close(states[action.step + 1][2:], states[92][2:], rtol=0, atol=0)


def spoil_the_optimizer(step, optimizer):
    if step == 100:
        next(iter(optimizer.state.values()))["exp_avg"][0, 0] = math.nan


def spoil_a_weight(step, optimizer):
    if step == 100:
        optimizer.param_groups[0]["params"][2].mul_(300)


@pytest.mark.parametrize("harm", [spoil_the_optimizer, spoil_a_weight])
def test_poisoned_state_is_rolled_back(watch, harm):
    watched = watch(lambda: regress(regressor(), loader_of(*readings()), before_step=harm), on_fault="recover")
    assert [kind for _, kind in actions(watched)] == ["rolled back"]
    assert error_of(watched.result) < GOOD_ENOUGH


def test_a_frozen_weight_is_rolled_back_only_if_it_is_spoilt(watch):
    class Centred(nn.Linear):
        def forward(self, x):
            self.centre.data.lerp_(x.mean(0), 0.1)
            return super().forward(x - self.centre)

    def train():
        model, (features, labels) = Centred(6, 4), classification(480)
        features[300, 0], model.centre = torch.nan, nn.Parameter(torch.zeros(6), requires_grad=False)
        model.steps = nn.Parameter(torch.zeros(()), requires_grad=False)
        return fit(model, (batch for batch in loader_of(features, labels) if model.steps.data.add_(1)))

    model = watch(train, on_fault="recover").result
    assert model.centre.isfinite().all() and model.steps == 60


def test_it_gives_up_with_good_weights_when_the_harm_keeps_coming_back(watch):
    model = regressor()
    watched = watch(
        lambda: regress(model, loader_of(*readings()), epochs=2, before_step=rate_leaps(100)),
        on_fault="recover",
        raises=TrainingStopped,
    )
    assert re.search("the harm came back after 2 rollbacks.*the learning rate rose from 0.01 to 3", str(watched.error))
    assert [kind for _, kind in actions(watched)][-1] == "gave up"
    assert error_of(model) < GOOD_ENOUGH


def test_it_gives_up_when_the_share_of_bad_samples_shows_a_bug(watch, capsys):
    x, y = readings()
    x[3::12, 0] = math.nan
    watched = watch(lambda: regress(regressor(), loader_of(x, y)), on_fault="recover", raises=TrainingStopped)
    assert "9% of the samples are bad" in str(watched.error)
    assert "--exclude" not in capsys.readouterr().err


def test_it_gives_up_when_a_bug_takes_a_few_more_samples_in_each_epoch(watch):
    def train():
        model, (x, y) = network(), classification(240)
        loader, optimizer = loader_of(x, y), torch.optim.SGD(model.parameters(), 0.05)
        for epoch in range(8):
            x[epoch::60, 0] = math.nan
            fit(model, loader, optimizer=optimizer)

    assert "8% of the samples are bad" in str(watch(train, on_fault="recover", raises=TrainingStopped).error)


def test_with_no_room_for_copies_it_says_so_and_still_drops_spikes(watch, monkeypatch, capsys):
    monkeypatch.setenv("STEPWATCH_ROLLBACK_MEMORY_MB", "0.001")
    x, y = readings()
    y[803] = -9999
    assert actions(watch(lambda: regress(regressor(), loader_of(x, y)), on_fault="recover")) == [(101, "dropped")]
    assert capsys.readouterr().err.count("recover cannot roll back: it needs") == 1


def test_the_demos_second_act_reaches_its_usual_accuracy(workspace):
    done = workspace.stepwatch("demo", "--on-fault", "recover", "--no-dashboard")
    assert float(re.findall(r"validation accuracy ([\d.]+)%", done.stdout)[-1]) > 80
    named = {
        sample for incident in workspace.incidents() for sample in incident["samples"] + incident["skipped_samples"]
    }
    assert named == {*train_corrupt_digits.RANDOM_BYTES, *train_corrupt_digits.FAILED_TO_DECODE}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("train", [trainers.with_lightning, trainers.with_ignite, trainers.with_transformers])
def test_under_a_trainer(watch, tmp_path, monkeypatch, train):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trainers, "network", lambda: torch.nn.Linear(6, 4))
    job = trainers.Job(tmp_path)
    features, _ = job.training = classification(320)
    features[[100, 200, 300]] *= -1e5
    watched = watch(lambda: train(job), on_fault="recover")
    (spike,) = watched.incidents
    assert sorted(spike.samples) == [100, 200, 300]
    assert {action.kind for action in spike.actions} == {"dropped"}
    assert is_finite(watched.result)


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")
def test_all_ranks_act_together(workspace):
    done = workspace.python(RANKS)
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((workspace.folder / f"outcomes-{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert first["healthy"] == first["bare"]
    assert all(outcome["loss"] < GOOD_ENOUGH for outcome in first.values())
    assert [name for name, outcome in first.items() if outcome["error"]] == ["schedule"]
    found = {
        each["run_name"]: (each["samples"], sorted({action["kind"] for action in each["actions"]}))
        for each in workspace.incidents()
        if each["rule"] != "divergence"
    }
    assert found == {
        "spike": ([803], ["dropped"]),
        "nan": ([803], []),
        "glitch": ([], ["rolled back"]),
        "schedule": ([], ["gave up", "rolled back"]),
    }


def test_a_nan_that_the_steps_are_given_rolls_no_weights_back(watch):
    def train():
        steps = iter(range(999))

        def loss_of(output, labels):
            queue = torch.from_numpy(np.full(4, np.nan if 20 <= next(steps) < 25 else 0, np.float32))
            return F.cross_entropy(output + queue, labels)

        return fit(network(), loader_of(*classification(320)), loss_of)

    watched = watch(train, on_fault="recover")
    assert (watched.fault.rule, actions(watched), is_finite(watched.result)) == ("nonfinite-input", [], True)


def test_a_rollback_does_not_undo_the_scripts_own_loading_of_weights(watch):
    def sweep():
        model = regressor()
        start = copy.deepcopy(model.state_dict())

        def before_step(step, optimizer):
            if step == 120:
                model.load_state_dict(start)
            if step == 122:
                optimizer.state[model[0].weight]["exp_avg"][0] = math.nan

        regress(model, loader_of(*readings()), before_step=before_step)

    (rollback,) = (action for each in watch(sweep, on_fault="recover").incidents for action in each.actions[-1:])
    assert rollback.text.endswith("back to the beginning of step 120")


def test_a_bad_sample_does_not_take_its_namesake_in_another_dataset_with_it(watch):
    (x, y), seen = classification(), []
    spoilt = x.clone()
    spoilt[20] = math.nan

    def train():
        model, source, target = network(), loader_of(spoilt, y), loader_of(x, y)
        for _ in range(2):
            fit(model, source)
            seen.clear()
            for batch in target:
                fit(model, [batch])
                seen.append(batch[0])

    assert watch(train, on_fault="recover").fault.occurrences == 1
    assert torch.equal(torch.cat(seen), x)


def test_a_bad_label_is_survived_after_a_part_of_the_model_has_prepared_the_batch(watch):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.prepare, self.body = torch.nn.Flatten(), network()

        def forward(self, x, labels):
            return F.cross_entropy(self.body(x), labels)

    def train():
        model, (features, labels) = Model(), classification()
        optimizer, labels[50] = torch.optim.SGD(model.parameters(), 0.1), 9
        for x, y in loader_of(features, labels):
            model(model.prepare(x), y).backward()
            optimizer.step()

    assert watch(train, on_fault="recover").fault.samples == [50]


def test_weights_that_are_swapped_out_and_back_leave_a_rollback_possible(watch):
    def train():
        model = regressor()

        def before_step(step, optimizer):
            if step == 100:
                model[0].weight.mul_(30)
            if step == 103:
                own = copy.deepcopy(model.state_dict())
                model.load_state_dict({name: value / 2 for name, value in own.items()})
                model.load_state_dict(own)

        return regress(model, loader_of(*readings()), epochs=2, before_step=before_step)

    assert [kind for _, kind in actions(watch(train, on_fault="recover"))] == ["rolled back"]


def test_it_says_that_it_cannot_go_on_where_a_library_raises_on_a_nan(watch):
    def loss_of(output, labels):
        return -torch.distributions.Categorical(logits=output).log_prob(labels).mean()

    features, labels = classification()
    features[13, 0] = torch.nan
    watched = watch(lambda: fit(network(), loader_of(features, labels), loss_of), raises=ValueError, on_fault="recover")
    assert watched.fault.samples == [13] and "recover cannot go on" in watched.text


@pytest.mark.parametrize(
    "loss_of",
    [lambda output, y: (output.flatten() * y).sum() / y.sum(), lambda output, y: output[y > 0].mean() * output.mean()],
    ids=["a count of 0", "nothing selected"],
)
def test_batches_with_no_labelled_row_roll_nothing_back(watch, loss_of):
    x, is_labelled = torch.rand(200, 6), (torch.arange(200) % 40 == 0).float()
    watched = watch(lambda: fit(nn.Linear(6, 1), loader_of(x, is_labelled), loss_of), on_fault="recover")
    assert is_finite(watched.result) and not watched.fault.actions


def test_a_harmed_buffer_is_rolled_back(watch):
    model = regressor()
    model.register_buffer("variance", torch.ones(()))

    def batches():
        for step, batch in enumerate(loader_of(*readings())):
            if step == 120:
                model.variance.fill_(-1)
            yield batch

    def loss_of(output, y):
        return F.mse_loss(output.view_as(y), y) / model.variance.sqrt()

    watched = watch(lambda: fit(model, batches(), loss_of), on_fault="recover")
    assert [action.kind for action in watched.fault.actions] == ["rolled back"] and model.variance == 1


class ActNorm(nn.Linear):
    """It takes its bias from the first batch."""

    def __init__(self):
        super().__init__(6, 4)
        self.register_buffer("is_set", torch.tensor(False))

    def forward(self, x):
        if not self.is_set:
            self.bias.data.copy_(-x.mean(0)[:4])
            self.is_set.fill_(True)
        return super().forward(x)


class WithBank(nn.Linear):
    def __init__(self):
        super().__init__(6, 4)
        self.register_buffer("bank", torch.zeros(20_000, 6))

    def forward(self, x):
        self.bank.lerp_(x.mean(0), 0.1)
        return super().forward(x - self.bank.mean(0))


class Stateful(nn.Linear):
    def __init__(self):
        super().__init__(6, 4)
        self.hidden, self.calls = None, 0

    def forward(self, x):
        output = super().forward(x) + (self.hidden / 10 if self.calls else 0)
        self.hidden, self.calls = output.detach(), self.calls + 1
        return output


@pytest.mark.parametrize("kind", [ActNorm, WithBank, Stateful])
def test_a_model_that_the_very_first_batch_spoils_is_saved(watch, kind):
    model, (features, labels) = kind(), classification(160)
    features[3, 0] = torch.nan
    watched = watch(lambda: fit(model, loader_of(features, labels)), on_fault="recover")
    assert watched.fault.samples == [3]
    assert model(features[8:16]).isfinite().all()


def test_a_lazy_model_is_copied_without_an_error(watch):
    model = nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(4))
    assert watch(lambda: fit(model, loader_of(*classification())), on_fault="recover").incidents == []


def test_weights_that_the_script_moves_before_the_first_update_are_rolled_back(watch):
    model, (features, labels) = nn.Linear(6, 4), classification(160)
    features[3, 0] = torch.nan

    def train_with_sam():
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in loader_of(features, labels):
            F.cross_entropy(model(x), y).backward()
            model.weight.data += (ascent := 0.05 * model.weight.grad)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            model.weight.data -= ascent
            optimizer.step()
            optimizer.zero_grad()

    watched = watch(train_with_sam, on_fault="recover")
    assert watched.fault.samples == [3] and actions(watched) == [(1, "rolled back")] and is_finite(model)


def test_a_weight_that_the_first_forward_pass_sets_is_not_said_to_have_been_bad_before(watch):
    class Scaled(nn.Linear):
        def forward(self, x):
            self.weight.data /= x.std(0)
            return super().forward(x)

    features, labels = classification(16)
    features[:8, 2] = 0
    fault = watch(lambda: fit(Scaled(6, 4), loader_of(features, labels))).fault
    assert "since the model was first called" in fault.summary and "not to blame" not in str(fault.evidence)
