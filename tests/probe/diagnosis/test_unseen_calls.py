"""Calls before and after the model that torch does not show to a function mode."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from support.watching import fit, loader_of

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


class Scores(torch.Tensor):
    pass


class OfLogarithms(nn.Linear):
    def forward(self, x):
        return super().forward(x.log())


def squashed(x):
    return x * x.tanh()


def logarithm(x):
    return x.log()


def in_a_thread(scores):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(squashed, scores).result()


def train(model, loss_of, targets=None):
    features = torch.rand(64, 6) + 1
    features[37, 2] = -1
    return fit(model, loader_of(features, torch.arange(64) % 3 if targets is None else targets), loss_of)


RECORDED = {
    "a subclass": lambda: lambda scores: scores.T.contiguous().T.as_subclass(Scores),
    "a subclass and back": lambda: lambda scores: (2 * scores.as_subclass(Scores)).as_subclass(torch.Tensor),
    "columns of a subclass": lambda: lambda out: torch.stack([each.as_subclass(Scores) for each in out.unbind(1)], 1),
    "an operator": lambda: torch.ops.aten.tanh.default,
    "a scripted function": lambda: torch.jit.script(squashed),
}
UNRECORDED = {"vmap": lambda: torch.vmap(squashed), "another thread": lambda: in_a_thread}


@pytest.mark.parametrize("name", RECORDED | UNRECORDED)
def test_a_nan_of_the_model_is_followed_back_from_the_loss(watch, name):
    between = (RECORDED | UNRECORDED)[name]()
    watched = watch(lambda: train(OfLogarithms(6, 3), lambda out, y: F.cross_entropy(between(out), y)))
    assert (watched.fault.rule, watched.fault.op, watched.fault.samples) == ("nonfinite-forward", "log", [37])
    assert ("not all recorded" in watched.text) == (name in UNRECORDED)


@pytest.mark.parametrize("kind", [Scores, torch.Tensor])
def test_a_batch_is_followed_through_transforms_that_cast_it(watch, kind):
    def transformed(x):
        return (x.as_subclass(Scores).double().div_(4).as_subclass(kind) * 2).float().as_subclass(kind)

    features = torch.rand(64, 6) + 1
    features[37, 2] = -1
    batches = ((transformed(x), y) for x, y in loader_of(features, torch.arange(64) % 3, shuffle=True))
    fault = watch(lambda: fit(OfLogarithms(6, 3), batches)).fault
    assert (fault.op, fault.samples) == ("log", [37])


@pytest.mark.parametrize("make", [lambda: torch.jit.script(logarithm), lambda: torch.ops.aten.log])
def test_a_nan_that_such_a_call_makes_has_its_op_and_sample(watch, make):
    log, targets = make(), torch.where(torch.arange(64) == 21, -1.0, 1.0)
    fault = watch(lambda: train(nn.Linear(6, 1), lambda out, y: log(out[:, 0].exp() * y).mean(), targets)).fault
    assert (fault.op, fault.samples) == ("log", [21])


def test_a_nan_from_inside_vmap_is_not_said_to_come_from_outside_torch(watch):
    fault = watch(lambda: train(nn.Linear(6, 1), lambda out, y: torch.vmap(logarithm)(-out.exp()).mean())).fault
    assert "code that was not recorded" in fault.summary and not fault.samples


def test_a_module_that_is_only_logged_is_not_blamed_for_a_nan_from_vmap(watch):
    def loss_of(output, targets):
        scorer(targets[:, :1]).nanmean().item()
        return torch.vmap(logarithm)(output[:, 0].exp() * targets[:, 1]).mean()

    scorer, targets = nn.Linear(1, 1), torch.ones(64, 2)
    targets[42, 0], targets[45, 1] = torch.nan, -1
    assert watch(lambda: train(nn.Linear(6, 1), loss_of, targets)).fault.samples in ([], [45])


def test_a_cast_of_what_a_model_stores_is_not_taken_for_its_result(watch):
    class WithScale(nn.Linear):
        def forward(self, x):
            result = super().forward(x) * 0 - 7
            self.scale = x[:, 2] + 0 * self.bias
            return result

    model = WithScale(6, 1)
    fault = watch(lambda: train(model, lambda out, y: out.mean() + model.scale.as_subclass(Scores).log().mean())).fault
    assert "exactly -1 " in fault.summary and fault.samples in ([], [37])


def test_the_attributes_of_a_cast_are_not_kept_alive(watch):
    def loss_of(output, labels):
        scores = output.as_subclass(Scores)
        scores.features = torch.ones(3)
        features.append(weakref.ref(scores.features))
        return F.cross_entropy(scores, labels)

    features = []
    watched = watch(lambda: train(nn.Linear(6, 3), loss_of) and [each() for each in features])
    assert watched.result == [None] * 8


def test_a_custom_operator_is_not_run_again(watch):
    @torch.library.custom_op("unseen_calls::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(len(x))
        return x.clone()

    calls = []
    counted.register_autograd(lambda context, gradient: gradient)
    fault = watch(lambda: train(OfLogarithms(6, 3), lambda out, y: F.cross_entropy(counted(out), y))).fault
    assert (fault.op, fault.samples, len(calls)) == ("log", [37], 8)


def test_a_nan_is_followed_through_an_op_that_takes_functions(watch):
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(torch.ops.higher_order.cond(x.sum() > 0, torch.sin, torch.cos, (x.log(),)))

    fault = watch(lambda: train(Branching(6, 3), F.cross_entropy)).fault
    assert (fault.op, fault.samples) == ("log", [37])
