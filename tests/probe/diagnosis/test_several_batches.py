"""A step that computes one value from several batches blames the right one's sample."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, default_collate

from support.watching import fit, loader_of, network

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


@pytest.mark.parametrize("size", [1, 8])
def test_labels_that_are_joined_in_numpy_are_traced_to_their_loader(watch, size):
    pairs = zip(DataLoader(samples(56), size), DataLoader(samples(48, label=4), size), strict=False)
    batches = ((torch.cat([x, u]), torch.tensor(np.concatenate([y.numpy(), v.numpy()]))) for (x, y), (u, v) in pairs)
    fault = watch(lambda: fit(network(), batches), raises=IndexError).fault
    assert fault.samples == [GUILTY] and any("loader 2 of the 2" in line for line in fault.evidence)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_from_numpy_is_not_put_on_the_first_of_two_single_samples(watch):
    def train():
        optimizer = torch.optim.SGD((model := network()).parameters(), 0.01)
        for pair in zip(DataLoader(samples(56)), DataLoader(samples(48, -1.0)), strict=False):
            sum(model(torch.from_numpy(np.sqrt(x.numpy()))).sum() for x, _ in pair).backward()
            optimizer.step()

    fault = watch(train).fault
    assert (fault.step, fault.samples, fault.suspects) == (GUILTY + 1, [], [])


def test_where_loaders_take_turns_the_dataset_is_named(watch):
    loaders = [iter(DataLoader(each, 8)) for each in (samples(56), samples(48, label=4))]
    fault = watch(lambda: fit(network(), map(next, itertools.cycle(loaders))), raises=IndexError).fault
    assert fault.samples == [GUILTY] and "the batch is from TensorDataset, 48 samples" in fault.evidence


def test_an_error_in_a_batch_from_a_new_iterator_lies_in_the_loops_epoch(watch):
    def train():
        model, others = network(), [DataLoader(samples(40, label=4 * (at == 3), at=0), 8) for at in range(6)]
        for (x, y), other in zip(DataLoader(samples(48), 8), others, strict=True):
            first, labels = next(iter(other))
            (F.cross_entropy(model(first), labels) + F.cross_entropy(model(x), y)).backward()

    fault = watch(train, raises=IndexError).fault
    assert (fault.epoch, fault.step) == (1, 4)


def test_a_fault_is_explained_some_steps_later_in_a_loop_that_fetches_before_backward(watch):
    def train():
        optimizer = torch.optim.SGD((model := network()).parameters(), 0.01)
        x, _ = next(batches := iter(DataLoader(samples(64, 0.0), 4)))
        for step in range(1, 13):
            loss = (model(x) / x[:, :4]).mean()
            x, _ = next(batches)
            loss.backward()
            if step % 4 == 0:
                optimizer.step()

    fault = watch(train).fault
    assert (fault.op, fault.samples) == ("div", [GUILTY])


def test_batches_that_are_copied_into_the_first_ones_tensors(watch):
    loader = DataLoader(samples(48, 0.0), 4)

    def refilled():
        static = next(iter(loader))
        for batch in loader:
            yield [*map(torch.Tensor.copy_, static, batch)]

    assert watch(lambda: fit(Model(6, 4), refilled())).fault.samples == [GUILTY]


@pytest.mark.parametrize("guilty_loader", range(4))
def test_each_of_many_tasks_fetches_its_batch_and_computes_its_loss_in_turn(watch, guilty_loader):
    model, tasks = network(), [(torch.rand(64, 6) + 1, torch.zeros(64).long()) for _ in range(4)]
    tasks[guilty_loader][0][29, 0] = -1

    def train():
        optimizer, iterators = torch.optim.SGD(model.parameters(), 0.1), [iter(loader_of(*task)) for task in tasks]
        for _ in range(8):
            optimizer.zero_grad()
            sum(F.cross_entropy(model(x.log()), y) for x, y in map(next, iterators)).backward()
            optimizer.step()

    fault = watch(train).fault
    assert (fault.step, fault.op, fault.samples) == (4, "log", [29])
