"""What the probe keeps of a run's tensors stays within its budget, and is never the script's own buffer."""

import collections
import gc
import mmap
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

import stepwatch
from support.watching import classification, fit, loader_of, network

MB = 2**20
WIDTH = 1024


class Made(Dataset):
    """Each item is a whole batch. It remembers, weakly, the storage of each."""

    def __init__(self, make, count=8):
        self.make, self.count, self.storages = make, count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        tensor = self.make(index)
        self.storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor


def rows(megabytes):
    return torch.ones(megabytes * MB // 4 // WIDTH, WIDTH)


def live_bytes():
    storages = (found.untyped_storage() for found in gc.get_objects() if type(found) is torch.Tensor and found.is_cpu)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages if storage.nbytes() > MB}.values())


def regress(batches, after_step=lambda: None):
    model = nn.Linear(WIDTH, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    for x in batches:
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()
        del x
        after_step()


def test_batches_that_were_listed_and_shuffled_go_without_a_garbage_collection(watch):
    data = Made(lambda _: rows(1))

    def train():
        gc.disable()
        try:
            regress(x for _ in range(4) for x in [*DataLoader(data, batch_size=None)][::-1])
            return [storage() is not None for storage in data.storages[:16]]
        finally:
            gc.enable()

    assert sum(watch(train).result) <= 2


@pytest.mark.parametrize("kind", ["whole", "views", "edited", "edited and too large"])
def test_held_storages_fit_the_budget(watch, monkeypatch, kind):
    monkeypatch.setenv("STEPWATCH_BATCH_MEMORY_MB", "10")
    sizes = {"whole": 4, "views": 16, "edited": 4, "edited and too large": 12}
    data = Made(lambda _: rows(sizes[kind])[: 512 if kind == "views" else None], count=6)
    gc.collect()
    before, held = live_bytes(), []

    def train():
        batches = DataLoader(data, batch_size=None)
        regress(map(torch.Tensor.neg_, batches) if "edited" in kind else batches, lambda: held.append(live_bytes()))

    assert len(watch(train).steps()) == 6
    assert max(held) - before <= 10e6


def test_shared_memory_is_given_back_when_its_step_ends(watch):
    alive = []

    def make(index):
        alive.append(sum(storage() is not None for storage in data.storages))
        return rows(2).share_memory_()

    data = Made(make)
    watch(lambda: regress(DataLoader(data, batch_size=None)))
    assert alive == [0] * 8


def test_so_is_that_of_a_pass_which_no_model_takes(watch):
    def look():
        for _ in zip(range(4), DataLoader(data, batch_size=None), strict=False):
            pass
        del _
        regress(DataLoader(Made(lambda _: rows(1), 2), batch_size=None))
        return [storage() for storage in data.storages]

    data = Made(lambda _: rows(2).share_memory_())
    assert watch(look).result == [None] * 4


@pytest.mark.parametrize("kind", ["shared", "a view", "an array's", "larger than the budget"])
def test_a_large_batch_that_the_script_has_converted_still_names_its_sample(watch, monkeypatch, kind):
    monkeypatch.setenv("STEPWATCH_BATCH_MEMORY_MB", "1" if "larger" in kind else "64")
    features, labels = torch.ones(16, 2**17), torch.arange(16) % 2
    labels[13] = 2
    convert = {
        "shared": torch.Tensor.share_memory_,
        "a view": lambda x: x.repeat(8, 1)[:4],
        "an array's": lambda x: torch.from_numpy(x.numpy().copy()),
    }.get(kind, lambda x: x)

    def collate(samples):
        x, y = torch.utils.data.default_collate(samples)
        return convert(x), y

    def train():
        model = nn.Linear(2**17, 2).double()
        for x, y in loader_of(features, labels, batch_size=4, collate_fn=collate):
            x = x.double()
            F.cross_entropy(model(x), y).backward()

    watched = watch(train, raises=IndexError)
    assert watched.fault.samples == [13]
    assert ("leaves out the batch's field 0" in watched.text) == ("larger" in kind)
    if "larger" not in kind:
        assert torch.equal(stepwatch.load_snapshot().batch[0], features[12:])


@pytest.mark.parametrize("count", [64, 4096])
@pytest.mark.parametrize("way", ["slices", "a loader", "a loader that is left", "evaluation", "an odd dtype"])
def test_the_script_can_close_the_mmap_that_its_batches_came_from(watch, way, count):
    def use(buffer):
        data = torch.from_numpy(np.frombuffer(buffer, "f4").reshape(-1, WIDTH))
        if way == "slices":
            regress(data.split(count // 4))
        elif way == "evaluation":
            with torch.no_grad():
                nn.Linear(WIDTH, 1)(data)
        elif way == "an odd dtype":
            tokens = np.frombuffer(buffer, "u2").reshape(-1, WIDTH)
            regress(torch.tensor(tokens[start : start + 8], dtype=torch.float32) for start in range(4))
        else:
            batches = iter(DataLoader(TensorDataset(data.view(4, -1, WIDTH)), batch_size=None))
            regress(x for _, (x,) in zip(range(2 if "left" in way else 5), batches, strict=False))

    def train():
        with mmap.mmap(-1, count * WIDTH * 4) as buffer:
            use(buffer)
        return buffer.closed

    assert watch(train).result


def test_a_snapshot_leaves_room_on_the_disk_and_says_what_it_left_out(watch, monkeypatch):
    def train():
        features, labels = classification()
        features[50] = torch.nan
        fit(nn.Sequential(nn.Linear(6, 2**15), nn.Linear(2**15, 4)), loader_of(features, labels))

    usage = collections.namedtuple("usage", "total used free")
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage(10**9, 0, 4 * MB))
    watched = watch(train)
    assert "leaves out the weights: 1.44 MB would leave too little room on the disk" in watched.text
    assert sum(path.stat().st_size for path in Path(watched.fault.snapshot).iterdir()) < 0.4 * MB
    assert stepwatch.load_snapshot().batch[0][2].isnan().all()


def test_weights_are_saved_in_pieces_and_come_back_whole(watch):
    model, largest = network(), []
    model.register_buffer("large", torch.arange(2**23 + 6, dtype=torch.float32).view(1, 2, -1).mT)
    model.register_buffer("coarse", torch.tensor([1.5, -3], dtype=torch.bfloat16))
    model.register_buffer("flag", torch.tensor(True))
    model.register_buffer("phase", torch.tensor([1 + 2j]))
    model.register_buffer("nothing", torch.zeros(0, 3))

    class Allocations(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not op.is_view:
                largest.append(result.numel() * result.element_size())
            return result

    def train():
        fit(model, [(torch.rand(2, 6), torch.tensor([0, 1]))])
        model(torch.rand(2, 6))
        raise KeyError

    with Allocations():
        watch(train, raises=KeyError)
    expected = {name: buffer.clone() for name, buffer in model.named_buffers()}
    for buffer in model.buffers():
        buffer.zero_()
    stepwatch.load_snapshot().restore(model)
    assert all(torch.equal(buffer, expected[name]) for name, buffer in model.named_buffers())
    assert max(largest) <= 8 * MB
