"""Each guarded op on the CPU, on both sides of its precondition."""

import pytest
import torch

import stepwatch
from support import bad_calls
from support.bad_calls import CASES, GUILTY_SAMPLE


@pytest.mark.parametrize("name", CASES)
def test_a_value_at_the_edge_passes_untouched(watch, name):
    case = CASES[name]
    watched = watch(lambda: bad_calls.train(case, case.good))
    assert torch.equal(watched.result, bad_calls.train(case, case.good))
    assert watched.incidents == []


@pytest.mark.parametrize("name", [name for name in CASES if name != "ctc"])
def test_a_value_beyond_it_raises_torchs_own_error_and_is_traced(watch, name):
    case = CASES[name]
    with pytest.raises((IndexError, RuntimeError)) as bare:
        bad_calls.train(case, case.bad)
    watched = watch(lambda: bad_calls.train(case, case.bad), raises=bare.type)
    assert (type(watched.error), str(watched.error)) == (bare.type, str(bare.value))
    fault = watched.fault
    assert (fault.rule, fault.step, fault.samples) == (case.rule, 3, [GUILTY_SAMPLE])
    assert (fault.op, fault.file) == (case.op, bad_calls.__file__)


def test_ctc_is_caught_although_torch_does_not_check_it(watch):
    # Stopped before backward, where the bad label would corrupt the heap.
    watched = watch(lambda: bad_calls.train(CASES["ctc"], 5), on_fault="stop", raises=stepwatch.TrainingStopped)
    assert (watched.fault.op, watched.fault.samples) == ("ctc_loss", [GUILTY_SAMPLE])


def test_ctc_padding_may_hold_anything(watch):
    def train():
        scores = torch.randn(6, 2, 5, requires_grad=True)
        targets = torch.tensor([[1, 2], [3, -1]])
        torch.nn.functional.ctc_loss(scores.log_softmax(2), targets, (6, 6), (2, 1)).backward()

    assert watch(train).incidents == []
