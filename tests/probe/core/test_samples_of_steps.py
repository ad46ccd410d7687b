"""Every step's record says which samples it used."""

import csv
import io
import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler
from typer.testing import CliRunner

from stepwatch.cli.commands import app
from stepwatch.probe.stats import sample_keys
from stepwatch.probe.stats.step_buffer import Row
from stepwatch.schema.packed_indices import unpack
from stepwatch.schema.summaries import StepsWanted
from support.records import a_step

DATA = [(torch.tensor([float(number)]), 0) for number in range(400)]


def packed(*batches):
    rows = [Row(a_step(1), {}, None, None, None, None, False, keys=keys, subsets=()) for keys in batches]
    sample_keys.fill_in(rows, "indices")
    return [row.record.packed_samples for row in rows]


def train(loader, epochs=1, between_epochs=lambda: None):
    """Returns what the model saw. Each sample's value is its number."""
    model, seen = torch.nn.Linear(1, 1), []
    for _ in range(epochs):
        for batch in loader:
            x = batch["x"] if isinstance(batch, dict) else batch[0]
            model(x).sum().backward()
            seen.append(x.flatten().int().tolist())
        between_epochs()
    return seen


def recorded(watched):
    return [list(step.samples) for step in watched.client.samples(watched.run.id, StepsWanted())]


class Stream(IterableDataset):
    def __init__(self, sample_of):
        self.sample_of = sample_of

    def __iter__(self):
        return (self.sample_of(x, int(x)) for x, _ in DATA[:8])


ANY_BATCH = st.lists(st.integers(-(2**61), 2**61) | st.integers(0, 70_000), min_size=1, max_size=30)
EVEN_BATCH = st.builds(lambda first, by, n: [first + by * i for i in range(n)], *[st.integers(1, 300)] * 3)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(ANY_BATCH | EVEN_BATCH, min_size=1, max_size=5))
def test_indices_are_unpacked_as_they_were_packed(batches):
    assert [list(unpack(data)) for data in packed(*batches)] == batches


def test_indices_take_the_bytes_that_they_need_and_evenly_spaced_ones_next_to_none():
    shuffled = random.Random(0).sample(range(1_281_167), 256)
    assert [len(data) for data in packed(shuffled, range(5, 2053, 8))] == [1 + 3 * 256, 21]


@pytest.mark.parametrize("data", [b"", b"\0", b"\3ab", b"\x09" + bytes(9)])
def test_foreign_bytes_hold_no_index(data):
    assert unpack(data) == ()


@pytest.mark.parametrize(
    "loader",
    [
        lambda: DataLoader(DATA, 64, shuffle=True),
        lambda: DataLoader(Subset(Subset(DATA, np.arange(399, 0, -1)), torch.arange(100, 130)), 8, shuffle=True),
        lambda: DataLoader(DATA, 8, sampler=SubsetRandomSampler(torch.arange(300, 320))),
        lambda: DataLoader(Subset(DATA, range(7, 10)), None),
        lambda: DataLoader(Subset(DATA, range(50, 90)), 8, shuffle=True, num_workers=1),
    ],
    ids=["shuffled", "nested subsets", "keys are tensors", "no batching", "a worker"],
)
def test_each_step_has_the_indices_of_the_dataset_beneath(watch, loader):
    watched = watch(lambda: train(loader(), epochs=2), capture="indices")
    assert recorded(watched) == watched.result


def test_an_order_that_is_shuffled_in_place_does_not_change_earlier_steps(watch):
    order, keys = list(range(24)), np.arange(24)
    loader = DataLoader(Subset(DATA, order), batch_sampler=[keys[:12], keys[12:]])
    watched = watch(lambda: train(loader, 3, lambda: (order.reverse(), np.random.default_rng(0).shuffle(keys))))
    assert recorded(watched) == watched.result


@pytest.mark.parametrize(
    ("sample_of", "capture", "first"),
    [
        (lambda x, n: {"x": x, "__key__": f"shard/{n}"}, "full", ["shard/0", "shard/1"]),
        (lambda x, n: {"x": x, "id": 1000 + n}, "full", [1000, 1001]),
        (lambda x, n: (x, "a caption", f"{n}.jpg"), "full", ["0.jpg", "1.jpg"]),
        (lambda x, n: {"x": x, "url": f"s3://a/{n}?sig=x1"}, "full", [f"s3://a/{n}?sig=REDACTED" for n in (0, 1)]),
        (lambda x, n: {"x": x, "user_id": n, "text": "words"}, "full", None),
        (lambda x, n: {"x": x, "id": 1000 + n}, "indices", None),
    ],
)
def test_a_streams_keys_are_kept_unless_its_content_is_private(watch, sample_of, capture, first):
    watched = watch(lambda: train(DataLoader(Stream(sample_of), 2)), capture=capture)
    assert next(iter(recorded(watched)), None) == first


def test_capture_none_keeps_none(watch):
    watched = watch(lambda: train(DataLoader(DATA, 100)), capture="none")
    assert [step.samples for step in watched.steps()] == [()] * 4
    assert 'capture = "none"' in CliRunner().invoke(app, ["samples", watched.run.id]).output


def test_the_command_and_both_exports_give_them(watch):
    watched = watch(lambda: train(DataLoader(DATA[:12], 3, shuffle=True)))

    def command(name, *options):
        return CliRunner().invoke(app, [name, watched.run.id, *options])

    listed = json.loads(command("samples", "--steps", "2-3", "--json").stdout)
    assert [(s["step"], s["rank"], s["samples"]) for s in listed] == [(n, 0, watched.result[n - 1]) for n in (2, 3)]
    assert command("samples", "--steps", "4").stdout == "step 4: {} {} {}\n".format(*watched.result[3])
    assert [s["samples"] for s in json.loads(command("export", "--format", "json").stdout)["steps"]] == watched.result
    rows = csv.DictReader(io.StringIO(command("export").stdout))
    assert [[*map(int, row["samples"].split())] for row in rows] == watched.result
    assert "has reached step 4" in str(command("samples", "--steps", "5-9").exception)
    assert "rising range" in str(command("samples", "--steps", "3-2").exception)
