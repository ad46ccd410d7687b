"""From a guilty row to its dataset index and its name, and what is wrong with a bad label."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Subset,
    TensorDataset,
)

from support.watching import classification, fit, loader_of, network

GUILTY = 150


def dataset():
    features, labels = classification(200)
    labels[GUILTY] = 4
    return TensorDataset(features, labels)


def one_ahead(loader, copy=torch.clone):
    batches = iter(loader)
    ahead = [copy(tensor) for tensor in next(batches)]
    for batch in batches:
        current, ahead = ahead, [copy(tensor) for tensor in batch]
        yield current
    yield ahead


def in_groups(loader):
    batches = iter(loader)
    while group := [batch for _, batch in zip(range(4), batches, strict=False)]:
        yield from ([torch.tensor(tensor.numpy()) for tensor in batch] for batch in group)


class Sorting(Dataset):
    """It is given a batch's indices at once, and sorts them as HDF5 demands."""

    def __init__(self, noise=0):
        self.data, self.noise = dataset(), noise

    def __len__(self):
        return len(self.data)

    def __getitem__(self, indices):
        x, y = self.data[sorted(indices)]
        return x + self.noise * torch.randn_like(x), y


class SortingSamples(Sorting):
    def __getitems__(self, indices):
        return [self.data[index] for index in sorted(indices)]


def whole_batches(data):
    return DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), 8, False))


FEEDS = {
    "whole batches": lambda: whole_batches(dataset()),
    "whole batches that are sorted": lambda: whole_batches(Sorting()),
    "whole batches that are sorted and augmented": lambda: whole_batches(Sorting(0.1)),
    "samples that are sorted": lambda: DataLoader(SortingSamples(), 8, shuffle=True),
    "shuffled": lambda: DataLoader(dataset(), 8, shuffle=True),
    "workers": lambda: DataLoader(dataset(), 8, shuffle=True, num_workers=2),
    "workers out of order": lambda: DataLoader(dataset(), 8, shuffle=True, num_workers=2, in_order=False),
    "nested subsets": lambda: DataLoader(Subset(Subset(dataset(), range(199, 20, -1)), torch.arange(10, 170)), 8),
    "no batching": lambda: DataLoader(dataset(), batch_size=None),
    "prefetcher": lambda: one_ahead(DataLoader(dataset(), 8, shuffle=True)),
    "prefetcher through numpy": lambda: one_ahead(DataLoader(dataset(), 8), lambda t: torch.tensor(t.numpy())),
    "several fetched at once": lambda: in_groups(DataLoader(dataset(), 8)),
    "some passed over": lambda: (b for n, b in enumerate(DataLoader(dataset(), 8)) if n % 3 != 2),
    "collation that sorts": lambda: DataLoader(
        dataset(),
        8,
        collate_fn=lambda rows: torch.utils.data.default_collate(sorted(rows, key=lambda row: float(row[0][0]))),
    ),
    "collation that filters": lambda: DataLoader(
        dataset(), 8, collate_fn=lambda rows: torch.utils.data.default_collate([row for row in rows if row[1] != 0])
    ),
}


@pytest.mark.parametrize("feed", FEEDS)
def test_the_dataset_index_is_found(watch, feed):
    assert watch(lambda: fit(network(), FEEDS[feed]()), raises=IndexError).fault.samples == [GUILTY]


def test_no_sample_is_named_where_a_datasets_order_cannot_be_measured(watch):
    data = Sorting(0.1)
    data.data.tensors[1].zero_()
    data.data.tensors[0][GUILTY, 0] = torch.nan
    fault = watch(lambda: fit(network(), whole_batches(data))).fault
    assert not fault.samples and GUILTY in fault.suspects


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("key_of", [lambda index: f"utt{index}", lambda index: (224, index)], ids=["text", "tuple"])
def test_a_samplers_own_key_names_the_sample(watch, key_of, is_sorted):
    def by_first_feature(rows):
        return torch.utils.data.default_collate(sorted(rows, key=lambda row: float(row[0][0])))

    samples = {key_of(index): sample for index, sample in enumerate(dataset())}
    loader = DataLoader(samples, 8, sampler=[*samples], collate_fn=by_first_feature if is_sorted else None)
    assert watch(lambda: fit(network(), loader), raises=IndexError).fault.sample_names == [str(key_of(GUILTY))]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_dataset_that_ignores_its_index_has_one_only_if_it_is_read_in_order(watch, shuffle):
    class ReadsOn(Dataset):
        rows = (row for row in dataset())

        def __len__(self):
            return 200

        def __getitem__(self, index):
            return next(self.rows)

    fault = watch(lambda: fit(network(), DataLoader(ReadsOn(), 8, shuffle=shuffle)), raises=IndexError).fault
    assert (fault.rows, fault.samples, fault.suspects) == ([GUILTY % 8], [] if shuffle else [GUILTY], [])


def test_workers_that_last_keep_the_subset_that_they_began_with(watch):
    def passes():
        loader = DataLoader(part := Subset(dataset(), range(144, 160)), 8, num_workers=1, persistent_workers=True)
        yield from ((x, y % 4) for x, y in loader)
        part.indices = range(16)
        yield from loader

    assert watch(lambda: fit(network(), passes()), raises=IndexError).fault.samples == [GUILTY]


def test_an_iterable_dataset_has_rows_but_no_indices(watch):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(dataset())

    fault = watch(lambda: fit(network(), DataLoader(Stream(), 8)), raises=IndexError).fault
    assert (fault.rows, fault.samples) == ([GUILTY % 8], [])


class Folder(Dataset):
    def __init__(self, name, bad=None):
        self.samples = [(f"{name}/照片 {index}.png", 4 if index == bad else index % 4) for index in range(50)]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return torch.rand(6), self.samples[index][1]


def test_the_file_is_named(watch):
    data = Subset(ConcatDataset([Folder("a"), Folder("b", bad=7)]), range(30, 100))
    fault = watch(lambda: fit(network(), DataLoader(data, 8)), raises=IndexError).fault
    assert (fault.samples, fault.sample_names) == ([57], ["b/照片 7.png"])


def test_sequence_first_batches(watch):
    def train():
        texts = [torch.randint(1, 20, (length,)) for length in torch.randint(3, 9, (40,)).tolist()]
        texts[21][1] = 20
        batches = DataLoader(texts, 4, collate_fn=lambda rows: (pad_sequence(rows), torch.zeros(())))
        fit(nn.Embedding(20, 3), batches, lambda output, _: output.mean())

    watched = watch(train, raises=IndexError)
    assert watched.fault.samples == [21]
    assert "nn.Embedding(21, width)\nlarger ids may follow" in watched.fault.fix


def test_a_model_that_can_resize_its_token_table_is_told_to(watch):
    class Resizable(nn.Embedding):
        def resize_token_embeddings(self, count): ...

    batches = loader_of(torch.arange(21).view(7, 3), torch.zeros(7))
    fault = watch(lambda: fit(Resizable(20, 3), batches, lambda output, _: output.mean()), raises=IndexError).fault
    assert "model.resize_token_embeddings(" in fault.fix


@pytest.mark.parametrize("length", [0, 2, 9])
def test_a_sample_is_found_among_others_that_begin_alike_and_are_sorted_by_length(watch, length):
    def collate(texts):
        return pad_sequence(sorted(texts, key=len, reverse=True), batch_first=True), torch.zeros(len(texts))

    def train():
        texts = [torch.arange(1.0, n + 1) for n in (4, 6, 5, length, 7, 3, 8, 1)]
        model = nn.Linear(1, 1)
        for x, _ in DataLoader(texts, 8, collate_fn=collate):
            (model(x[..., None]).sum((1, 2)) / ((x > 0).sum(1) - length)).mean().backward()
            model.weight.data -= model.weight.grad

    assert watch(train).fault.samples == [3]


def test_concatenated_graphs(watch):
    def collate(graphs):
        return torch.cat(graphs), torch.repeat_interleave(torch.tensor([len(graph) for graph in graphs]))

    def train():
        graphs = [torch.rand(nodes, 6) for nodes in torch.randint(2, 9, (40,)).tolist()]
        graphs[21][1, 0] = torch.nan
        fit(network(), DataLoader(graphs, 4, collate_fn=collate), lambda output, _: output.mean())

    assert watch(train).fault.samples == [21]


def ring_graphs():
    def ring(count):
        nodes = torch.arange(count)
        return [torch.rand(count, 6), torch.stack([nodes, nodes.roll(-1)]), torch.rand(())]

    return [ring(count) for count in torch.randint(5, 9, (40,)).tolist()]


def train_on_graphs(graphs):
    def collate(samples):
        nodes, edges, targets = zip(*samples, strict=True)
        counts = torch.tensor([len(each) for each in nodes])
        shifted = [each + first for each, first in zip(edges, counts.cumsum(0) - counts, strict=True)]
        return torch.cat(nodes), (torch.cat(shifted, 1), torch.repeat_interleave(counts), torch.stack(targets))

    def loss_of(states, rest):
        (source, target), graph, wanted = rest
        degree = torch.zeros(len(states)).index_add(0, source, torch.ones(len(source)))
        means = torch.zeros_like(states).index_add(0, source, states[target]) / degree[:, None]
        return F.mse_loss(torch.zeros(len(wanted)).index_add(0, graph, means[:, 0]), wanted)

    fit(network(), DataLoader(graphs, 4, collate_fn=collate), loss_of)


def test_the_graph_with_an_isolated_node_is_named(watch):
    graphs = ring_graphs()
    graphs[21][1] = graphs[21][1][:, 1:]
    assert watch(lambda: train_on_graphs(graphs)).fault.samples == [21]


@pytest.mark.parametrize("end", [0, 1])
def test_the_graph_with_an_edge_to_nowhere_is_named(watch, end):
    graphs = ring_graphs()
    graphs[21][1][end, 2] = 500
    assert watch(lambda: train_on_graphs(graphs), raises=Exception).fault.samples == [21]


GENERATOR = np.random.default_rng(0)
DRAWS = {
    "torch": lambda y: torch.randint(101, (len(y),)),
    "in the labels' shape": lambda y: torch.randint_like(y, 101),
    "numpy": lambda y: torch.from_numpy(GENERATOR.integers(101, size=len(y))),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_no_sample_is_blamed_for_an_index_that_was_drawn_at_random(watch, draw):
    schedule = torch.rand(100)

    def train():
        fit(network(), loader_of(*classification()), lambda out, y: schedule[draw(y)] @ out[:, 0], epochs=50)

    fault = watch(train, raises=IndexError).fault
    assert (fault.rule, fault.rows, fault.samples) == ("index-out-of-range", [], [])


def test_a_batch_that_is_spoilt_on_a_way_through_numpy(watch):
    features, labels = classification(200)
    features[GUILTY] = 1

    def scaled(batches):
        for x, y in batches:
            with np.errstate(all="ignore"):
                yield torch.from_numpy(x.numpy() / x.numpy().std(1, keepdims=True)), y

    fault = watch(lambda: fit(network(), scaled(loader_of(features, labels, shuffle=True)))).fault
    assert (fault.rule, fault.samples) == ("nonfinite-input", [GUILTY])


def test_no_sample_is_blamed_for_a_stored_tensor_that_has_the_batchs_size(watch):
    stored = torch.zeros(8, 4)
    stored[5, 0] = torch.nan
    fault = watch(lambda: fit(network(), loader_of(*classification()), lambda out, _: (out * stored).mean())).fault
    assert (fault.rule, fault.rows) == ("nonfinite-input", [])


def test_labels_that_are_looked_up_in_python(watch):
    def loss_of(output, labels):
        return F.cross_entropy(output, torch.tensor([{0: 3, 1: 2, 2: 1, 3: 0}.get(n, -1) for n in labels.tolist()]))

    assert watch(lambda: fit(network(), FEEDS["shuffled"](), loss_of), raises=IndexError).fault.samples == [GUILTY]


def test_a_list_of_samples_as_in_detection(watch):
    def train():
        items = [(torch.rand(n, 6), {"labels": torch.zeros(n, dtype=torch.long)}) for n in [2, 3, 5] * 8]
        items[13][1]["labels"][1] = 9
        model, batches = network(), DataLoader(items, 4, collate_fn=lambda rows: tuple(zip(*rows, strict=True)))
        pairs = ((torch.cat(boxes), torch.cat([target["labels"] for target in targets])) for boxes, targets in batches)
        fit(model, pairs)

    assert watch(train, raises=IndexError).fault.samples == [13]


def test_the_longest_sample_is_blamed_for_positions_from_arange(watch):
    def train():
        texts = [torch.ones(length, dtype=torch.long) for length in [5, 7, 6] * 8]
        texts[13] = torch.ones(11, dtype=torch.long)
        table = nn.Embedding(8, 3)
        batches = DataLoader(texts, 4, collate_fn=lambda rows: (pad_sequence(rows, batch_first=True), None))
        optimizer = torch.optim.SGD(table.parameters(), 0.1)
        fit(lambda ids: table(torch.arange(ids.size(1))), batches, lambda output, _: output.mean(), optimizer=optimizer)

    watched = watch(train, raises=IndexError)
    assert watched.fault.samples == [13]
    assert "needs 11 positions" in watched.text


def test_the_longest_sample_is_blamed_where_a_prompt_takes_positions_too(watch):
    class Prompted(nn.Embedding):
        def forward(self, ids):
            return super().forward(torch.arange(4 + ids.size(1)))

    texts = [torch.ones(10 if index == 13 else 3 + index % 5, dtype=torch.long) for index in range(24)]
    batches = DataLoader(texts, 4, collate_fn=lambda rows: (pad_sequence(rows, batch_first=True), None))
    fault = watch(lambda: fit(Prompted(12, 3), batches, lambda output, _: output.mean()), raises=IndexError).fault
    assert fault.samples == [13] and "tokens[:, :8]" in fault.fix


class Boxes(nn.Module):
    def __init__(self):
        super().__init__()
        self.x_positions, self.widths = nn.Embedding(50, 4), nn.Embedding(50, 4)

    def forward(self, boxes):
        return self.x_positions(boxes[:, 1]) + self.widths(boxes[:, 1] - boxes[:, 0])


@pytest.mark.parametrize(("end", "advice"), [(70, "nn.Embedding(71"), (4, "ends before it begins")])
def test_a_bad_coordinate_gets_no_advice_on_tokens(watch, end, advice):
    boxes = torch.tensor([[10 + index % 7, 20 + index] for index in range(24)])
    boxes[13, 1] = end
    fault = watch(lambda: fit(Boxes(), loader_of(boxes, torch.arange(24) % 4)), raises=IndexError).fault
    assert fault.samples == [13] and advice in fault.fix
    assert "token" not in fault.fix and "pad" not in fault.fix


class SlicedPositions(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(9, 4)
        self.register_buffer("pe", torch.randn(12, 4))

    def forward(self, ids):
        return self.tokens(ids) + self.pe[: ids.size(1)]


@pytest.mark.parametrize(("axis", "samples"), [(2, [21]), (1, [])], ids=["too long", "a mask on the wrong axis"])
def test_the_longest_sample_is_blamed_for_a_sliced_table_that_is_too_short(watch, axis, samples):
    texts = [torch.randint(1, 9, (15 if index == 21 else 3 + index % 8,)) for index in range(40)]
    batches = DataLoader(texts, 8, collate_fn=lambda rows: [pad_sequence(rows, batch_first=True)] * 2)

    def loss_of(output, ids):
        return (output * ids.unsqueeze(axis)).mean()

    assert watch(lambda: fit(SlicedPositions(), batches, loss_of), raises=RuntimeError).fault.samples == samples


def test_a_loader_that_gives_only_indices(watch):
    features, labels = classification(200)
    features[GUILTY, 0] = torch.nan
    loader = DataLoader(range(200), 8, shuffle=True)
    fault = watch(lambda: fit(network(), ((features[picked], labels[picked]) for picked in loader))).fault
    assert (fault.rule, fault.samples) == ("nonfinite-input", [GUILTY])


def test_a_loaders_own_error_names_the_sample(watch):
    class Broken(Folder):
        def __getitem__(self, index):
            if index == 19:
                raise OSError("image file is truncated")
            return super().__getitem__(index)

    watched = watch(lambda: fit(network(), DataLoader(Broken("a"), 8, num_workers=1)), raises=OSError)
    assert (watched.fault.summary, watched.fault.step) == ("OSError: image file is truncated", 3)
    assert (watched.fault.samples, watched.fault.sample_names) == ([19], ["a/照片 19.png"])
    assert watched.fault.source.startswith("raise OSError")


def test_a_sample_that_cannot_be_stacked_with_the_others_is_named(watch):
    items = [(torch.rand(5 if index == 19 else 6), 0) for index in range(32)]
    fault = watch(lambda: fit(network(), DataLoader(items, 8)), raises=RuntimeError).fault
    assert (fault.samples, "differ in shape" in fault.fix) == ([19], True)


def maps(edit):
    labels = torch.randint(0, 4, (48, 1, 3, 3)).repeat_interleave(4, 2).repeat_interleave(4, 3).float()
    labels[20:] = edit(labels[20:])
    return loader_of(torch.rand(48, 3, 12, 12), labels[:, 0].long())


def with_void(labels):
    return labels.masked_fill(labels == 3, 255)


LABEL_FAULTS = {
    "a stray label: 144 earlier labels were all in 0..3": lambda: fit(network(), DataLoader(dataset(), 8)),
    "a stray label: 144 earlier": lambda: fit(
        network(), DataLoader(dataset(), 8), lambda out, y: F.cross_entropy(out, y.clamp_min(1), ignore_index=0)
    ),
    "they count from 1": lambda: fit(network(), loader_of(torch.rand(64, 6), torch.arange(64) % 4 + 1, batch_size=32)),
    "may count from 1, or this one is wrong": lambda: fit(
        network(), loader_of(torch.rand(65, 6), torch.cat([torch.arange(64) % 3 + 1, torch.tensor([4])]), batch_size=5)
    ),
    "what NaN becomes": lambda: fit(network(), loader_of(torch.rand(8, 6), torch.tensor([1] * 7 + [-(2**63)]))),
    "so they may count from 1": lambda: fit(
        network(2), loader_of(torch.rand(32, 6), 1 + (torch.arange(32) == 29).long(), batch_size=32)
    ),
    "labels run up to 9, but layer 2 has only 4 outputs": lambda: fit(
        network(), loader_of(torch.rand(40, 6), torch.arange(40) % 10, batch_size=20)
    ),
    "are 255, a usual void or padding value": lambda: fit(nn.Conv2d(3, 4, 1), maps(with_void)),
    "the label map was interpolated": lambda: fit(
        nn.Conv2d(3, 4, 1), maps(lambda m: F.avg_pool2d(with_void(m), 3, 1, 1))
    ),
    "grey levels, scaled up from class ids": lambda: fit(
        nn.Conv2d(3, 4, 1), loader_of(torch.rand(8, 3, 4, 4), torch.randint(0, 4, (8, 4, 4)) * 85)
    ),
    "it was scaled like an image": lambda: fit(
        nn.Conv2d(3, 4, 1),
        loader_of(torch.rand(8, 3, 4, 4), (torch.randint(0, 4, (8, 4, 4)) / 255 - 0.5) / 0.5),
        lambda output, target: F.cross_entropy(output, target.long()),
    ),
}


@pytest.mark.parametrize("words", LABEL_FAULTS)
def test_bad_labels_are_told_apart(watch, words):
    (evidence,) = watch(LABEL_FAULTS[words], raises=IndexError).fault.evidence
    assert words in evidence


class Graphs:
    """Callable, as torch_geometric's batches are."""

    def __init__(self, items):
        self.x, self.y = (torch.stack(column) for column in zip(*items, strict=True))

    def __call__(self, name):
        return getattr(self, name)


def test_a_batch_that_can_be_called_is_still_data(watch):
    def train():
        fit(network(), ((batch("x"), batch("y")) for batch in DataLoader(dataset(), 8, collate_fn=Graphs)))

    fault = watch(train, raises=IndexError).fault
    assert (fault.samples, fault.field) == ([GUILTY], "y")


class Scan(torch.Tensor):
    pass


@pytest.mark.parametrize("on_fault", ["report", "skip"])
def test_a_tensor_subclass_is_guarded(watch, on_fault):
    def collate(items):
        return [torch.stack(column).as_subclass(Scan) for column in zip(*items, strict=True)]

    def train():
        fit(network(), DataLoader(dataset(), 8, collate_fn=collate))

    fault = watch(train, raises=IndexError if on_fault == "report" else None, on_fault=on_fault).fault
    assert (fault.rule, fault.samples) == ("index-out-of-range", [GUILTY])


def test_positions_in_a_feature_map_are_not_taken_for_classes(watch):
    def at_the_centres(maps, centres):
        return maps.flatten(2).gather(2, centres[:, None]).mean()

    batches = DataLoader(TensorDataset(torch.rand(8, 1, 4, 4), torch.arange(8, 24).view(8, 2)), 8)
    fault = watch(lambda: fit(nn.Conv2d(1, 1, 1), batches, at_the_centres), raises=RuntimeError).fault
    assert (fault.samples, fault.fix) == (
        [4, 5, 6, 7],
        "look at how the dataset computes it: field 1 holds the index itself",
    )


def test_one_early_bad_choice_is_not_put_down_to_a_head_with_one_output(watch):
    def train():
        labels = torch.arange(16) % 4
        labels[9] = 4
        model = nn.Sequential(nn.Linear(6, 1), nn.Flatten())
        fit(model, DataLoader(TensorDataset(torch.rand(16, 4, 6), labels), 4))

    verdict = "the model scores only 4 classes: either this label is wrong or the head is too narrow"
    assert verdict in watch(train, raises=IndexError).text


def test_normalised_pictures_as_the_targets_of_bce_are_not_said_to_need_a_division(watch):
    pictures = (torch.rand(16, 6) - 0.13) / 0.31

    def loss_of(output, target):
        return F.binary_cross_entropy(output.sigmoid(), target)

    fault = watch(lambda: fit(network(6), loader_of(pictures, pictures), loss_of), raises=RuntimeError).fault
    assert "take Normalize out" in fault.fix


def test_labels_that_become_minus_one_after_an_epoch_are_not_simply_to_be_ignored(watch):
    class Shifting(TensorDataset):
        def __getitem__(self, index):
            features, label = super().__getitem__(index)
            label -= 1
            return features, label

    batches = DataLoader(Shifting(torch.randn(32, 6), torch.arange(32) % 4 + 1), 8)
    fault = watch(lambda: fit(network(), batches, epochs=2), raises=IndexError).fault
    assert fault.fix.startswith("earlier epochs had no -1: look for code that changes the stored labels")


def test_a_folder_that_a_tool_has_left_is_to_be_removed(watch):
    pets = TensorDataset(torch.rand(9, 6), torch.arange(9) % 3 + 1)
    pets.classes = [".ipynb_checkpoints", "cat", "dog", "fox"]
    fault = watch(lambda: fit(network(3), DataLoader(pets, 9)), raises=IndexError).fault
    assert fault.fix == "remove .ipynb_checkpoints from the dataset's folder"


def test_ids_with_gaps_are_to_be_renumbered(watch):
    batches = loader_of(torch.arange(8) * 1000, torch.arange(8) % 4)
    assert "renumber them from 0" in watch(lambda: fit(nn.Embedding(8, 4), batches), raises=IndexError).fault.fix


@pytest.mark.parametrize("sample", [21, 213])
def test_a_label_that_is_used_before_the_model_in_a_round_of_accumulation(watch, sample):
    def train():
        (features, labels), model, weights = classification(320), network(), torch.ones(4)
        labels[sample], optimizer = 4, torch.optim.SGD(model.parameters(), 0.1)
        batches = iter(loader_of(features, labels))
        while one_round := [*itertools.islice(batches, 5)]:
            for x, y in one_round:
                chosen = weights[y]
                (chosen * F.cross_entropy(model(x), y, reduction="none")).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    fault = watch(train, raises=IndexError).fault
    assert (fault.samples, fault.step) == ([sample], sample // 8 + 1)


def test_a_queued_batch_that_is_prepared_between_two_backward_passes_begins_no_step(watch):
    def train():
        (features, labels), model, scales = classification(320), network(), torch.ones(320)
        scales[213], optimizer = -1, torch.optim.SGD(model.parameters(), 0.1)
        batches = iter(loader_of(features, labels, scales))
        queue = [*itertools.islice(batches, 3)]
        while queue:
            x, y, scale = queue.pop(0)
            F.cross_entropy(output := model(x), y).backward(retain_graph=True)
            for ahead in queue[:1]:
                ahead[0] = ahead[0] * 1.0
            (output[:, 0] * scale.log()).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            queue += itertools.islice(batches, 1)

    fault = watch(train).fault
    assert (fault.samples, fault.step, fault.op) == ([213], 213 // 8 + 1, "log")


def test_a_list_of_the_loaders_batches_in_another_order(watch):
    def train():
        features, labels = classification()
        features[21, 0] = torch.nan
        fit(network(), [*loader_of(features, labels)][::-1])

    assert watch(train).fault.samples == [21]


def test_a_sample_that_a_batch_holds_several_times_is_named_once(watch):
    features, labels = classification()
    features[40, 0] = torch.nan
    batches = loader_of(features, labels, sampler=[index // 4 for index in range(384)])
    fault = watch(lambda: fit(network(), batches)).fault
    assert (fault.samples, fault.rows) == ([40], [0, 1, 2, 3])
