"""One call for each guarded op, with a value that is just inside its precondition and one that is just outside."""

import math
from typing import NamedTuple

import torch
from torch.nn import functional as F

INDEX, PROBABILITY = "index-out-of-range", "probability-out-of-range"


class Case(NamedTuple):
    call: object
    """Takes a 4 x 5 tensor and a tensor of 4 values, on one device."""
    good: float
    bad: float
    op: str
    rule: str = INDEX


def column(values):
    return values[:, None]


def ctc(x, v):
    return F.ctc_loss(x.log_softmax(1).expand(6, 4, 5), column(v), (6, 6, 6, 6), (1, 1, 1, 1))


def written_out(op, *args):
    return op(*args, out=args[0].new_empty(0, dtype=torch.long if op is torch.multinomial else None))


CASES = {
    "cross_entropy": Case(lambda x, v: F.cross_entropy(x, v), 4, 5, "cross_entropy"),
    "cross_entropy negative": Case(lambda x, v: F.cross_entropy(x, v), -100, -1, "cross_entropy"),
    "cross_entropy ignore_index": Case(
        lambda x, v: F.cross_entropy(x, v, ignore_index=255), 255, -100, "cross_entropy"
    ),
    "label smoothing": Case(lambda x, v: F.cross_entropy(x, v, label_smoothing=0.1), 4, 5, "cross_entropy"),
    "gradient penalty": Case(
        lambda x, v: torch.autograd.grad(F.cross_entropy(x, v), x, create_graph=True)[0].square(), 4, 5, "cross_entropy"
    ),
    "nll_loss": Case(lambda x, v: F.nll_loss(x, v, reduction="none"), 4, 5, "nll_loss"),
    "segmentation": Case(lambda x, v: F.cross_entropy(x[:, :, None, None], v[:, None, None]), 4, 5, "cross_entropy"),
    "multi_margin": Case(lambda x, v: F.multi_margin_loss(x, v), 4, 5, "multi_margin_loss"),
    "multilabel": Case(
        lambda x, v: F.multilabel_margin_loss(x, column(v).repeat(1, 5)), -1, 5, "multilabel_margin_loss"
    ),
    "embedding": Case(lambda x, v: F.embedding(v, x), 3, 4, "embedding"),
    "embedding negative": Case(lambda x, v: F.embedding(v, x, padding_idx=-1), 0, -1, "embedding"),
    "embedding max_norm": Case(lambda x, v: F.embedding(v, x * 1, max_norm=1), 3, 4, "embedding_renorm_"),
    "embedding_bag": Case(lambda x, v: F.embedding_bag(column(v), x), 3, 4, "embedding_bag"),
    "embedding_bag with weights": Case(
        lambda x, v: F.embedding_bag(column(v), x, mode="sum", per_sample_weights=x[:, :1].contiguous()),
        3,
        40_000_000,
        "embedding_bag",
    ),
    "index_select": Case(lambda x, v: x.index_select(0, v), 3, -1, "index_select"),
    "gather": Case(lambda x, v: x.gather(1, column(v)), 4, -100, "gather"),
    "scatter": Case(lambda x, v: x.scatter(1, column(v), 1.0), 4, 5, "scatter"),
    "scatter_add": Case(lambda x, v: x.scatter_add(1, column(v), x[:, :1]), 4, -1, "scatter_add"),
    "scatter_reduce": Case(lambda x, v: x.scatter_reduce(1, column(v), x[:, :1], "sum"), 4, 5, "scatter_reduce"),
    "index": Case(lambda x, v: x[v], -4, -5, "index"),
    "index second dimension": Case(lambda x, v: x[:, v], 4, 5, "index"),
    "index_put": Case(lambda x, v: x.index_put((v,), x, accumulate=True), -4, 4, "index_put"),
    "index_add": Case(lambda x, v: x.index_add(0, v, x), 3, -1, "index_add"),
    "index_copy": Case(lambda x, v: x.index_copy(0, v, x), 3, 4, "index_copy"),
    "index_reduce": Case(lambda x, v: x.index_reduce(0, v, x, "mean"), 3, 4, "index_reduce"),
    "masked_scatter": Case(
        lambda x, v: x.masked_scatter(torch.arange(5, device=v.device) < column(v), x[0]), 2, 5, "masked_scatter"
    ),
    "index_select out": Case(lambda x, v: x * written_out(torch.index_select, x.detach(), 0, v), 3, 4, "index_select"),
    "gather out": Case(lambda x, v: x * written_out(torch.gather, x.detach(), 1, column(v)), 4, 5, "gather"),
    "scatter out": Case(lambda x, v: x * written_out(torch.scatter, x.detach(), 1, column(v), 1.0), 4, 5, "scatter"),
    "index_fill": Case(lambda x, v: x.index_fill(0, v, 1.0), -4, 4, "index_fill"),
    "take": Case(lambda x, v: x.take(v), -20, 20, "take"),
    "put": Case(lambda x, v: x.put(v, x[:, 0]), -20, -21, "put"),
    "one_hot": Case(lambda x, v: x * F.one_hot(v, 5), 4, 5, "one_hot"),
    "max_unpool": Case(
        lambda x, v: F.max_unpool2d(x[:, :1, None, None], v[:, None, None, None], 2), 3, 4, "max_unpool2d"
    ),
    "max_unpool3d": Case(
        lambda x, v: F.max_unpool3d(x[:, 0].view(4, 1, 1, 1, 1), v.view(4, 1, 1, 1, 1), 2), 7, 8, "max_unpool3d"
    ),
    "ctc": Case(ctc, 4, 5, "ctc_loss"),
    "bce input": Case(
        lambda x, v: F.binary_cross_entropy(v + 0 * x[:, 0], v * 0), 1.0, 1.5, "binary_cross_entropy", PROBABILITY
    ),
    "bce target": Case(
        lambda x, v: F.binary_cross_entropy(x[:, 0].sigmoid(), v), 0.0, -1.0, "binary_cross_entropy", PROBABILITY
    ),
    "bernoulli": Case(lambda x, v: x[:, 0] * torch.bernoulli(v), 1.0, 2.0, "bernoulli", PROBABILITY),
    "poisson": Case(lambda x, v: x[:, 0] * torch.poisson(v), 0.0, -1.0, "poisson", PROBABILITY),
    "multinomial negative": Case(lambda x, v: x * torch.multinomial(v, 1), 7.0, -1.0, "multinomial", PROBABILITY),
    "multinomial empty row": Case(
        lambda x, v: x * torch.multinomial(column(v), 1), 1e-3, 0.0, "multinomial", PROBABILITY
    ),
    "multinomial out": Case(
        lambda x, v: x * written_out(torch.multinomial, v, 1), 7.0, -1.0, "multinomial", PROBABILITY
    ),
    "multinomial inf": Case(lambda x, v: x * torch.multinomial(v, 1), 1e30, math.inf, "multinomial", "nonfinite-input"),
}
GUILTY_SAMPLE = 10


def train(case, value, device="cpu", backward=True):
    """Three steps, the last with `value` in one sample. Returns the weights."""
    torch.manual_seed(0)
    values = torch.ones(12, dtype=torch.tensor(value).dtype)
    values[GUILTY_SAMPLE] = value
    model = torch.nn.Linear(3, 5).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for features, given in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(12, 3), values), 4):
        loss = case.call(model(features.to(device)), given.to(device)).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model.weight.detach().cpu()
