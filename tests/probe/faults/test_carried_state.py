"""State in a plain attribute or a variable of the script's, which a bad sample spoils for the steps after it."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from support.watching import fit, is_finite, loader_of, same_weights

GUILTY = 45


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head, self.hidden = nn.LSTMCell(6, 5), nn.Linear(5, 4), None

    def forward(self, x):
        state = self.cell(x.log(), self.hidden)
        self.hidden = tuple(part.detach() for part in state)
        return self.head(state[0])


class Centred(nn.Linear):
    def __init__(self):
        super().__init__(6, 4)
        self.mean = torch.zeros(6)

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.log().mean(0)
        return super().forward(x - self.mean)


class CentredInPlace(Centred):
    def forward(self, x):
        self.mean.lerp_(x.log().mean(0), 0.1)
        return nn.Linear.forward(self, x - self.mean)


class Delayed(nn.Linear):
    """It uses half of each batch one step late."""

    def __init__(self):
        super().__init__(3, 4)
        self.previous = torch.zeros(8, 3)

    def forward(self, x):
        earlier, self.previous = self.previous, x[:, :3]
        return super().forward(x[:, 3:] + earlier)


def data(value=-1.0, at=GUILTY):
    torch.manual_seed(0)
    features = torch.rand(96, 6) + 0.1
    features[at, 0] = value
    return features, torch.arange(96) % 4


@pytest.mark.parametrize("kind", [Recurrent, Centred, CentredInPlace])
def test_skipping_a_step_takes_back_what_it_did_to_the_state(watch, kind):
    watched = watch(lambda: fit(kind(), loader_of(*data()), epochs=2), on_fault="skip")
    assert (watched.fault.op, watched.fault.samples) == ("log", [GUILTY])
    assert is_finite(watched.result)
    torch.manual_seed(0)
    model, batches = kind(), [*loader_of(*data())]
    assert same_weights(watched.result, fit(model, batches[:5] + batches[6:], epochs=2))


def test_state_with_a_graph_is_mended_before_the_script_reads_it(watch):
    class Cell(nn.Linear):
        def forward(self, x, hidden):
            self.hidden = (super().forward(x) + hidden).tanh()
            return self.hidden

    def train():
        cells = nn.ModuleList(Cell(6, 6) for _ in range(5))
        optimizer = torch.optim.SGD(cells.parameters(), 0.01)
        for cell in cells:
            cell.hidden = torch.zeros(8, 6)
        for x, _ in loader_of(*data(torch.nan)):
            optimizer.zero_grad()
            for cell in cells:
                x = cell(x, cell.hidden.detach())
            x.sum().backward()
            optimizer.step()
        return cells

    watched = watch(train, on_fault="skip")
    assert (watched.fault.samples, is_finite(watched.result)) == ([GUILTY], True)


def test_a_fault_in_the_first_step_is_skipped_too(watch):
    assert is_finite(watch(lambda: fit(Centred(), loader_of(*data(at=3))), on_fault="skip").result)


def test_a_nan_that_arises_in_the_state_is_traced_to_its_op(watch):
    class Spread(Centred):
        def forward(self, x):
            self.mean = (self.mean.square() + x.amin(0)).sqrt()
            return nn.Linear.forward(self, x / self.mean)

    fault = watch(lambda: fit(Spread(), loader_of(*data(-100.0)))).fault
    assert (fault.rule, fault.op, fault.samples) == ("nonfinite-forward", "sqrt", [GUILTY])


def test_a_nan_from_the_step_before_is_located_and_not_put_on_this_batch(watch):
    features, labels = data(torch.nan)
    watched = watch(lambda: fit(Delayed(), loader_of(features, labels)))
    assert (watched.fault.op, watched.fault.samples, watched.fault.suspects[0]) == ("add", [], GUILTY)
    assert "stepwatch replay" not in watched.text


def test_state_that_is_a_view_of_the_data_is_not_written_into(watch):
    class Remembering(nn.Linear):
        def forward(self, x):
            self.latest = x
            return super().forward(x)

    features, labels = data(torch.nan)
    watch(lambda: fit(Remembering(6, 4), zip(features.split(8), labels.split(8), strict=True)), on_fault="skip")
    assert features[GUILTY, 0].isnan()


def test_the_rest_of_a_skipped_step_still_has_the_graph_that_the_model_stored(watch):
    class Generator(nn.Linear):
        def forward(self, x):
            self.fake = super().forward(x)

    def train():
        generator, critic = Generator(6, 2), nn.Linear(2, 1)
        optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (critic, generator)]
        for x, _ in loader_of(*data(torch.nan)):
            generator(x)
            for optimizer in optimizers:
                optimizer.zero_grad()
                (critic(generator.fake.detach()) if optimizer is optimizers[0] else generator.fake).sum().backward()
                optimizer.step()
        return generator

    assert is_finite(watch(train, on_fault="skip").result)


def test_a_reported_fault_leaves_the_state_as_the_script_has_made_it(watch):
    assert watch(lambda: fit(Centred(), loader_of(*data()))).result.mean[0].isnan()


def test_a_tensor_that_has_escaped_from_a_transform_is_left_alone(watch):
    class Mapped(nn.Linear):
        def forward(self, x):
            def of_one(row):
                self.row = row * 2
                return F.linear(row, self.weight)

            return torch.vmap(of_one)(x)

    class Penalised(nn.Linear):
        def forward(self, x):
            def of_one(row):
                self.features = F.linear(row, self.weight).tanh()
                return self.features

            return super().forward(x) + torch.vmap(torch.func.jacrev(of_one))(x).sum(-1)

    for kind in (Mapped, Penalised):
        assert watch(lambda: fit(kind(6, 4), loader_of(*data(1.0)))).incidents == []  # noqa: B023


def test_a_check_does_not_take_a_spoilt_hidden_state_for_another_fault(workspace):
    script = workspace.write(
        "train.py",
        """
        import torch

        rows, cell, hidden = torch.ones(64, 2), torch.nn.GRUCell(2, 3), None
        rows[[9, 50], 0] = -1
        optimizer = torch.optim.SGD(cell.parameters())
        for x in torch.utils.data.DataLoader(rows, 4):
            optimizer.zero_grad()
            hidden = cell(x.log(), hidden)
            hidden.sum().backward()
            optimizer.step()
            hidden = hidden.detach()
        """,
    )
    result = json.loads(workspace.stepwatch("check", "--json", "--yes", script).stdout)
    assert ([each["sample"] for each in result["defects"]], result["faults"], result["complete"]) == ([9, 50], [], True)


@pytest.mark.parametrize(("missing", "suspects"), [([GUILTY], [GUILTY]), (range(5, 96, 8), [])])
def test_the_batch_that_may_have_spoilt_a_running_mean_is_only_a_guess(watch, missing, suspects):
    def train():
        model, targets, mean = nn.Linear(6, 1), torch.randn(96, 1), torch.zeros(1)
        targets[missing] = torch.nan
        for step, (x, y) in enumerate(loader_of(torch.randn(96, 6), targets)):
            fit(model, [(x, y.nan_to_num() - mean)], F.mse_loss)
            mean = 0.9 * mean + 0.1 * (y if step >= GUILTY // 8 else y.nan_to_num()).mean(0)

    fault = watch(train).fault
    assert (fault.step, fault.samples, fault.suspects[:1]) == (GUILTY // 8 + 2, [], suspects)


@pytest.mark.parametrize(
    ("spoil", "has_a_guess"), [("rows[37, 0] = torch.nan", True), ("factors[9] = torch.nan", False)]
)
def test_a_check_blames_no_sample_for_a_running_mean_that_is_spoilt(workspace, spoil, has_a_guess):
    script = workspace.write(
        "train.py",
        f"""
        import torch

        rows, factors, model, mean = torch.ones(64, 2), torch.ones(999), torch.nn.Linear(2, 1), torch.zeros(2)
        {spoil}
        optimizer = torch.optim.SGD(model.parameters())
        for step, x in enumerate(torch.utils.data.DataLoader(rows, 4)):
            optimizer.zero_grad()
            model(x.nan_to_num() - mean).sum().backward()
            optimizer.step()
            mean = x.mean(0) * factors[step] + 0.1 * mean
        """,
    )
    result = json.loads(workspace.stepwatch("check", "--json", "--yes", script).stdout)
    assert (result["defects"], len(result["faults"])) == ([], 1)
    assert any("cause: sample 37," in note for note in result["notes"]) is has_a_guess
