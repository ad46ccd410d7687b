"""A healthy run is untouched, and raises no incident."""

import contextlib
import copy
import gc
import io
import pickle
import random
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from stepwatch.probe.runtime import containment
from stepwatch.probe.stats import transfers
from support.watching import classification, fit, loader_of, network, same_weights


def data(**options):
    return loader_of(*classification(), shuffle=True, **options)


def dropout_and_batch_norm():
    return fit(nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 4)), data(), epochs=2)


def loader_workers():
    return fit(network(), data(num_workers=2, persistent_workers=True), epochs=2)


def grad_scaler_that_overflows(fused=False):
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=2.0**24)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    for x, y in data():
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() < 2**22
    return model


def grad_scaler_with_a_fused_optimizer():
    return grad_scaler_that_overflows(fused=True)


def skips_nan_batches(check_gradients=False):
    (features, labels), model = classification(), network()
    features[[20, 95]] = torch.nan
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in loader_of(features, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        if not check_gradients and loss.isnan():
            continue
        loss.backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
    return model


def skips_nan_gradients():
    return skips_nan_batches(check_gradients=True)


def zeroes_nan_gradients():
    (features, labels), model = classification(), network()
    features[20] = torch.nan
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in loader_of(features, labels):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for parameter in model.parameters():
            parameter.grad.nan_to_num_()
        optimizer.step()
    return model


def one_batch_all_ignored():
    features, labels = classification()
    labels[16:24] = -100
    return fit(network(), loader_of(features, labels), epochs=2)


def nan_targets_that_are_masked():
    targets = torch.randn(96, 4).masked_fill(torch.rand(96, 4) < 0.3, torch.nan)
    return fit(
        network(), loader_of(torch.randn(96, 6), targets), lambda out, y: F.mse_loss(out[~y.isnan()], y[~y.isnan()])
    )


def infinities_on_purpose():
    class Masked(nn.Linear):
        def __init__(self):
            super().__init__(6, 5)
            self.banned = nn.Parameter(torch.tensor([0, 0, 0, 0, -torch.inf]))
            self.register_buffer("best", torch.tensor(torch.inf))

        def forward(self, x):
            return super().forward(x) + self.banned

    return fit(Masked(), data())


def gradients_whose_norm_overflows():
    model = network()
    return fit(
        model, data(), lambda out, y: F.cross_entropy(out, y) * 1e30, 3, torch.optim.SGD(model.parameters(), 1e-32)
    )


def catches_errors_and_trains_on():
    (features, labels), model = classification(), network()
    labels[[3, 90]] = 17
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in loader_of(features, labels):
        with contextlib.suppress(IndexError):
            fit(model, [batch], optimizer=optimizer)
    return model


def finds_a_batch_size():
    model = network()
    for size in (2**50, 8):
        with contextlib.suppress(RuntimeError):
            model(torch.zeros(size, 6)).sum().backward()
    return fit(model, data())


def closure_optimizer():
    (x, y), model = classification(), network()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    return model


def checkpointing():
    model = network()
    for reentrant in (False, True):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        fit(lambda x, r=reentrant: checkpoint(model[1:], model[0](x), use_reentrant=r), data(), optimizer=optimizer)
    return model


def gradient_penalty():
    model = network()

    def penalised(x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return model(x) + slope.norm()

    fit(penalised, data(), optimizer=torch.optim.Adam(model.parameters()))
    return model


def per_sample_gradients():
    model = network()
    for x, y in data():
        loss_of = lambda weights, x, y: F.cross_entropy(torch.func.functional_call(model, weights, x), y)  # noqa: E731
        gradients = torch.vmap(torch.func.grad(loss_of), (None, 0, 0))(dict(model.named_parameters()), x, y)
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                parameter -= 0.1 * gradients[name].mean(0)
    return model


def default_device_context():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in data():
        with torch.device("cpu"):
            output = model(x)
        with torch.device("meta"):
            assert torch.empty(1).is_meta
        assert torch.empty(1).is_cpu
        fit(lambda _, output=output: output, [(x, y)], optimizer=optimizer)
        torch.set_default_device("cpu")
        fit(model, [(x, y)], optimizer=optimizer)
        torch.set_default_device(None)
    assert not any(
        type(mode).__name__ == "DeviceContext" for mode in torch.overrides._get_current_function_mode_stack()
    )
    return model


def traced_scripted_and_exported():
    model, example = fit(network(), data()), torch.randn(2, 6)
    # The newest releases have dropped TorchScript.
    traced = [torch.jit.trace(model, example)] if hasattr(torch.jit, "trace") else []
    for converted in (*traced, torch.fx.symbolic_trace(model), torch.export.export(model, (example,)).module()):
        assert torch.equal(converted(example), model(example))
    return fit(torch.jit.script(model) if traced else model, data())


def sparse_gradients_and_complex_weights():
    table, mix = nn.Embedding(4, 6, sparse=True), nn.Linear(6, 4, dtype=torch.cfloat)
    model = nn.ModuleList([table, mix])
    batches = loader_of(torch.arange(96) % 4, torch.arange(96) % 4)
    fit(lambda x: mix(table(x).cfloat()).abs(), batches, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    return model


def inference_mode_and_the_fast_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 1)
    fit(encoder, loader_of(torch.randn(16, 3, 6), torch.randn(16, 3, 6)), F.mse_loss)
    encoder.eval()
    with torch.inference_mode():
        for (x,) in loader_of(torch.randn(16, 3, 6)):
            padding = (torch.arange(3) == 2).expand(8, 3)
            # Only the fast path leaves zeros where the padding is.
            assert not encoder.forward(x, src_key_padding_mask=padding)[:, 2].any()
            assert not encoder(x, src_key_padding_mask=padding)[:, 2].any()
    return encoder


def on_another_thread():
    model = network()
    thread = threading.Thread(target=fit, args=(model, data()))
    thread.start()
    thread.join()
    return model


def resizes_its_batches():
    def grown(loader):
        for x, y in loader:
            x.resize_(64, 6)
            yield x[:8], y

    return fit(network(), grown(data()))


HEALTHY = [
    dropout_and_batch_norm,
    loader_workers,
    grad_scaler_that_overflows,
    grad_scaler_with_a_fused_optimizer,
    skips_nan_batches,
    skips_nan_gradients,
    zeroes_nan_gradients,
    one_batch_all_ignored,
    nan_targets_that_are_masked,
    infinities_on_purpose,
    gradients_whose_norm_overflows,
    catches_errors_and_trains_on,
    finds_a_batch_size,
    closure_optimizer,
    checkpointing,
    gradient_penalty,
    per_sample_gradients,
    default_device_context,
    traced_scripted_and_exported,
    sparse_gradients_and_complex_weights,
    inference_mode_and_the_fast_path,
    on_another_thread,
    resizes_its_batches,
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("train", HEALTHY)
def test_same_weights_same_random_streams_and_no_incident(watch, train):
    def seeded():
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        return train(), (torch.rand(()).item(), random.random(), np.random.rand())

    bare_model, bare_draws = seeded()
    watched = watch(seeded)
    assert same_weights(watched.result[0], bare_model)
    assert watched.result[1] == bare_draws
    assert watched.incidents == []
    assert watched.run.status == "finished"


def test_a_model_pickles_and_copies_as_it_would_unwatched(watch):
    def train():
        torch.manual_seed(0)
        model, buffer = fit(network(), data()), io.BytesIO()
        torch.save(copy.deepcopy(model), buffer)
        return pickle.dumps(vars(model[1])), b"stepwatch" in buffer.getvalue()

    assert watch(train).result == train() == (train()[0], False)


class Plain(nn.Sequential):
    def forward(self, x):
        return self[2](self[1](self[0](x)))


@pytest.mark.parametrize("compiles", ["model", "in place", "loss", "whole step", "model with a break"])
def test_compiled_code_has_the_same_graphs(watch, compiles):
    def train():
        torch.manual_seed(0)
        torch.compiler.reset()
        graphs, model = [], Plain(*network())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph.forward

        def broken(x):
            x = model[0](x)
            torch._dynamo.graph_break()
            return model[2](model[1](x))

        def whole_step(x, y):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()

        if compiles == "in place":
            model.compile(backend=backend, fullgraph=True)
            fit(model, data())
        elif compiles == "loss":
            fit(model, data(), torch.compile(lambda out, y: F.cross_entropy(out, y), backend=backend, fullgraph=True))
        elif compiles == "whole step":
            step = torch.compile(whole_step, backend=backend)
            for x, y in data():
                step(x, y)
        else:
            fit(torch.compile(model if compiles == "model" else broken, backend=backend), data(), optimizer=optimizer)
        return model, graphs

    (bare_model, bare_graphs), watched = train(), watch(train)
    assert watched.result[1] == bare_graphs != []
    assert same_weights(watched.result[0], bare_model)
    assert (len(watched.steps()), watched.incidents) == (12, [])


def test_no_activation_and_no_deleted_model_is_kept_alive(watch):
    def train():
        model, outputs = network().append(nn.BatchNorm1d(4)), []
        model.register_forward_hook(lambda module, args, output: outputs.append(weakref.ref(output)))
        fit(model, data())
        weight = weakref.ref(model[0].weight)
        del model
        gc.collect()
        return [output() for output in outputs if output() is not None], weight()

    assert watch(train).result == ([], None)


def test_a_warning_from_torch_names_the_users_line(watch):
    def train():
        with pytest.warns(UserWarning) as caught:
            fit(
                network(),
                data(),
                lambda out, y: F.mse_loss(out[:, :1], y.float()) + out[:1, 0].std().nan_to_num().detach(),
            )
        return {(warning.filename, warning.lineno, str(warning.message)) for warning in caught}

    bare = train()
    assert watch(train).result == bare
    assert {filename for filename, _, _ in bare} == {__file__}


def test_so_does_a_warning_from_a_call_that_is_not_recorded(watch):
    def loss_of(out, y):
        assert out.grad is None
        with torch.no_grad():
            torch.tensor(torch.ones(1, requires_grad=True))
        return F.cross_entropy(out, y)

    def train():
        with pytest.warns(UserWarning) as caught:
            fit(network(), data(), loss_of)
        return {(warning.filename, warning.lineno) for warning in caught}

    bare = train()
    assert (len(bare), watch(train).result) == (2, bare)


def test_nothing_is_left_patched(watch):
    def patched():
        return (
            nn.Module.__call__,
            torch.Tensor.backward,
            torch.optim.Optimizer.zero_grad,
            torch._C._len_torch_function_stack(),
        )

    before = patched()
    assert watch(lambda: (fit(network(), data()), patched())).result[1] != before
    assert patched() == before


def test_a_bug_of_ours_costs_one_line_and_no_step(watch, monkeypatch, capsys):
    def train():
        torch.manual_seed(0)
        return fit(network(), data())

    bare = train()
    monkeypatch.setattr(transfers.Readings, "norms_in_use", lambda *args: 1 / 0)
    assert same_weights(watch(train).result, bare)
    (line,) = capsys.readouterr().err.splitlines()
    assert "internal error" in line and "ZeroDivisionError" in line
    containment.errors.clear()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the warning is about having no accelerator")
def test_a_loaders_warning_names_the_same_line_as_without_us(watch):
    def iterate():
        with pytest.warns(UserWarning, match="pin_memory") as caught:
            list(loader_of(torch.rand(8, 2), pin_memory=True))
        return [(warning.filename, warning.lineno) for warning in caught]

    assert watch(iterate).result == iterate()


def test_so_does_the_warning_about_a_stream_that_outruns_its_length(watch):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.rand(5, 2))

        def __len__(self):
            return 2

    def iterate():
        loader = torch.utils.data.DataLoader(Stream())
        with pytest.warns(UserWarning, match=f"was reported to be {len(loader)}") as caught:
            list(loader)
        return [(warning.filename, warning.lineno) for warning in caught]

    assert watch(iterate).result == iterate()


def test_trained_weights_can_be_swapped(watch):
    def train():
        model = fit(network(), loader_of(*classification()))
        torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.zeros(16, 6)))
        return model[0].weight.count_nonzero()

    assert watch(train).result == 0


def test_weights_that_are_computed_from_another_models_give_no_warning_of_torchs(watch):
    def train():
        optimizer = torch.optim.SGD((model := network()).parameters())
        for x, y in loader_of(*classification()):
            fast = nn.Linear(16, 4)
            fast._parameters.update({name: weight.clone() for name, weight in model[2].named_parameters()})
            optimizer.zero_grad()
            F.cross_entropy(fast(model[:2](x)), y).backward()
            optimizer.step()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert watch(train).incidents == []
    assert [str(each.message) for each in caught if "not a leaf" in str(each.message)] == []
