"""`recover` passes over a sample whose loading or collating raises."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from stepwatch import TrainingStopped
from stepwatch.home.paths import Home
from stepwatch.text import sample_list
from support.watching import fit, network


class Files(Dataset):
    def __init__(self, unreadable=(), short=(), flaky=()):
        self.unreadable, self.short, self.flaky = unreadable, short, {*flaky}

    def __len__(self):
        return 48

    def __getitem__(self, index):
        if index in self.unreadable or index in self.flaky:
            self.flaky.discard(index)
            raise OSError("cut short")
        return torch.full((5 if index in self.short else 6,), index / 48), index


def train(dataset, epochs=3, **options):
    seen = []

    def loss_of(output, numbers):
        seen.append(numbers.tolist())
        return F.cross_entropy(output, numbers % 4)

    fit(network(), DataLoader(dataset, **options), loss_of, epochs)
    return seen


@pytest.mark.parametrize(
    ("options", "short"),
    [({"batch_size": 6, "shuffle": True}, [30]), ({"batch_size": 2, "num_workers": 2}, [30]), ({"batch_size": 1}, [])],
)
def test_the_run_goes_on_with_whole_batches_and_meets_each_bad_sample_once(watch, options, short):
    bad = [0, 20, 21, 47]
    watched = watch(lambda: train(Files(bad, short), **options), on_fault="recover")
    assert [*map(len, watched.result)] == [options["batch_size"]] * (3 * 48 // options["batch_size"])
    assert {number for batch in watched.result for number in batch} == {*range(48)} - {*bad, *short}
    assert sum(len(incident.actions) for incident in watched.incidents) == len(bad + short)
    sections = sample_list.read([str(Home.current().excluded(watched.run.id))])
    assert sorted(index for section in sections for index in section.indices) == sorted(bad + short)
    assert watched.run.status == "finished"


def test_an_error_that_does_not_come_again_excludes_nothing(watch):
    watched = watch(lambda: train(Files(flaky=[9]), 1, batch_size=8), on_fault="recover")
    assert [number for batch in watched.result for number in batch] == [*range(48)]
    assert (watched.fault.samples, "and then it worked" in watched.text) == ([], True)


def test_it_gives_up_where_many_samples_fail(watch):
    watched = watch(lambda: train(Files(range(0, 48, 2)), batch_size=8), on_fault="recover", raises=TrainingStopped)
    assert "50% of the samples fail to load" in str(watched.error)
    assert watched.fault.actions[-1].kind == "gave up"


@pytest.mark.parametrize(("on_fault", "bad"), [("recover", range(48)), ("skip", [9])])
def test_the_error_is_left_alone_where_no_sample_loads_or_recover_is_off(watch, on_fault, bad):
    watched = watch(lambda: train(Files(bad), batch_size=8), on_fault=on_fault, raises=OSError)
    assert watched.fault.actions == []
