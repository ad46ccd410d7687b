"""The setting `exclude`."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader

from stepwatch import StepwatchError
from stepwatch.probe.lifecycle import session
from stepwatch.text import sample_list
from support.watching import same_weights

OUT = [0, 1, 2, 3, 17, 39]


class Numbered(data.Dataset):
    def __init__(self, count=40, folder="photos"):
        self.files = [f"/data/{folder}/{index % 2}/p{index:03d}.png" for index in range(count)]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return torch.tensor([index / 40]), int(index)


class Records(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        for index in range(worker.id, 40, worker.num_workers) if worker else range(40):
            yield {"__key__": f"clip-{index}", "x": torch.tensor([index / 40]), "n": index}


def train(loader, epochs=2, model=None):
    model, seen = model or nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(epochs):
        for batch in loader:
            x, numbers = (batch["x"], batch["n"]) if isinstance(batch, dict) else batch
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            seen.append(torch.as_tensor(numbers).reshape(-1).tolist())
    return seen


LOADERS = {
    "in order": lambda: DataLoader(Numbered(), 4),
    "one at a time": lambda: DataLoader(Numbered(), 1),
    "unbatched": lambda: DataLoader(Numbered(), None),
    "workers": lambda: DataLoader(Numbered(), 6, shuffle=True, num_workers=2, persistent_workers=True),
    "subsets": lambda: DataLoader(data.Subset(data.Subset(Numbered(), range(39, -1, -1)), range(15, 40)), 4),
    "half": lambda: DataLoader(Numbered(), 2, sampler=data.SubsetRandomSampler(range(20))),
    "one rank": lambda: DataLoader(
        d := Numbered(), 3, sampler=data.DistributedSampler(d, 2, 1, shuffle=False), drop_last=True
    ),
    "tensors of keys": lambda: DataLoader(Numbered(), batch_sampler=[*torch.arange(40).view(8, 5)]),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_excluded_samples_give_way_to_others_of_the_same_loader(watch, kind, capsys):
    torch.manual_seed(0)
    bare = train(LOADERS[kind]())
    watched = watch(lambda: train(LOADERS[kind]()), exclude=OUT)
    everything = {number for batch in bare for number in batch}
    assert {number for batch in watched.result for number in batch} == everything - {*OUT}
    assert [*map(len, watched.result)] == [*map(len, bare)]
    assert f"{len(everything & {*OUT})} samples were left out" in capsys.readouterr().err
    assert watched.incidents == []


@pytest.mark.parametrize(
    ("drawn", "given"),
    [
        ([10, 30, 17, 38, 18, 4, 16, 8], [10, 30, 38, 38, 18, 4, 16, 8]),
        ([4, 5, 6, 17, 18, 19], [4, 5, 6, 18, 18, 19]),
    ],
)
def test_the_groups_of_a_batch_sampler_stay_whole(watch, drawn, given):
    assert watch(lambda: train(DataLoader(Numbered(), batch_sampler=[drawn]), 1), exclude=[17]).result == [given]


def test_indices_that_never_come_change_nothing(watch):
    def run():
        torch.manual_seed(0)
        train(DataLoader(data.Subset(Numbered(), range(30)), 4, shuffle=True), model=(model := nn.Linear(1, 1)))
        return model

    assert same_weights(watch(run, exclude=[35]).result, run())


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_dataset_that_grows_from_epoch_to_epoch_never_gives_them(watch, shuffle):
    def run():
        model = nn.Linear(1, 1)
        return [batch for n in (40, 41, 42) for batch in train(DataLoader(Numbered(n), 32, shuffle), 1, model)]

    assert {*OUT}.isdisjoint(number for batch in watch(run, exclude=OUT).result for number in batch)


@pytest.mark.parametrize("is_in_training_mode", [False, True])
def test_another_dataset_is_evaluated_whole(watch, is_in_training_mode):
    def run():
        train(DataLoader(Numbered(), 4, shuffle=is_in_training_mode), model=(model := nn.Linear(1, 1)))
        model.train(is_in_training_mode)
        return [number for _, numbers in DataLoader(Numbered(20), 4) for number in numbers.tolist()]

    assert watch(run, exclude=OUT).result == [*range(20)]


@pytest.mark.parametrize(("batch_size", "workers"), [(4, 0), (4, 2), (None, 0)])
def test_a_stream_is_filtered_by_key(watch, tmp_path, capsys, batch_size, workers):
    (listing := tmp_path / "bad.txt").write_text("clip-0\nclip-17\nclip-99\n")
    seen = watch(lambda: train(DataLoader(Records(), batch_size, num_workers=workers), 1), exclude=listing).result
    assert {number for batch in seen for number in batch} == {*range(40)} - {0, 17}
    assert len(seen) == (10 if batch_size else 39)
    assert "2 samples were left out of this run; the stream never gave key clip-99" in capsys.readouterr().err


def test_a_stream_that_is_no_iterable_dataset_is_filtered_too(watch, tmp_path):
    (listing := tmp_path / "bad.txt").write_text("clip-17\n")
    loader = DataLoader(Records(), 4)
    vars(loader)["dataset"] = type("Feed", (), {"__iter__": lambda self: iter(Records())})()
    seen = watch(lambda: train(loader, 1), exclude=listing).result
    assert {number for batch in seen for number in batch} == {*range(40)} - {17}


@pytest.mark.parametrize(
    "text",
    [
        "17\n4\n",
        "\ufeffindex\r\n17 \r\n\r\n4,\r\n",
        "17, 4",
        "1.700000000000000000e+01\n4.000000000000000000e+00\n",
        "Bad photos\n;index;why\n0;17;blurred\n1;4;dark\n",
        "id,index\n18,17\n5,4\n",
        "[17,\n 4]",
        '# blurred\n"17"\n4.0  # upside down',
        "p017.png\nphotos\\0\\p004.png\n",
        "p017\n4\n",
        '# training dataset: Numbered, 40 samples\n17  # "elsewhere/p017.png" why\n4\n'
        "# evaluation dataset: Numbered, 9 samples\n5\n",
    ],
)
def test_a_list_is_read_as_people_save_it(watch, tmp_path, text):
    (listing := tmp_path / "bad.txt").write_bytes(text.encode())
    seen = watch(lambda: train(DataLoader(Numbered(), 8), 1), exclude=listing).result
    assert {*range(40)} - {number for batch in seen for number in batch} == {4, 17}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("40\n", "it has sample 40, but the run trains on Numbered, 40 samples"),
        ("# training dataset: Numbered, 50 samples\n3\n", "it was made for Numbered, 50 samples"),
        ('# training dataset: Numbered, 40 samples\n3  # "cat.png" why\n', "sample 3 was cat.png"),
        ("p003.png\ncat.png\n", "no sample with the name cat.png"),
    ],
)
def test_a_list_for_another_dataset_is_refused_before_any_update(watch, tmp_path, text, reason):
    (listing := tmp_path / "bad.txt").write_text(text)
    model = nn.Linear(1, 1)
    before = model.weight.item()
    watched = watch(lambda: train(DataLoader(Numbered(), 8), 1, model), exclude=listing, raises=StepwatchError)
    assert reason in str(watched.error)
    assert (model.weight.item(), watched.incidents) == (before, [])


@pytest.mark.parametrize(
    ("content", "reason"),
    [(b"0,17\n1,4\n", "line 1: '0,17' is not one index"), ("17\n".encode("utf-16"), "not UTF-8"), (None, "no file")],
)
def test_a_list_that_cannot_be_read_stops_the_command(workspace, content, reason):
    if content:
        (workspace.folder / "bad.txt").write_bytes(content)
    done = workspace.stepwatch("run", "--exclude", "bad.txt", workspace.write("train.py", "print('began')"))
    assert (done.returncode, done.stdout) == (1, "") and reason in done.stderr


def test_samples_that_are_added_stay_out_and_are_listed_for_the_next_run(watch):
    def run():
        model, loader = nn.Linear(1, 1), DataLoader(data.Subset(Numbered(), range(10, 40)), 5, shuffle=True)
        train(loader, 1, model)
        probe, exclusions = session.current.run._job.threads.main(), session.current.run._exclusions
        assert exclusions.add(probe.tracker.trained_last.batch, [12, 30], "a spike") == [12, 30]
        return train(loader, 1, model), exclusions.written_to

    seen, listing = watch(run, on_fault="recover").result
    assert {number for batch in seen for number in batch} == {*range(10, 40)} - {12, 30}
    (section,) = sample_list.read([str(listing)])
    assert section.indices == {12: "/data/photos/0/p012.png", 30: "/data/photos/0/p030.png"}


class Fold(Numbered):
    def __init__(self, numbers):
        self.numbers = [*numbers]
        self.files = [f"p{number:03d}.png" for number in numbers]

    def __getitem__(self, index):
        return torch.tensor([index / 40]), self.numbers[index]


@pytest.mark.parametrize("text", ["p003.png", '# training dataset: Fold, 32 samples\n3  # "p003.png" cut short'])
def test_a_name_is_left_out_of_every_fold_even_if_the_first_holds_it_out(watch, tmp_path, text):
    def train_fold(held_out):
        validation = DataLoader(Fold(held_out), 4)
        seen = train(DataLoader(Fold([n for n in range(40) if n not in held_out]), 4), epochs=1)
        return {*range(40)} - {*validation.dataset.numbers} - {n for batch in seen for n in batch}

    (tmp_path / "bad.txt").write_text(text)
    folds = [range(start, start + 8) for start in range(0, 40, 8)] + [range(start, 40, 5) for start in range(3)]
    watched = watch(lambda: [*map(train_fold, folds)], exclude=tmp_path / "bad.txt")
    assert watched.result == [set()] + [{3}] * 7


@pytest.mark.parametrize(
    ("parts", "counts"),
    [
        ([(range(32), range(32, 40)), (range(9, 40), range(9)), (range(30), range(30, 40))], [0, 0, 0]),
        ([(range(32), range(8)), (range(9, 40), range(12))], [1, 1]),
    ],
    ids=["folds", "separate data with the same names"],
)
def test_a_checks_file_and_datasets_of_other_lengths(watch, tmp_path, parts, counts):
    def count_of_the_listed(trained, held_out):
        model = nn.Linear(1, 1)
        seen = train(DataLoader(Fold(trained), 4), 1, model)
        with torch.no_grad():
            for x, numbers in DataLoader(Fold(held_out), 4):
                model(x)
                seen.append(numbers.tolist())
        return [number for batch in seen for number in batch].count(3)

    (tmp_path / "bad.txt").write_text('# training dataset: Fold, 32 samples\n3  # "p003.png" cut short')
    assert watch(lambda: [count_of_the_listed(*each) for each in parts], exclude=tmp_path / "bad.txt").result == counts


def test_a_name_that_several_samples_share_does_not_stand_in_for_an_index(watch, tmp_path):
    (tmp_path / "bad.txt").write_text('# training dataset: Fold, 32 samples\n3  # "p003.png" cut short')
    loader = DataLoader(Fold([number // 4 for number in range(32)]), 4)
    assert "sample 3 was" in str(
        watch(lambda: train(loader), exclude=tmp_path / "bad.txt", raises=StepwatchError).error
    )


class Reshuffling(data.Dataset):
    """With `only`, another list that goes with the samples is shuffled in their place."""

    def __init__(self, bad=None, only=None):
        self.files, self.bad = [f"{number}.png" for number in range(40)], bad
        self.label_of = dict.fromkeys(self.files, 0)
        self.shuffled = self.files if only is None else [*map(only, range(40))]

    def __len__(self):
        return 40

    def __getitem__(self, index):
        number = int(self.files[index].partition(".")[0])
        return torch.tensor([torch.nan if number == self.bad else number / 40]), number

    def passes(self):
        for _ in range(4):
            yield from DataLoader(self, 4)
            self.shuffled[:] = self.shuffled[-7:] + self.shuffled[:-7]


def of_each_pass(seen):
    return [{*each} for each in torch.tensor(seen).view(4, 40).tolist()]


@pytest.mark.parametrize("only", [None, int, str], ids=["its samples", "seeds", "unpaired partners"])
def test_a_sample_stays_out_when_its_dataset_shuffles(watch, only):
    seen = watch(lambda: train(Reshuffling(only=only).passes(), 1), exclude=[17]).result
    assert of_each_pass(seen) == [{*range(40)} - {17}] * 4


class ThroughAnOrder(Reshuffling):
    def __init__(self):
        super().__init__(only=int)

    def __getitem__(self, index):
        index = self.shuffled[index]
        return super().__getitem__(index)


class InATable(data.Dataset):
    """It holds each sample's number and a missing value, in a table that `make` builds and `shuffle` reorders."""

    def __init__(self, make, shuffle):
        self.table, self.shuffle = make([[number, math.nan] for number in range(40)]), shuffle

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if torch.is_tensor(index):
            index = index.tolist()
        return torch.zeros(1), int(self.table[index][0])

    def passes(self):
        for _ in range(4):
            yield from DataLoader(self, 4)
            self.table = self.shuffle(self.table)


class ByPosition(InATable):
    def __getitem__(self, index):
        return torch.zeros(1), int(self.table.iloc[index, 0])


class ByLabel(InATable):
    def __getitem__(self, index):
        return torch.zeros(1), int(self.table.loc[index, 0])


class WithTargets(InATable):
    def __getitem__(self, index):
        return torch.as_tensor(self.table[index][:1]), index


def shuffled_frame(frame):
    return frame.sample(frac=1, random_state=1)


SHUFFLING = {
    "an order": ThroughAnOrder,
    "a tensor": lambda: InATable(torch.tensor, lambda table: table.roll(7, 0)),
    "an array": lambda: InATable(np.array, lambda table: np.roll(table, 7, 0)),
    "a frame by position": lambda: ByPosition(pd.DataFrame, shuffled_frame),
    "a frame by label": lambda: ByLabel(pd.DataFrame, shuffled_frame),
    "a frame with new labels": lambda: ByLabel(pd.DataFrame, lambda old: shuffled_frame(old).reset_index(drop=True)),
    "only its targets": lambda: WithTargets(lambda rows: torch.tensor(rows) / 40, lambda table: table.roll(7, 0)),
}


@pytest.mark.parametrize("make", SHUFFLING.values(), ids=SHUFFLING)
def test_a_sample_stays_out_however_its_dataset_holds_the_order(watch, make):
    seen = watch(lambda: train(make().passes(), 1), exclude=[17]).result
    assert of_each_pass(seen) == [{*range(40)} - {17}] * 4


def test_recover_leaves_no_sound_sample_out_when_a_dataset_shuffles_itself(watch, capsys):
    seen = watch(lambda: train(Reshuffling(bad=17).passes(), 1), on_fault="recover").result
    assert of_each_pass(seen)[1:] == [{*range(40)} - {17}] * 3
    assert "--exclude" not in capsys.readouterr().err
