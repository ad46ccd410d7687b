"""A batch may hold any kind of tensor beside the one that is at fault."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from support.watching import classification

pytestmark = pytest.mark.filterwarnings("ignore")
EXTRAS = {
    "sparse": lambda size: torch.eye(size).to_sparse(),
    "compressed": lambda size: torch.eye(size).to_sparse_csr(),
    "complex": lambda size: torch.ones(size, dtype=torch.complex64),
    "nested": lambda size: torch.nested.nested_tensor([torch.ones(2)] * size),
    "quantised": lambda size: torch.quantize_per_tensor(torch.ones(size), 0.1, 0, torch.quint8),
    "empty": lambda size: torch.ones(size, 0),
    "scalar": lambda size: torch.tensor(-1),
}
FAULTS = {"index-out-of-range": IndexError, "nonfinite-input": None, "nonfinite-forward": None, "loss-spike": None}


class Model(nn.Linear):
    def forward(self, x, extra):
        x = extra @ x if extra.layout is not torch.strided else x
        return super().forward(x + x[:, :1].add(9).log())


@pytest.mark.parametrize("has_a_loader", [True, False])
@pytest.mark.parametrize("rule", FAULTS)
@pytest.mark.parametrize("extra", EXTRAS)
def test_the_fault_is_explained(watch, extra, rule, has_a_loader):
    torch.manual_seed(0)
    (x, y), model = classification(96), Model(6, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if rule == "index-out-of-range":
        y[91] = -1
    else:
        x[91, 0] = {"nonfinite-input": torch.nan, "nonfinite-forward": -20, "loss-spike": 1e7}[rule]

    def collate(rows):
        return x[rows], EXTRAS[extra](len(rows)), y[rows]

    def train():
        parts = map(collate, torch.arange(96).view(-1, 8).tolist())
        for features, other, labels in DataLoader(range(96), 8, collate_fn=collate) if has_a_loader else parts:
            optimizer.zero_grad()
            F.cross_entropy(model(features, other)[1:], labels[1:]).backward()
            optimizer.step()

    (incident,) = watch(train, raises=FAULTS[rule]).incidents
    assert (incident.rule, incident.step) == (rule, 12)
    assert incident.samples == [91] or not has_a_loader


def test_a_nan_in_a_stored_sparse_matrix_is_placed_where_it_enters(watch):
    graph, table = torch.eye(8).index_fill(1, torch.tensor(3), torch.nan).to_sparse(), nn.Parameter(torch.ones(8, 2))
    optimizer = torch.optim.SGD([table], 0.1)

    def train():
        for rows in DataLoader(range(8), 4):
            torch.sparse.mm(graph, table)[rows].sum().backward()
            optimizer.step()

    assert watch(train).fault.summary.startswith("sparse_addmm was given 8 NaN values")


@pytest.mark.parametrize(("value", "rule"), [(torch.nan, "nonfinite-input"), (-20, "nonfinite-forward")])
def test_a_fault_in_a_jagged_tensor_is_traced_to_its_sample(watch, value, rule):
    sequences, model = [(torch.rand(3 + index % 5, 6), index % 4) for index in range(48)], nn.Linear(6, 4)
    sequences[19][0][1, 2] = value
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def collate(samples):
        features, labels = zip(*samples, strict=True)
        return torch.nested.nested_tensor([*features], layout=torch.jagged), torch.tensor(labels)

    def train():
        for x, y in DataLoader(sequences, 8, collate_fn=collate):
            optimizer.zero_grad()
            F.cross_entropy(model(x.add(9).log()).to_padded_tensor(0.0).sum(1), y).backward()
            optimizer.step()

    fault = watch(train).fault
    assert (fault.rule, fault.samples) == (rule, [19])
