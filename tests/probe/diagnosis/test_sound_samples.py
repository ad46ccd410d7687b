"""A sample that only chance or the collate function has spoilt is not left out of the training."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from support.watching import classification, fit, loader_of, network


class Cropped(Dataset):
    """A crop leaves nothing of a box now and then."""

    def __init__(self, chance, takes_the_log=False):
        self.chance, self.takes_the_log, self.loads = chance, takes_the_log, []

    def __len__(self):
        return 48

    def __getitem__(self, index):
        self.loads.append(index)
        is_first = index == 21 and self.loads.count(index) == 1
        width = torch.full((4,), 0.0 if random.random() < self.chance(index) or is_first else 2.0)
        return torch.ones(6), width.log() if self.takes_the_log else width


@pytest.mark.parametrize(
    ("chance", "takes_the_log", "loads"),
    [(lambda index: 0, False, 2), (lambda index: 0, True, 2), (lambda index: 0.9 * (index == 21), False, 1)],
    ids=["rare", "rare in the dataset", "mostly in one sample"],
)
def test_recover_keeps_a_sample_that_a_random_crop_has_spoilt(watch, chance, takes_the_log, loads):
    random.seed(0)
    dataset = Cropped(chance, takes_the_log)

    def loss_of(output, width):
        return F.mse_loss(output, width if takes_the_log else width.log())

    watched = watch(lambda: fit(network(), DataLoader(dataset, 8), loss_of, epochs=2), on_fault="recover")
    assert watched.fault.step == 3 and dataset.loads.count(21) == loads
    assert any("at random" in line for line in watched.fault.evidence) == (loads == 2)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("padding", [50, 0])
def test_a_bad_id_is_told_from_bad_padding(watch, batch_first, padding):
    texts = [torch.arange(1, length) for length in (9, 9, 6, 9, 9, 9)]
    texts[2][-1] = 5 if padding else 50
    table = nn.Embedding(50, 4)

    def collate(rows):
        return pad_sequence(rows, batch_first, padding), torch.zeros(len(rows), dtype=torch.long)

    def train():
        fit(table, DataLoader(texts, 6, collate_fn=collate), lambda out, y: F.cross_entropy(out.mean(+batch_first), y))

    fault = watch(train, raises=IndexError).fault
    assert fault.samples == [2] and any("padding" in line for line in fault.evidence) == bool(padding)


def test_what_a_teacher_makes_of_the_batch_is_not_said_to_be_independent_of_it(watch):
    teacher, student = network().eval(), network()
    optimizer = torch.optim.SGD(student.parameters(), 0.1)

    def train():
        for x in DataLoader(torch.randn(32, 6), 8):
            with torch.no_grad():
                target = teacher(x).log_softmax(1)
            F.kl_div(student(x).log_softmax(1), target, reduction="batchmean").backward()
            optimizer.step()

    assert "no single sample is to blame: it happens in 8 of the 8 rows" in watch(train).fault.evidence


def test_a_sentinel_that_few_crops_show_is_still_bad(watch):
    class Series(Cropped):
        def __getitem__(self, index):
            x, width = super().__getitem__(index)
            return x, width.where(width > 0, -9999)

    dataset = Series(lambda index: 0)
    watch(lambda: fit(network(), DataLoader(dataset, 8), lambda o, y: F.mse_loss(o, y.log()), 2), on_fault="recover")
    assert dataset.loads.count(21) == 1


@pytest.mark.parametrize(
    "loss_of", [lambda out, y: F.mse_loss(out.log(), y), F.binary_cross_entropy], ids=["log", "no sigmoid"]
)
def test_a_sample_for_which_an_untrained_models_output_is_negative_is_sound(watch, loss_of):
    x, model = torch.linspace(0, 1, 8)[:, None], nn.Linear(1, 1)
    nn.init.constant_(model.weight, 0.9), nn.init.constant_(model.bias, -0.1)
    batches, error = loader_of(x, torch.ones(8, 1)), RuntimeError if loss_of is F.binary_cross_entropy else None
    assert "it depends on the weights" in watch(lambda: fit(model, batches, loss_of), raises=error).text


def one_ahead(loader):
    copies = ([field.clone() for field in batch] for batch in loader)
    return (batch for batch, _ in itertools.pairwise(copies))


@pytest.mark.parametrize(
    ("loss_of", "error"),
    [
        (lambda output, y, step: F.cross_entropy(output / (40 - step), y), None),
        (lambda output, y, step: output.flatten()[y + 4 * (step == 40)].sum(), IndexError),
    ],
    ids=["a temperature of 0", "an offset"],
)
@pytest.mark.parametrize("fetch", [iter, one_ahead])
def test_a_batch_of_one_is_not_blamed_for_a_schedule(watch, loss_of, error, fetch):
    steps, loader = itertools.count(), loader_of(*classification(48), batch_size=1)

    def train():
        fit(network(), fetch(loader), lambda *given: loss_of(*given, next(steps)))

    fault = watch(train, raises=error).fault
    assert (fault.step, fault.samples, fault.suspects) == (41, [], [])


def test_neighbours_that_are_bad_alike_do_not_clear_each_other(watch, capsys):
    masks = torch.ones(24, 4).index_fill(0, torch.arange(8, 12), 0)
    loader = loader_of(torch.rand(24, 6), masks, batch_size=1)
    watch(lambda: fit(network(), loader, lambda out, mask: (out * mask).sum() / mask.sum(), 2), on_fault="recover")
    assert "4 samples were left out" in capsys.readouterr().err


def test_a_sequence_of_one_frame_is_blamed_for_a_length_less_one(watch):
    clips = [(torch.rand(1 if at == 9 else 3 + at % 2, 6), 0) for at in range(16)]
    watched = watch(lambda: fit(network(), DataLoader(clips), lambda out, _: out.sum() / (out.size(1) - 1)))
    assert watched.fault.samples == [9]
