"""torch.compile with Inductor, and mixed precision."""

import json
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from support.watching import classification, fit, is_finite, loader_of, network, same_weights


class LogFeatures(nn.Linear):
    def forward(self, x):
        return super().forward(x.abs().log())


@pytest.fixture
def inductor(program):
    program("c++", "g++", "cl")
    from torch._dynamo.utils import counters

    def counted(train):
        torch.compiler.reset()
        counters.clear()
        torch.manual_seed(0)
        return train(), counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())

    yield counted
    torch.compiler.reset()


@pytest.mark.xdist_group("inductor")
@pytest.mark.slow
def test_inductor_compiles_the_same_graph_once_and_trains_to_the_same_weights(watch, inductor):
    def train():
        model = LogFeatures(6, 4)
        fit(torch.compile(model, fullgraph=True), loader_of(*classification()), epochs=2)
        return model

    bare, *bare_counts = inductor(train)
    watched = watch(lambda: inductor(train))
    model, *counts = watched.result
    assert counts == bare_counts == [1, 0]
    assert same_weights(model, bare)
    assert (len(watched.steps()), watched.incidents) == (24, [])


@pytest.mark.xdist_group("inductor")
@pytest.mark.parametrize("policy", ["report", "skip"])
@pytest.mark.slow
def test_a_nan_born_in_a_fused_kernel_is_located_eagerly_with_no_recompile(watch, inductor, policy):
    def train():
        features, labels = classification()
        features[29, 3] = 0
        return fit(torch.compile(LogFeatures(6, 4), fullgraph=True), loader_of(features, labels))

    watched = watch(lambda: inductor(train), on_fault=policy)
    model, *counts = watched.result
    assert (watched.fault.op, watched.fault.samples, watched.fault.step) == ("log", [29], 4)
    assert "x.abs().log()" in watched.fault.source
    assert (counts, is_finite(model)) == ([1, 0], policy == "skip")


@pytest.mark.fresh_python
@pytest.mark.slow
def test_a_bad_label_in_a_compiled_loss_is_located_eagerly(workspace, program):
    # In a process of its own: an error in a threaded kernel of Inductor's can abort it.
    program("c++", "g++", "cl")
    script = """
        import torch
        from torch.utils.data import DataLoader, TensorDataset
        x, y, model = torch.randn(64, 6), torch.zeros(64, dtype=torch.long), torch.nn.Linear(6, 4)
        y[29] = 4

        @torch.compile(fullgraph=True)
        def loss_of(output, target):
            return -output.gather(1, target[:, None]).mean()

        for x, y in DataLoader(TensorDataset(x, y), 8):
            loss_of(model(x), y).backward()
    """
    assert workspace.stepwatch("run", workspace.write("train.py", script)).returncode == 1
    (fault,) = workspace.incidents()
    assert (fault["rule"], fault["op"], fault["samples"]) == ("index-out-of-range", "gather", [29])
    assert "output.gather" in fault["source"]


def train_in(dtype, fused, features, labels):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, enabled=dtype is torch.float16)
    for x, y in loader_of(features, labels):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return model, scaler.get_scale()


PRECISIONS = pytest.mark.parametrize(
    ("dtype", "fused"), [(torch.float16, False), (torch.float16, True), (torch.bfloat16, False), (torch.bfloat16, True)]
)


@PRECISIONS
@pytest.mark.parametrize("policy", ["report", "stop", "skip"])
def test_mixed_precision_is_untouched_through_the_scalers_overflows(watch, dtype, fused, policy):
    torch.manual_seed(0)
    bare, bare_scale = train_in(dtype, fused, *classification())
    watched = watch(lambda: train_in(dtype, fused, *classification()), on_fault=policy)
    model, scale = watched.result
    assert (same_weights(model, bare), scale, watched.incidents) == (True, bare_scale, [])
    assert scale < 2**22
    assert 0.05 < watched.steps()[-1].gradient_norm < 50


@PRECISIONS
def test_a_nan_is_skipped_in_mixed_precision(watch, dtype, fused):
    def train():
        features, labels = classification()
        features[83, 0] = math.nan
        return train_in(dtype, fused, features, labels)

    watched = watch(train, on_fault="skip")
    assert (watched.fault.skipped_samples, is_finite(watched.result[0])) == ([83], True)


def test_an_overflow_that_needs_half_precision_is_diagnosed_and_replayed_in_it(workspace):
    script = """
        import torch
        from torch.utils.data import DataLoader, TensorDataset
        torch.manual_seed(0)
        x, model = torch.randn(64, 6), torch.nn.Linear(6, 4)
        x[29] *= 60
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for (x,) in DataLoader(TensorDataset(x), 8):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(x).abs().exp().float().log().mean()
            loss.backward()
            optimizer.step()
    """
    workspace.stepwatch("run", workspace.write("train.py", script))
    (fault,) = workspace.incidents()
    assert (fault["op"], fault["samples"], "float16" in fault["summary"]) == ("exp", [29], True)
    assert json.loads(workspace.stepwatch("replay", "last", "--json").stdout)["reproduced"]


def test_a_custom_function_breaks_no_graph(watch):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return 2 * x

        @staticmethod
        def backward(context, gradient):
            return 2 * gradient

    def gradient():
        x, doubled = torch.ones(2, requires_grad=True), Doubled.apply
        torch.compile(lambda x: doubled(Doubled.apply(x)).sum(), backend="eager", fullgraph=True)(x).backward()
        return x.grad.tolist()

    assert watch(gradient).result == [4, 4]
