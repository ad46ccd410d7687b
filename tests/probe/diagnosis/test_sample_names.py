"""The guilty sample is described so that a person can find it."""

import io
import json
import re
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from stepwatch.home.snapshots import read_manifest
from support.watching import classification, fit, network


def records(extra):
    return [{"x": torch.rand(6), "y": 4 if index == 5 else 0, **extra(index)} for index in range(40)]


def without_names(rows):
    return torch.stack([row["x"] for row in rows]), torch.tensor([row["y"] for row in rows])


@pytest.mark.parametrize(
    ("extra", "names"),
    [
        (lambda n: {"case": f"patient_{n:03}"}, ["patient_005"]),
        (lambda n: {"meta": {"file_name": f"{n}.jpg"}}, ["5.jpg"]),
        (lambda n: {"image_id": 900 + n}, ["image_id 905"]),
        (lambda n: {"camera": f"cam{n // 10}", "class_id": n % 3}, []),
        (lambda n: {"source": ("VOC2007", f"{n:06}")}, ["000005"]),
        (lambda n: {"picture": f"img/{n}.png", "truth": f"gt/{n}.png"}, ["gt/5.png"]),
        (lambda n: {"case_id": f"p{n // 2}", "slide_id": f"s{n}"}, ["s5"]),
        (lambda n: {"id": "x" * n, "author_id": f"u{n}"}, ["xxxxx"]),
    ],
    ids=[
        "any key",
        "nested",
        "a number",
        "shared with others",
        "beside a shared one",
        "the ground truth",
        "two ids",
        "its own first",
    ],
)
def test_a_name_is_what_no_other_sample_has(watch, extra, names):
    loader = DataLoader(records(extra), 8, collate_fn=without_names)
    assert watch(lambda: fit(network(), loader), raises=IndexError).fault.sample_names == names


@pytest.mark.parametrize(
    "held",
    [lambda files: dict(enumerate(files)), lambda files: {"file": files, "site": ["a"] * len(files)}],
    ids=["by index", "as columns"],
)
def test_files_that_a_dataset_holds_in_a_dict(watch, held):
    class Scans(Dataset):
        def __init__(self):
            self.table = held([f"{number}.png" for number in range(8)])

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.rand(6), 4 * (index == 5)

    assert watch(lambda: fit(network(), DataLoader(Scans(), 8)), raises=IndexError).fault.sample_names == ["5.png"]


def test_the_class_is_named(watch):
    class Folders(Dataset):
        classes = (".ipynb_checkpoints", "ant", "bee", "cat", "dog")

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.rand(6), 4 if index == 5 else 1

    watched = watch(lambda: fit(network(), DataLoader(Folders(), 8)), raises=IndexError)
    assert "label 4 is 'dog', one of the dataset's 5 classes" in watched.text


def test_a_dataset_that_loads_only_whole_batches(watch):
    class Arrays(Dataset):
        x, y = classification(16)
        y[11] = 4

        def __len__(self):
            return 16

        def __getitems__(self, indices):
            return self.x[indices], self.y[indices]

    loader = DataLoader(Arrays(), 8, shuffle=True, collate_fn=lambda batch: batch)
    assert watch(lambda: fit(network(), loader), raises=IndexError).fault.samples == [11]


class Stream(IterableDataset):
    def __init__(self, read):
        self.read = read

    def __iter__(self):
        return self.read()


def keyed():
    for number in range(8):
        record = {"__key__": f"clip{number}", "__url__": "part-3.tar", "text": "x" if number == 5 else "1"}
        text = record["text"]
        yield torch.full((6,), float(text)), 0


def from_lines():
    for line in ['{"id": "good", "value": 1}', "{"]:
        record = json.loads(line)
        yield torch.full((6,), float(record["value"])), 0


def through_a_stage():
    def source():
        yield {"id": "good"}
        raise ValueError("the connection broke")

    for record in source():
        yield torch.full((6,), float(len(record))), 0


def from_an_archive():
    shard = "numbers.tar"
    with tarfile.open(shard, "w") as archive:
        for name, data in (("a.txt", b"1"), ("b.txt", b"x")):
            entry = tarfile.TarInfo(name)
            entry.size = 1
            archive.addfile(entry, io.BytesIO(data))
    with tarfile.open(shard) as archive:
        for member in archive:
            data = archive.extractfile(member).read()
            yield torch.full((6,), float(data)), 0


@pytest.mark.parametrize(
    ("read", "workers", "names"),
    [
        (keyed, 0, ["clip5 in part-3.tar"]),
        (keyed, 1, ["clip5 in part-3.tar"]),
        (from_an_archive, 0, ["b.txt in numbers.tar"]),
        (from_lines, 0, []),
        (through_a_stage, 0, []),
    ],
)
def test_the_record_that_a_stream_fails_on_is_named_and_never_the_one_before(
    watch, monkeypatch, tmp_path, read, workers, names
):
    monkeypatch.chdir(tmp_path)
    watched = watch(lambda: fit(network(), DataLoader(Stream(read), 4, num_workers=workers)), raises=ValueError)
    assert watched.fault.sample_names == names
    assert "stepwatch replay" not in watched.text


def test_a_streamed_batch_that_carries_its_keys(watch):
    def read():
        return ({"__key__": f"k{n}", "__url__": "0.tar", "x": torch.rand(6), "y": 4 * (n == 2)} for n in range(4))

    batches = ((batch["x"], batch["y"]) for batch in DataLoader(Stream(read), 4))
    assert watch(lambda: fit(network(), batches), raises=IndexError).fault.sample_names == ["k2 in 0.tar"]


DOCUMENTS = ["the cat sat on the mat", "the dog sat on <tool> the cat", "on the mat the dog sat"]


class Packs(list):
    def __init__(self, packs, tokenizer):
        super().__init__(packs)
        self.tokenizer = tokenizer


def train_on_packs():
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(dict.fromkeys(DOCUMENTS[0].split()))}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_tokens(["dog", "<tool>"])
    ids = [torch.tensor(tokenizer.encode(document).ids) for document in DOCUMENTS]
    packs = [
        {"input_ids": torch.cat(pack), "position_ids": torch.cat([torch.arange(len(each)) for each in pack])}
        for pack in ([ids[0], ids[2], ids[0][:1]], [ids[0], ids[1]])
    ]
    table = nn.Embedding(6, 2)
    for batch in DataLoader(Packs(packs, tokenizer), 2):
        table(batch["input_ids"]).sum().backward()


def test_a_bad_token_is_quoted_in_its_text_and_its_document(watch):
    watched = watch(train_on_packs, raises=IndexError)
    assert re.search(r"the token is '<tool>', in '.*the dog sat on <tool> the cat'", watched.text)
    assert "document 2 of the 2 in that row, from position 6 on" in watched.text
    manifest = read_manifest(Path(watched.fault.snapshot))
    ((passage,), owners) = manifest.passages, manifest.batch.owners["input_ids"]
    assert (passage.row, "".join(passage.pieces)) == ([1], " ".join(DOCUMENTS[:2]))
    assert (owners.shape, owners.positions, manifest.guilty) == ([2, 1], [0, 1], [1])


def test_no_text_is_decoded_where_the_data_is_private(watch):
    watched = watch(train_on_packs, raises=IndexError, capture="indices")
    assert "<tool>" not in watched.text
    assert read_manifest(Path(watched.fault.snapshot)).passages == []


def test_one_mask_in_grey_levels_is_not_taken_for_void_pixels(watch):
    masks = (torch.rand(4, 5, 5) > 0.5).long()
    masks[2] *= 255
    loader = DataLoader([*zip(torch.rand(4, 1, 5, 5), masks, strict=True)], 4)
    assert "on another scale" in watch(lambda: fit(nn.Conv2d(1, 2, 1), loader), raises=IndexError).fault.fix


@pytest.mark.parametrize(("bad", "name"), [("image", "images/5.txt"), ("mask", "masks/5.txt"), ("table", "5")])
def test_a_path_that_is_put_together_as_the_sample_is_loaded(watch, tmp_path, bad, name):
    class Scans(Dataset):
        def __init__(self):
            self.columns = {"ids": [str(number) for number in range(8)]}

        def __len__(self):
            return 8

        def __getitem__(self, index):
            paths = ["table.txt"] * 2 if bad == "table" else [f"images/{index}.txt", f"masks/{index}.txt"]
            value, label = (float((root / path).read_text()) for path in paths)
            return torch.full((6,), value), 9 if (bad, index) == ("table", 5) else int(label)

    root = tmp_path / "segmentation"
    texts = {f"{folder}/{number}.txt": "1" for folder in ("images", "masks") for number in range(8)}
    for path, text in (texts | {"table.txt": "1", name: "nan" if bad == "image" else "9"}).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    watched = watch(lambda: fit(network(), DataLoader(Scans(), 8)), raises=None if bad == "image" else IndexError)
    assert watched.fault.sample_names == [name if bad == "table" else str(root / name)]


def test_of_two_files_the_one_of_the_bad_field_is_named(watch, tmp_path):
    class Pairs(Dataset):
        def __init__(self):
            self.files = [str(tmp_path / f"noisy_{number}.txt") for number in range(8)]

        def __len__(self):
            return 8

        def __getitem__(self, index):
            noisy, clean = (float((tmp_path / f"{kind}_{index}.txt").read_text()) for kind in ("noisy", "clean"))
            return {"noisy": torch.full((6,), noisy), "clean": torch.full((4,), clean)}

    for name in (f"{kind}_{number}" for kind in ("noisy", "clean") for number in range(8)):
        (tmp_path / f"{name}.txt").write_text("nan" if name == "clean_5" else "1")
    watched = watch(lambda: fit(network(), (batch.values() for batch in DataLoader(Pairs(), 8)), F.l1_loss))
    assert watched.fault.sample_names == [str(tmp_path / "clean_5.txt")]


def test_a_sampler_that_gives_names(watch):
    rows = {f"clip {number}": (torch.rand(6), 4 * (number == 5)) for number in range(8)}
    loader = DataLoader(rows, 8, sampler=[*rows])
    assert watch(lambda: fit(network(), loader), raises=IndexError).fault.sample_names == ["clip 5"]


def test_a_random_partner_is_named_by_its_own_file_and_not_by_the_rows_sample(watch):
    class Unaligned(Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            other = int(torch.randint(12, ()))
            partner = torch.full((4,), torch.nan if other == 5 else 1.0)
            return {"A": torch.ones(6), "B": partner, "A_paths": f"a{index}.png", "B_paths": f"b{other}.png"}

    def script():
        fit(network(), ((batch["A"], batch["B"]) for _ in range(9) for batch in DataLoader(Unaligned(), 4)), F.l1_loss)

    watched = watch(script)
    assert (watched.fault.samples, watched.fault.suspects) == ([], [])
    assert "of the batch, field B: b5.png" in watched.text


class ByLabel(Dataset):
    def __init__(self, frame):
        self.frame = frame

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        return torch.ones(6), self.frame.loc[index, "label"]


class ByPosition(ByLabel):
    def __getitem__(self, index):
        return torch.ones(6), self.frame.iloc[index]["label"]


class ByColumn(ByLabel):
    def __getitem__(self, index):
        return torch.ones(6), self.frame["label"][index]


@pytest.mark.parametrize(("kind", "names"), [(ByLabel, ["r7"]), (ByPosition, ["r7"]), (ByColumn, [])])
def test_a_shuffled_data_frame_never_gives_another_rows_name(watch, kind, names):
    frame = pd.DataFrame({"image_id": [f"r{row}" for row in range(24)], "label": [9 * (row == 7) for row in range(24)]})
    loader = DataLoader(kind(frame.sample(frac=1, random_state=0)), 8)
    assert watch(lambda: fit(network(), loader), raises=IndexError).fault.sample_names == names


def test_the_labels_file_is_named_in_a_folder_whose_name_speaks_of_labels(watch):
    rows = records(lambda n: {"image": f"segmentation/im{n}.nii", "label": f"segmentation/gt{n}.nii"})
    loader = DataLoader(rows, 8, collate_fn=without_names)
    assert watch(lambda: fit(network(), loader), raises=IndexError).fault.sample_names == ["segmentation/gt5.nii"]


def test_the_name_is_read_from_a_list_of_records_in_the_batch(watch):
    class Packed(Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return torch.rand(6), {"y": torch.tensor(4 if index == 13 else 0), "img_path": f"img/{index}.jpg"}

    def loss_of(scores, targets):
        return F.cross_entropy(scores, torch.stack([target["y"] for target in targets]))

    loader = DataLoader(Packed(), 8, collate_fn=lambda rows: (torch.stack([x for x, _ in rows]), [y for _, y in rows]))
    assert watch(lambda: fit(network(), loader, loss_of), raises=IndexError).fault.sample_names == ["img/13.jpg"]


def test_the_column_tells_the_labels_file_where_each_file_is_under_the_key_path(watch):
    rows = records(lambda n: {"image": {"path": f"im{n}.png"}, "annotation": {"path": f"gt{n}.png"}})
    loader = DataLoader(rows, 8, collate_fn=without_names)
    assert watch(lambda: fit(network(), loader), raises=IndexError).fault.sample_names == ["gt5.png"]


@pytest.mark.parametrize("kind", [ByLabel, ByColumn])
def test_a_filtered_data_frame_that_is_read_by_label_names_no_row(watch, kind):
    frame = pd.DataFrame({"image_id": [f"r{row}" for row in range(24)], "label": 0}).drop(index=11)
    fault = watch(lambda: fit(network(), DataLoader(kind(frame), 8)), raises=KeyError).fault
    assert (fault.samples, fault.sample_names, "reset_index" in fault.fix) == ([11], [], True)


def test_a_list_of_files_that_the_dataset_does_not_read_by_gives_no_name(watch, tmp_path):
    class Numbered(Dataset):
        def __init__(self):
            self.files = sorted(path.name for path in tmp_path.glob("scan*"))

        def __len__(self):
            return 16

        def __getitem__(self, index):
            return torch.full((6,), float((tmp_path / f"scan{index}.txt").read_text())), 0

    for number in range(16):
        (tmp_path / f"scan{number}.txt").write_text("nan" if number == 5 else "1")
    assert watch(lambda: fit(network(), DataLoader(Numbered(), 8))).fault.sample_names == [str(tmp_path / "scan5.txt")]


def test_a_length_that_is_too_large_is_pointed_out(watch):
    class Windows(ByLabel):
        def __getitem__(self, index):
            return torch.ones(6), self.frame[index + 1]

    assert "__len__" in watch(lambda: fit(network(), DataLoader(Windows([0] * 16), 8)), raises=IndexError).fault.fix


@pytest.mark.parametrize("part", [range(16), range(15, -1, -1)], ids=["whole", "a subset"])
def test_a_dataset_that_falls_back_to_its_next_sample_is_given_that_ones_file(watch, tmp_path, part):
    class Forgiving(Dataset):
        def __init__(self):
            self.files = [str(tmp_path / f"scan{number}.txt") for number in range(16)]

        def __len__(self):
            return 16

        def __getitem__(self, index):
            try:
                return torch.full((6,), float(Path(self.files[index]).read_text())), 0
            except ValueError:
                return self[index + 1]

    for number in range(16):
        (tmp_path / f"scan{number}.txt").write_text({7: "torn", 8: "nan"}.get(number, "1"))
    order = [key for key, index in enumerate(part) if index != 8]
    watched = watch(lambda: fit(network(), DataLoader(Subset(Forgiving(), part), 4, sampler=order)))
    assert (watched.fault.samples, watched.fault.sample_names) == ([7], [str(tmp_path / "scan7.txt")])
    assert f"asked for sample 7, the dataset gives sample 8 ({tmp_path / 'scan8.txt'})" in watched.text


def test_a_changed_copy_of_another_sample_is_a_sample_of_its_own(watch):
    class Doubled(Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            if index < 8:
                return [torch.full((6,), float(index != 5)), 0]
            item = self[index - 8]
            item[0] = item[0].log()
            return item

    watched = watch(lambda: fit(network(), DataLoader(Doubled(), 8)))
    assert (watched.fault.samples, "asked for" in watched.text) == ([13], False)


def test_naming_a_samples_file_loads_no_other_sample_early(watch, tmp_path):
    # A list would be put back.
    loaded = bytearray()

    class Numbered(Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            loaded.append(index)
            return torch.full((6,), float((tmp_path / f"{index}.txt").read_text())), 0

    for number in range(16):
        (tmp_path / f"{number}.txt").write_text("nan" if number == 7 else "1")
    loader = DataLoader(Numbered(), 8, sampler=range(8))
    fault = watch(lambda: fit(network(), loader)).fault
    assert (fault.sample_names, max(loaded)) == ([str(tmp_path / "7.txt")], 7)


@pytest.mark.parametrize("order", [range(30), range(29, -1, -1)])
def test_a_sample_of_a_wrapped_subset_is_given_with_its_original_index(watch, order):
    class Transformed(Dataset):
        def __init__(self, subset):
            self.subset = subset

        def __len__(self):
            return len(self.subset)

        def __getitem__(self, index):
            return self.subset[order[index]]

    x, y = classification()
    y[50] = 4
    dataset = Transformed(Subset(Subset(TensorDataset(x, y), range(10, 96)), range(35, 65)))
    fault = watch(lambda: fit(network(), DataLoader(dataset, 8)), raises=IndexError).fault
    assert fault.samples == [order.index(5)]
    assert f"sample {order.index(5)} of Transformed is sample 50 of the TensorDataset beneath it" in fault.evidence


@pytest.mark.parametrize("kind", [torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.clone])
def test_a_dataset_of_row_numbers_names_the_row(watch, kind):
    def train():
        features, labels = classification()
        features[70, 0] = torch.nan
        fit(network(), ((features[rows], labels[rows]) for rows in DataLoader(kind(torch.arange(64, 96)), 8)))

    fault = watch(train).fault
    assert (fault.samples, fault.sample_names) == ([6], ["value 70"])


def test_a_part_that_the_script_cuts_itself_gives_the_original_index(watch):
    class Part(Dataset):
        def __init__(self, whole, indices):
            self.whole, self.indices = whole, indices

        def __len__(self):
            return len(self.indices)

        def __getitem__(self, index):
            return self.whole[self.indices[index]]

    x, y = classification()
    y[77] = 4
    loader = DataLoader(Part(TensorDataset(x, y), torch.arange(64, 96)), 8)
    fault = watch(lambda: fit(network(), loader), raises=IndexError).fault
    assert "sample 13 of Part is sample 77 of the TensorDataset beneath it" in fault.evidence


FILES = [f"{number}.png" for number in range(8)]


class OfAGlobal(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.rand(6), 4 * (FILES[index] == "5.png")


class OfItsClass(OfAGlobal):
    pictures = FILES

    def __getitem__(self, index):
        return torch.rand(6), 4 * (self.pictures[index] == "5.png")


class InAnotherOrder(OfAGlobal):
    order = torch.arange(8).roll(1)

    def __getitem__(self, index):
        return torch.rand(6), 4 * (FILES[self.order[index]] == "5.png")


@pytest.mark.parametrize(("kind", "names"), [(OfAGlobal, ["5.png"]), (OfItsClass, ["5.png"]), (InAnotherOrder, [])])
def test_files_that_a_dataset_only_names_in_its_code(watch, kind, names):
    assert watch(lambda: fit(network(), DataLoader(kind(), 8)), raises=IndexError).fault.sample_names == names


def test_an_id_that_the_tokenizer_lacks_too_is_not_called_a_token(watch):
    def train():
        tokenizer = Tokenizer(models.WordLevel({"the": 0, "cat": 1}))
        for batch in DataLoader(Packs([{"input_ids": torch.tensor([0, 2, 1])}] * 2, tokenizer), 2):
            nn.Embedding(2, 2)(batch["input_ids"]).sum().backward()

    assert "the tokenizer has no id 2, in 'the <2>" in watch(train, raises=IndexError).text
