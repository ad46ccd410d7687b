"""Running a step again, or loading a sample again, leaves everything of the script's as it was."""

import array
import collections
import contextvars
import functools
import itertools
import logging
import math
import multiprocessing
import os
import pickle
import queue
import random
import shutil
import tempfile
import threading
import types
from os import remove as remove_file
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, default_collate

from support.watching import classification, fit, loader_of, network, same_weights

CALLS = 0
SEEN = []


class Slotted:
    __slots__ = ("count",)


class Stateful(nn.Module):
    """It changes everything that it can reach."""

    instances_called = 0

    def __init__(self, log):
        super().__init__()
        self.body, self.log, self.path = network(), log, log.name + ".more"
        self.generators = types.SimpleNamespace(
            new=np.random.default_rng(0), old=np.random.RandomState(0), python=[random.Random(0)]
        )
        self.own = {"torch": (torch.Generator().manual_seed(0),), "history": collections.OrderedDict(losses=[])}
        self.counts, self.ticks, self.schedule = np.zeros(2), itertools.count(1), iter([*range(100)])
        self.slotted, self.scale = Slotted(), nn.Parameter(torch.ones(()), requires_grad=False)
        self.balance = nn.Parameter(torch.zeros(1), requires_grad=False)
        self.local, self.context = threading.local(), contextvars.ContextVar("calls", default=0)
        self.numbers = array.array("i")
        self.context.set(0)
        self.slotted.count = self.local.count = total = 0

        def add():
            nonlocal total
            total += 1
            return total

        self.add = add

    def forward(self, x):
        global CALLS
        CALLS += 1
        SEEN.append(len(SEEN))
        Stateful.instances_called += 1
        self.counts += 1
        self.local.count += 1
        self.context.set(self.context.get() + 1)
        self.numbers.append(1)
        self.balance.numpy()[0] += 1
        self.slotted.count += 1
        self.scale.data = self.scale.data * 1.01
        self.own["history"]["losses"].append(1)
        generators = self.generators
        draws = [generators.new.random(), generators.old.rand(), generators.python[0].random()]
        draws += [torch.rand((), generator=self.own["torch"][0]).item(), next(self.ticks), next(self.schedule)]
        draws += [CALLS, len(SEEN), Stateful.instances_called, self.counts[0], self.slotted.count, self.add()]
        draws += [self.scale.item(), self.balance.item(), len(self.own["history"]["losses"])]
        draws += [self.local.count, self.context.get(), len(self.numbers)]
        print(draws, file=self.log)
        with open(self.path, "a") as file:  # noqa: PTH123
            file.write("called\n")
        logging.getLogger("training").warning("called")
        return self.body(x.log())


@pytest.mark.parametrize("mode", ["w", "w+"])
def test_a_diagnosis_leaves_whatever_the_model_can_reach_as_it_was(watch, tmp_path, caplog, mode):
    def train():
        global CALLS
        CALLS = Stateful.instances_called = 0
        SEEN.clear()
        caplog.clear()
        (tmp_path / "log.more").unlink(missing_ok=True)
        torch.manual_seed(0)
        features, labels = torch.rand(48, 6) + 0.1, torch.arange(48) % 4
        features[19, 0] = -1
        with (tmp_path / "log").open(mode) as log:
            fit(Stateful(log), loader_of(features, labels))
        return (tmp_path / "log").read_text(), (tmp_path / "log.more").read_text(), len(caplog.records)

    bare, watched = train(), watch(train)
    assert (watched.fault.op, watched.fault.samples) == ("log", [19])
    assert watched.result == bare


def test_a_step_that_draws_from_a_generator_function_is_not_run_again(watch):
    class Scheduled(nn.Linear):
        def forward(self, x):
            return super().forward((x * next(self.factors)).log())

    def train():
        model, features = Scheduled(6, 4), torch.ones(24, 6)
        model.factors, features[9] = (factor for factor in range(1, 100)), -1
        fit(model, loader_of(features, torch.arange(24) % 4))
        return next(model.factors)

    watched = watch(train)
    assert watched.result == 4
    assert "the op was not located: it draws from an iterator" in watched.text


def test_a_queue_that_the_model_uses_is_left_as_it_was(watch):
    class Banked(nn.Linear):
        def forward(self, x):
            if self.bank.full():
                self.bank.get()
            self.bank.put(float(x[0, 0]))
            return super().forward(x.log())

    model, features = Banked(6, 4), torch.arange(1.0, 25)[:, None].repeat(1, 6)
    model.bank, features[19, 1] = queue.Queue(2), -1
    assert watch(lambda: fit(model, loader_of(features, torch.arange(24) % 4))).fault.samples == [19]
    assert ([*model.bank.queue], type(model.bank)) == ([9, 17], queue.Queue)


def all_ignored(model):
    features, labels = classification()
    labels[16:24] = -100
    fit(model, loader_of(features, labels))
    with torch.no_grad():
        for x, y in loader_of(features, labels):
            nn.CrossEntropyLoss()(model(x), y)


def skipped_before_a_hand_written_update(model):
    features, labels = classification()
    features[20] = torch.nan
    for x, y in loader_of(features, labels):
        model.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        for parameter in model.parameters() if loss.isfinite() else ():
            parameter.data -= 0.1 * parameter.grad


@pytest.mark.parametrize("loop", [all_ignored, skipped_before_a_hand_written_update])
def test_what_is_no_incident_is_not_run_again(watch, loop):
    def train():
        # A count that nothing could put back.
        calls, model = bytearray(), network()
        model.register_forward_pre_hook(lambda *_, note=calls.append: note(1))
        loop(model)
        return len(calls)

    watched = watch(train)
    assert (watched.result, watched.incidents) == (train(), [])


class Augmented(Dataset):
    def __init__(self):
        self.features, self.labels = classification()
        self.features[20] = torch.nan
        self.drift = np.zeros((96, 6), "f4")
        self.transforms = [types.SimpleNamespace(generator=np.random.default_rng(0))]

    def __len__(self):
        return 96

    def __getitem__(self, index):
        self.features[index] *= 0.9
        drift = torch.from_numpy(self.drift[index]).add_(0.1)
        return self.features[index] + drift + self.transforms[0].generator.random(), self.labels[index]


def test_loading_samples_again_leaves_the_dataset_and_its_transforms_as_they_were(watch):
    def train():
        torch.manual_seed(0)
        data, model = Augmented(), network()
        batches = DataLoader(data, 8, collate_fn=lambda samples: torch.utils.data.default_collate(samples))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        fit(model, ((x.nan_to_num(), y) for x, y in batches), optimizer=optimizer)
        with torch.no_grad():
            for x, _ in batches:
                model(x)
        return fit(model, ((x.nan_to_num(), y) for x, y in batches), optimizer=optimizer)

    bare, watched = train(), watch(train)
    assert watched.fault.samples == [20]
    assert same_weights(watched.result, bare)


def in_memory(make, folder):
    return functools.lru_cache(maxsize=24)(make)


def in_another_process(make, folder):
    cache = multiprocessing.get_context("spawn").Manager().dict()
    return lambda index: torch.tensor(cache[index] if index in cache else cache.setdefault(index, make(index).tolist()))


def saved_by_torch(make, folder):
    def load(index):
        if not (folder / str(index)).exists():
            (folder / str(index)).mkdir()
            torch.save(sample := make(index), folder / str(index) / "sample.pt")
            return sample
        return torch.load(folder / str(index) / "sample.pt")

    return load


def moved_into_place(make, folder):
    def load(index):
        if not (path := folder / f"{index}.pickle").exists():
            descriptor, draft = tempfile.mkstemp(dir=folder)
            os.close(descriptor)
            Path(draft).write_bytes(pickle.dumps(make(index)))
            Path(draft).replace(path)
        return pickle.loads(path.read_bytes())

    return load


@pytest.mark.parametrize("cached", [in_memory, in_another_process, saved_by_torch, moved_into_place])
def test_a_search_of_the_dataset_fills_no_cache(watch, tmp_path, cached):
    class Mixed(Dataset):
        def __init__(self, folder):
            self.load = cached(lambda index: torch.rand(6) * (torch.nan if index == 5 else 1), folder)

        def __len__(self):
            return 32

        def __getitem__(self, index):
            own, other = self.load(index), self.load(random.randrange(8))
            return (own + other + torch.rand(6)) / 3, index % 4

    def evaluate():
        torch.manual_seed(0)
        random.seed(3)
        folder, model, files = Path(tempfile.mkdtemp(dir=tmp_path)), network(), []
        fit(model, loader_of(*classification()))
        with torch.no_grad():
            for x, y in DataLoader(Mixed(folder), 4):
                nn.CrossEntropyLoss()(model(x), y)
                files.append(sorted(path.name for path in folder.iterdir()))
        return files, torch.rand(()).item()

    bare, watched = evaluate(), watch(evaluate)
    assert watched.fault.rule == "nonfinite-input"
    assert watched.result == bare


@pytest.mark.parametrize("value", ["nan", "bad"])
def test_a_dataset_that_decodes_through_temporary_files_is_diagnosed_and_loses_no_file(watch, tmp_path, value):
    class Decoded(Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            with tempfile.TemporaryFile(dir=folder) as file:
                torch.save(value if index == 11 else "1", folder / "scratch.pt")
                file.write(torch.load(folder / "scratch.pt").encode())
                (folder / "scratch.pt").unlink()
                file.seek(0)
                return torch.full((6,), float(file.read())), 0

    (folder := tmp_path / "data").mkdir()
    (folder / "precious").touch()
    watched = watch(lambda: fit(network(), DataLoader(Decoded(), 8)), raises=ValueError if value == "bad" else None)
    assert (watched.fault.samples, [path.name for path in folder.iterdir()]) == ([11], ["precious"])


def test_a_dataset_that_empties_a_scratch_folder_is_diagnosed(watch, tmp_path):
    class Unpacked(Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            shutil.rmtree(tmp_path / "scratch", ignore_errors=True)
            (tmp_path / "scratch").mkdir()
            return torch.full((6,), float("bad" if index == 11 else "1")), 0

    assert watch(lambda: fit(network(), DataLoader(Unpacked(), 4)), raises=ValueError).fault.samples == [11]


@pytest.mark.parametrize("delete", ["file", "folder", "until gone", "by an imported name"])
@pytest.mark.parametrize("by", ["model", "dataset"])
def test_code_that_drops_its_oldest_file_drops_no_more_when_it_is_run_again(watch, tmp_path, by, delete):
    def train():
        folder, model, (x, y) = Path(tempfile.mkdtemp(dir=tmp_path)), network(), classification()
        for number in range(100):
            (folder / f"{number:02}").mkdir()
            (folder / f"{number:02}" / "part").touch()

        def drop_oldest():
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                Path(scratch, "inner").mkdir()
            oldest = min(folder.glob("*/part"))
            if delete == "folder":
                shutil.rmtree(oldest.parent)
            elif delete == "by an imported name":
                remove_file(oldest)  # noqa: PTH107
            elif delete == "until gone":
                while oldest.exists():
                    oldest.unlink()
            else:
                oldest.unlink()

        class Rotating(nn.Module):
            def forward(self, x):
                if by == "model":
                    drop_oldest()
                return x.log()

        class Consumed(Dataset):
            def __len__(self):
                return 16

            def __getitem__(self, index):
                if by == "dataset":
                    drop_oldest()
                return x[index].abs() * (-1 if index == 11 else 1), y[index]

        fit(nn.Sequential(Rotating(), model), DataLoader(Consumed(), 8, collate_fn=functools.partial(default_collate)))
        return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))

    bare, watched = train(), watch(train)
    assert watched.fault.rule == "nonfinite-forward"
    assert watched.result == bare


@pytest.mark.parametrize("save", [torch.save, lambda sample, path: path.write_bytes(pickle.dumps(sample))])
def test_samples_that_are_not_in_a_disk_cache_yet_are_not_blamed(watch, tmp_path, save):
    class Cached(Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            if not (path := tmp_path / f"{index}.pt").exists():
                save(float("bad" if index == 10 else "1"), path)
            return torch.full((6,), float(len(path.read_bytes()))), 0

    assert watch(lambda: fit(network(), DataLoader(Cached(), 8)), raises=ValueError).fault.samples == [10]


def test_a_models_dump_is_kept_and_a_function_that_it_took_meanwhile_works_afterwards(watch, tmp_path):
    # Neither is put back after a second run.
    calls, taken = bytearray(), queue.SimpleQueue()

    class Dumping(nn.Linear):
        def forward(self, x):
            calls.append(1)
            torch.save(len(calls), tmp_path / "dump.pt")
            taken.put(torch.save)
            return super().forward(x.log())

    watch(lambda: fit(Dumping(6, 4), loader_of(-torch.ones(8, 6), torch.arange(8) % 4)))
    [taken.get() for _ in calls][-1]("later", tmp_path / "checkpoint.pt")
    assert len(calls) > 1
    assert [torch.load(tmp_path / name) for name in ("dump.pt", "checkpoint.pt")] == [1, "later"]


def count_in(file):
    file.seek(0)
    count = int(file.read())
    file.seek(0)
    file.write(str(count + 1))
    file.flush()


def count_in_a_new_handle(path):
    with path.open("r+") as file:
        count_in(file)


def count_in_a_map(path):
    np.memmap(path)[0] += 1


def count_in_hdf5(path):
    with h5py.File(path.with_suffix(".h5"), "a") as file:
        file["count"][0] += 1


@pytest.mark.parametrize("how", ["r+", "open r+", "memmap", "h5py", "open h5py", "new h5py"])
@pytest.mark.parametrize("by", ["model", "dataset"])
def test_a_file_that_is_changed_in_place_is_not_changed_again(watch, tmp_path, by, how):
    def train():
        path, (x, y), calls = Path(tempfile.mkdtemp(dir=tmp_path), "count"), classification(), bytearray()
        path.write_text("0")
        with h5py.File(path.with_suffix(".h5"), "w") as made:
            made["count"] = [0]

        def change():
            if how == "new h5py":
                calls.append(1)
                with h5py.File(path.with_suffix(".new"), "w") as new:
                    new["calls"] = len(calls)
            elif how == "open h5py":
                table["count"][0] += 1
            elif how == "open r+":
                count_in(handle)
            else:
                {"r+": count_in_a_new_handle, "memmap": count_in_a_map, "h5py": count_in_hdf5}[how](path)

        class Counting(nn.Module):
            def forward(self, x):
                if by == "model":
                    change()
                return x.log()

        class Counted(Dataset):
            def __len__(self):
                return 16

            def __getitem__(self, index):
                if by == "dataset":
                    change()
                return x[index].abs() * (-1 if index == 11 else 1), y[index]

        with path.open("r+") as handle, h5py.File(path.with_suffix(".h5"), "a") as table:
            loader = DataLoader(Counted(), 8, collate_fn=functools.partial(default_collate))
            fit(nn.Sequential(Counting(), network()), loader)
            in_table = table["count"][0]
        with h5py.File(path.with_suffix(".new"), "a") as new:
            return path.read_bytes(), in_table, [each[()] for each in new.values()]

    bare, watched = train(), watch(train)
    assert watched.fault.rule == "nonfinite-forward"
    assert watched.result == bare != (b"0", 0, [])


@pytest.mark.parametrize("through", ["handle", "memmap", "h5py"])
def test_a_file_that_could_be_written_and_is_only_read_is_loaded_again(watch, tmp_path, through):
    values = np.ones((16, 6), "float32")
    values[11] = -1
    values.tofile(path := tmp_path / "values")
    with h5py.File(tmp_path / "values.h5", "w") as file:
        file["values"] = values

    class Stored(Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            if through == "h5py":
                with h5py.File(tmp_path / "values.h5", "r+") as file:
                    row = file["values"][index]
            elif through == "memmap":
                row = np.memmap(filename=path, dtype="float32").reshape(16, 6)[index]
            else:
                handle.seek(index * 24)
                row = np.fromfile(handle, "float32", 6)
            return torch.tensor([math.sqrt(value) for value in row]), 0

    with path.open("r+b") as handle:
        assert watch(lambda: fit(network(), DataLoader(Stored(), 8)), raises=ValueError).fault.samples == [11]
