"""A step that computes one value from several batches blames the right one's sample."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, default_collate

from support.watching import fit, network

GUILTY = 35
FAULTS = {
    "NaN": (torch.nan, 0, None),
    "log of 0": (0.0, 0, None),
    "label": (0.5, 4, IndexError),
    "a distribution's check": (2.0, 0, ValueError),
}


def samples(count, value=0.5, label=0, at=GUILTY):
    x, y = 0.1 + 0.8 * torch.rand(count, 6), torch.arange(count) % 4
    x[at, 2], y[at] = value, label
    return TensorDataset(x, y)


class Model(nn.Linear):
    def forward(self, x):
        torch.distributions.Bernoulli(x.nan_to_num())
        return super().forward(x.log())


def joined(groups):
    return ([*map(torch.cat, zip(*group, strict=True))] for group in groups)


def two_loaders(data, size):
    return joined(zip(DataLoader(samples(56), size, shuffle=True), DataLoader(data, size, shuffle=True), strict=False))


def gathered(data, size):
    return joined(zip(*[iter(DataLoader(data, size))] * 3, strict=True))


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("feed", [two_loaders, gathered])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_sample_is_found_in_joined_batches(watch, fault, feed, size):
    value, label, error = FAULTS[fault]
    watched = watch(lambda: fit(Model(6, 4), feed(samples(48, value, label), size)), raises=error)
    assert watched.incidents[0].samples == [GUILTY]


def test_a_sample_of_an_earlier_batch_is_named_and_offers_no_replay(watch):
    def train():
        optimizer, earlier = torch.optim.SGD((model := network()).parameters(), 0.01), torch.ones(1, 6)
        for x, _ in DataLoader(samples(48, 0.0), 8):
            (model(x).mean() + model(earlier.log()).mean()).backward()
            optimizer.step()
            earlier = x

    fault = watch(train).fault
    assert (fault.step, fault.samples, fault.replayable) == (6, [GUILTY], False)


def test_the_second_loaders_short_last_batch_is_the_cause(watch):
    def train():
        model = network()
        for (first, _), (second, _) in zip(DataLoader(samples(48), 8), DataLoader(samples(45), 8), strict=True):
            F.mse_loss(model(first), model(second)).backward()

    with pytest.warns(UserWarning):
        fault = watch(train, raises=RuntimeError).fault
    assert "last batch, with 5 of the usual 8" in fault.evidence[0] and "drop_last=True" in fault.fix


def test_a_spike_is_traced_into_the_second_loader(watch):
    def train():
        optimizer = torch.optim.Adam((model := network()).parameters())
        first, second = torch.randn(2, 800, 6)
        second[700] *= 1e-5
        for (x,) in joined(zip(*(DataLoader(TensorDataset(each), 8) for each in (first, second)), strict=True)):
            optimizer.zero_grad()
            ((model(x) - 1) ** 2 / x.norm(dim=1, keepdim=True)).mean().backward()
            optimizer.step()

    (spike,) = watch(train).incidents
    assert (spike.rule, spike.samples) == ("loss-spike", [700])


def test_a_collate_function_that_carries_samples_over_names_no_innocent_one(watch):
    left = []

    def collate(given):
        rows, left[:] = left + given[:-3], given[-3:]
        return default_collate(rows)

    assert not watch(lambda: fit(network(), DataLoader(samples(48, torch.nan), 12, collate_fn=collate))).fault.samples


def test_one_loss_over_a_whole_evaluation_gives_the_row_and_suspects_nobody(watch):
    def train():
        model = fit(network(), DataLoader(samples(48), 8)).eval()
        batches = iter(DataLoader(samples(64, label=4), 8))
        with torch.no_grad():
            ((scores, labels),) = joined([[(model(x), y) for x, y in itertools.islice(batches, 8)]])
            F.cross_entropy(scores, labels)

    fault = watch(train, raises=IndexError).fault
    assert (fault.samples, fault.suspects) == ([], []) and fault.evidence[0].endswith(f"its row {GUILTY}")
