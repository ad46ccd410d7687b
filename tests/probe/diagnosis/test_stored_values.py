"""A bad value that one sample stores and another looks up."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from support.watching import loader_of

WRITER, READER = 37, 61
USES = {
    "a divisor": (0.0, lambda looked_up, own: own / looked_up),
    "a logarithm": (-1.0, lambda looked_up, own: looked_up.log()),
    "an index": (99.0, lambda looked_up, own: torch.arange(3.0)[looked_up.long()]),
}


def train(use, values, keys, epochs=1, is_written=True):
    table, model = torch.ones(96) if is_written else values.clone(), nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(epochs):
        for key, value in loader_of(keys, values if is_written else torch.rand(96) + 1):
            optimizer.zero_grad()
            F.mse_loss(model(torch.rand(8, 1))[:, 0], use(table[key], value)).backward()
            optimizer.step()
            if is_written:
                table[key] = value


def with_one(bad):
    values = torch.rand(96) + 1
    values[WRITER] = bad
    return values


@pytest.mark.parametrize("name", USES)
def test_the_sample_that_looks_it_up_is_only_a_suspect(watch, name):
    (bad, use), keys = USES[name], torch.arange(96) % 24
    watched = watch(lambda: train(use, with_one(bad), keys), raises=IndexError if name == "an index" else None)
    assert (watched.fault.samples, watched.fault.suspects[0]) == ([], READER)
    assert "how that tensor is made and written" in watched.fault.fix


def test_a_sample_that_finds_it_in_its_own_row_is_named(watch):
    bad, use = USES["a divisor"]
    assert watch(lambda: train(use, with_one(bad), torch.arange(96), epochs=2)).fault.samples == [WRITER]


def test_a_sample_that_finds_it_in_a_table_that_never_changes_is_named(watch):
    bad, use = USES["a divisor"]
    keys = torch.arange(96).roll(READER - WRITER)
    assert watch(lambda: train(use, with_one(bad), keys, is_written=False)).fault.samples == [READER]


def test_a_loader_of_indices_names_its_sample_although_the_loop_writes_to_the_data(watch):
    def jitter():
        optimizer = torch.optim.SGD((model := nn.Linear(4, 1)).parameters())
        for (rows,) in loader_of(torch.arange(16, 80)):
            features[rows] += 0.01 * torch.randn(8, 4)
            model(features[rows]).mean().backward()
            optimizer.step()

    features = torch.randn(80, 4)
    features[61, 1] = torch.nan
    assert watch(jitter).fault.samples == [61 - 16]


def test_a_divisor_that_the_loop_lowers_to_zero_is_no_table(watch):
    def anneal():
        model, temperature = nn.Linear(2, 1), torch.tensor(1.0)
        optimizer = torch.optim.SGD(model.parameters())
        for (x,) in loader_of(torch.rand(48, 2)):
            (model(x) / temperature).mean().backward()
            optimizer.step()
            temperature -= 0.25

    fault = watch(anneal).fault
    assert fault.op == "div" and "how that tensor is made and written" not in fault.fix


@pytest.mark.parametrize(("reader", "is_recent"), [(33, True), (90, False)])
@pytest.mark.parametrize("in_a_dict", [False, True])
def test_a_sample_that_looks_up_the_stored_nan_of_another_is_not_blamed(watch, in_a_dict, reader, is_recent):
    class Remembering(nn.Linear):
        def forward(self, nodes):
            return super().forward(
                torch.stack([memory[node] for node in nodes.tolist()]) if in_a_dict else memory[nodes]
            )

    def train():
        optimizer = torch.optim.SGD((model := Remembering(6, 1)).parameters())
        for own, message in loader_of(nodes, messages):
            optimizer.zero_grad()
            loss = model(own).mean()
            if in_a_dict:
                memory.update(zip(own.tolist(), message, strict=True))
            loss.backward()
            optimizer.step()
            if not in_a_dict:
                memory[own] = message

    nodes, messages, memory = torch.arange(96), torch.randn(96, 6), torch.zeros(96, 6)
    nodes[reader], messages[29, 1], memory = 29, torch.nan, dict(enumerate(memory)) if in_a_dict else memory
    watched = watch(train)
    assert watched.fault.samples == [] and (watched.fault.suspects[:1] == [29]) == is_recent
    assert ("the batch of step 4 held NaN or Inf in field 1" in watched.text) != is_recent
