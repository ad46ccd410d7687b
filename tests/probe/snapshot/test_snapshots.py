"""What a snapshot holds, and what `capture` keeps out of it."""

import collections
import copy
import dataclasses
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import stepwatch
from stepwatch import StepwatchError
from support.watching import classification, fit, loader_of, network, same_weights


def nan_in(sample):
    features, labels = classification()
    features[sample] = torch.nan
    return features, labels


def test_it_holds_the_state_from_before_the_update(watch):
    (features, labels), before = nan_in(50), {}
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), network())
    optimizer = torch.optim.Adam(model.parameters())

    def draws():
        return torch.rand(()).item(), random.random(), np.random.rand()

    def train():
        for step, batch in enumerate(loader_of(features, labels), 1):
            if step == 7:
                before.update(
                    model=copy.deepcopy(model), optimizer=copy.deepcopy(optimizer.state_dict()), draws=draws()
                )
            fit(model, [batch], optimizer=optimizer)

    fault = watch(train).fault
    snapshot = stepwatch.load_snapshot(fault.id[:6])
    assert (snapshot.indices, snapshot.rows) == (list(range(48, 56)), [2])
    torch.testing.assert_close(snapshot.batch, [features[48:56], labels[48:56]], equal_nan=True, rtol=0, atol=0)
    assert [y.tolist() for _, y in snapshot.earlier_batches] == labels[24:48].view(3, 8).tolist()
    fresh = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), network())
    fresh_optimizer = torch.optim.Adam(fresh.parameters())
    snapshot.restore(fresh, fresh_optimizer)
    assert draws() == before["draws"]
    fresh[0].num_batches_tracked -= 1
    assert same_weights(fresh, before["model"])
    torch.testing.assert_close(fresh_optimizer.state_dict()["state"], before["optimizer"]["state"], rtol=0, atol=0)
    files = sorted(path.name for path in Path(fault.snapshot).iterdir())
    assert files == ["batch.safetensors", "context.safetensors", "snapshot.json", "state.safetensors"]
    with pytest.raises(StepwatchError, match="no saved model has the names and shapes of this Linear"):
        snapshot.restore(nn.Linear(2, 2))


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Nested:
    pair: Pair
    extras: dict


def test_a_nested_batch_comes_back_as_the_loader_gave_it(watch):
    def collate(rows):
        extras = {
            "files": ["甲.png", Path("b.png")],
            3: np.arange(2),
            "ratio": float("inf"),
            "word": "nan",
            "odd": object(),
        }
        return Nested(Pair(torch.stack(rows), torch.ones(2, dtype=torch.bfloat16)), extras)

    def train():
        for batch in DataLoader(torch.full((2, 6), 255.0), 2, collate_fn=collate):
            batch.extras.pop(3)
            fit(network(), [(batch.pair.left.div_(255), torch.tensor([0, 9]))])

    watch(train, raises=IndexError)
    batch = stepwatch.load_snapshot().batch
    assert (batch.pair.left.unique().tolist(), batch.pair.right.dtype) == ([255], torch.bfloat16)
    assert batch.extras.pop(3).tolist() == [0, 1]
    assert batch.extras == {"files": ["甲.png", "b.png"], "ratio": float("inf"), "word": "nan", "odd": None}


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2", "complex64", "bool"])
def test_a_field_of_a_rare_dtype_is_saved(watch, dtype):
    scans = (torch.arange(48.0).view(8, 6) % 5).to(getattr(torch, dtype))

    def train():
        batches = loader_of(scans, torch.tensor([0, 1, 2, 3, 0, 1, 9, 3]), batch_size=4)
        fit(network(), ((x.real.float(), y) for x, y in batches))

    (fault,) = watch(train, raises=IndexError).incidents
    saved = stepwatch.load_snapshot().batch[0]
    assert (fault.samples, saved.dtype, saved.tolist()) == ([6], scans.dtype, scans[4:].tolist())


def test_a_large_batch_that_the_script_scales_in_place_is_saved_unscaled(watch):
    def train():
        batches = loader_of(torch.full((4, 2**18), 255.0), torch.tensor([0, 0, 0, 9]), batch_size=2)
        fit(nn.Linear(2**18, 2), ((x.div_(255), y) for x, y in batches))

    watch(train, raises=IndexError)
    assert stepwatch.load_snapshot().batch[0].unique().tolist() == [255]


def test_with_no_loader_the_batch_is_what_the_model_was_called_with(watch):
    features, labels = nan_in(3)
    watch(lambda: fit(network(), [(features[8:], labels[8:]), (features[:8], labels[:8])]))
    torch.testing.assert_close(stepwatch.load_snapshot().batch, features[:8], equal_nan=True)


def test_earlier_batches_stay_under_the_cap(watch, monkeypatch):
    monkeypatch.setenv("STEPWATCH_BATCH_MEMORY_MB", "0.0003")
    watch(lambda: fit(network(), loader_of(*nan_in(50))))
    assert len(stepwatch.load_snapshot().earlier_batches) == 1


def test_weights_above_the_limit_are_left_out_and_the_incident_says_so(watch, monkeypatch):
    monkeypatch.setenv("STEPWATCH_MAX_WEIGHTS_MB", "0.0001")
    assert "leaves out the weights: a total of 720 bytes" in watch(lambda: fit(network(), loader_of(*nan_in(50)))).text
    with pytest.raises(StepwatchError, match="holds no weights"):
        stepwatch.load_snapshot().restore(network())


def test_weights_that_fit_only_without_the_optimizers_state_are_kept(watch, monkeypatch):
    monkeypatch.setenv("STEPWATCH_MAX_WEIGHTS_MB", "0.001")

    def train(batches):
        model = network()
        return fit(model, batches, optimizer=torch.optim.Adam(model.parameters()))

    batches = [*loader_of(*nan_in(50))]
    assert "leaves out the optimizer's state: a total of" in watch(lambda: train(batches)).text
    stepwatch.load_snapshot().restore(saved := network())
    torch.manual_seed(0)
    assert same_weights(saved, train(batches[:6]))


@pytest.mark.parametrize("turns", [1, 2])
def test_what_the_script_has_unfrozen_is_unfrozen_again_unless_optimizers_take_turns(watch, turns):
    def built():
        model = network()
        model[0].requires_grad_(False)
        return model

    def train():
        model = fit(built(), loader_of(*classification(16)))
        model[0].weight.requires_grad_()
        optimizers = [torch.optim.SGD(layer.parameters(), 0.1) for layer in (model[2], model[0])[:turns]]
        for batch in loader_of(*nan_in(50)):
            for optimizer in optimizers:
                fit(model, [batch], optimizer=optimizer)

    watch(train)
    stepwatch.load_snapshot().restore(model := built())
    assert (model[0].weight.requires_grad, model[0].bias.requires_grad) == (turns == 1, False)


def private_data():
    features, labels = nan_in(50)
    rows = [{"x": x, "y": y, "file": f"patient-{n}.dcm"} for n, (x, y) in enumerate(zip(features, labels, strict=True))]
    model = network()
    for batch in DataLoader(rows, 8):
        if batch["x"].isnan().any():
            assert F.cross_entropy(model(batch["x"]), batch["y"]).isfinite(), batch["file"]
        fit(model, [(batch["x"], batch["y"])])


@pytest.mark.parametrize(
    ("capture", "samples", "leaks"), [("full", [50], True), ("indices", [50], False), ("none", [], False)]
)
def test_capture_decides_what_leaves_the_process(watch, tmp_path, capture, samples, leaks):
    watched = watch(private_data, capture=capture, raises=AssertionError)
    on_disk = b"".join(path.read_bytes() for path in (tmp_path / "home" / "snapshots").rglob("*.*"))
    assert watched.fault.samples == samples
    assert (b"patient-50" in on_disk, "patient-50" in repr(watched.fault)) == (leaks, leaks)
    if capture == "indices":
        assert stepwatch.load_snapshot().indices == list(range(48, 56))
        assert (Path(watched.fault.snapshot) / "batch.safetensors").stat().st_size < 100
        with pytest.raises(StepwatchError, match="no batch content"):
            _ = stepwatch.load_snapshot().batch
    assert (watched.fault.snapshot is None) == (capture == "none")


def test_a_snapshot_that_cannot_be_written_costs_nothing_else(watch, tmp_path):
    def train():
        (tmp_path / "home" / "snapshots").rmdir()
        fit(network(), loader_of(*nan_in(50)))

    watched = watch(train)
    assert (watched.fault.samples, watched.fault.snapshot, watched.run.step) == ([50], None, 12)
    assert "the snapshot could not be saved" in watched.text


def test_damaged_and_newer_snapshots_are_refused_clearly(watch):
    folder = Path(watch(lambda: fit(network(), loader_of(*nan_in(50)))).fault.snapshot)
    (folder / "batch.safetensors").write_bytes(b"cut short")
    with pytest.raises(StepwatchError, match=r"cannot read .*batch\.safetensors"):
        _ = stepwatch.load_snapshot(folder).batch
    (folder / "snapshot.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(StepwatchError, match="newer stepwatch"):
        stepwatch.load_snapshot(folder)
    with pytest.raises(StepwatchError, match="there is no snapshot 'zz'"):
        stepwatch.load_snapshot("zz")


@pytest.mark.parametrize("way", ["an input with a gradient", "an input that is fitted", "keys"])
def test_with_indices_no_part_of_a_batch_is_stored(watch, tmp_path, way):
    def train():
        model, scale = network(), nn.Parameter(torch.tensor([7.25]))
        rows = [({f"anna_{n // 8}": torch.full((6,), 1000.5)}, 9 if n == 50 else 0) for n in range(96)]
        for named, y in DataLoader(rows, 8):
            (x,) = named.values()
            x = torch.autograd.Variable(x, requires_grad=way != "keys")
            optimizer = torch.optim.Adam([scale, *[x] * ("fitted" in way)], lr=0)
            fit(lambda x: model(x) * scale, [(x, y.clamp(max=3)), (x, y)], optimizer=optimizer)

    watched = watch(train, capture="indices", raises=IndexError)
    on_disk = b"".join(path.read_bytes() for path in (tmp_path / "home" / "snapshots").rglob("*.*"))
    assert watched.fault.samples == [50]
    assert (np.float32(7.25).tobytes() in on_disk, np.float32(1000.5).tobytes() in on_disk) == (True, False)
    assert "anna" not in f"{watched.steps()} {watched.fault} {on_disk}"


def test_with_indices_fields_that_the_script_names_keep_their_names(watch):
    def train():
        rows = [{"spectrum": x, "labels": y} for x, y in zip(*classification(), strict=True)]
        fit(network(), ((batch["spectrum"], batch["labels"]) for batch in DataLoader(rows, 8)))

    assert [*watch(train, capture="indices").steps()[0].fields] == ["spectrum", "labels"]


class Token:
    def __init__(self, sentence):
        self.sentence, self.neighbours = sentence, sentence.tokens


class Sentence:
    def __init__(self, label):
        self.label, self.tokens = label, []
        self.tokens += [Token(self) for _ in range(20)]


def test_a_batch_of_objects_that_refer_to_each_other_is_saved(watch):
    loader = torch.utils.data.DataLoader([Sentence(4 * (n == 13)) for n in range(16)], 8, collate_fn=list)
    batches = ((torch.rand(8, 6), torch.tensor([each.label for each in batch])) for batch in loader)
    fault = watch(lambda: fit(network(), batches), raises=IndexError).fault
    assert [each.label for each in stepwatch.load_snapshot(fault.snapshot).batch] == [0, 0, 0, 0, 0, 4, 0, 0]
