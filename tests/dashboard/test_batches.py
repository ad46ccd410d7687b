"""Batches of every shape can be laid out, and what is wrong in them is marked."""

import base64
import io
import math
import random
import re

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save

from stepwatch.errors import StepwatchError
from stepwatch.report.batch import lay_out
from stepwatch.report.html import environment
from stepwatch.report.tensors import load_tensors
from stepwatch.schema.records import Defect, Incident, Manifest, Node, SavedBatch

pytestmark = pytest.mark.filterwarnings("error")
TEMPLATE = environment().get_template("batch.html")


def laid_out(tensors, rows=(1,), defect=None, size=3, samples=(), indices=None, **texts):
    incident = Incident(
        id="abcdef", run="abcdef", run_name="", rule="", severity="fault", time=0, step=1, summary="", fix=""
    )
    incident.rows, incident.samples = list(rows), list(samples)
    children = [Node("tensor", name) for name in tensors]
    children += [Node("list", children=[Node("value", value=text) for text in column]) for column in texts.values()]
    batch = SavedBatch(content=Node("dict", names=[*tensors, *texts], children=children), size=size, indices=indices)
    manifest = Manifest(incident=incident, from_loader=True, batch=batch, weights="left-out", defect=defect)
    view = lay_out(manifest, load_tensors(save(tensors)))
    return view, str(TEMPLATE.module.section(view))


def drawing(part):
    return base64.b64decode(part.picture.partition(",")[2]).decode()


def pixels(part):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(part.picture.partition(",")[2]))))


@pytest.mark.parametrize(
    ("name", "sample", "kind"),
    [
        ("x", torch.rand(3, 8, 9), "image"),
        ("x", torch.rand(8, 9, 4).half(), "image"),
        ("x", torch.rand(1, 8, 9).double() * 1e308, "image"),
        ("x", torch.arange(72, dtype=torch.uint8).view(8, 9), "image"),
        ("x", torch.full((8, 9), math.nan), "image"),
        ("x", torch.ones(8, 9, dtype=torch.int64), "mask"),
        ("x", torch.ones(1, 8, 9, dtype=torch.bool), "mask"),
        ("label", torch.ones(1, 8, 9), "mask"),
        ("x", torch.arange(9), "tokens"),
        ("x", torch.rand(4000), "waveform"),
        ("x", torch.rand(500, 3), "series"),
        ("points", torch.rand(500, 3), "other"),
        ("x", torch.rand(6, 20, 20), "image"),
        ("x", torch.rand(1, 9, 8, 9), "image"),
        ("x", torch.rand(2, 3, 8, 9), "other"),
        ("x", torch.rand(200, dtype=torch.complex64), "series"),
        ("x", torch.rand(0, 4), "other"),
    ],
)
def test_what_a_field_is_shown_as(name, sample, kind):
    view, page = laid_out({name: torch.stack([sample] * 3)})
    assert [(card.position, card.parts[0].kind) for card in view.cards] == [(1, kind), (0, kind)]
    assert ("data:image/png" in page) == (kind in ("image", "mask"))


def test_channels_first_and_last_and_any_normalisation_give_the_same_picture():
    images = torch.randint(256, (3, 3, 8, 9), dtype=torch.uint8)
    view, _ = laid_out({"raw": images, "scaled": (images.permute(0, 2, 3, 1).contiguous() - 128.0) / 64})
    raw, scaled = view.cards[0].parts
    assert np.abs(pixels(raw).astype(int) - pixels(scaled)).max() <= 1


def test_one_bad_pixel_in_a_large_image_can_be_seen():
    images = torch.zeros(3, 1, 2000, 2000)
    images[1, 0, 1500, 500] = math.inf
    rows, columns = np.nonzero(pixels(laid_out({"x": images})[0].cards[0].parts[0])[..., 0] == 230)
    assert len(rows) > 100
    assert (rows.mean(), columns.mean()) == pytest.approx((288, 96), abs=2)


def test_ignored_labels_and_other_fields_are_not_marked():
    labels = torch.tensor([[0, -100, 2], [-100, 5, -1], [1, 1, 1]])
    defect = Defect(field="y", low=0, high=4, ignore=-100, whole_numbers=True)
    (both,) = laid_out({"x": labels.clone(), "y": labels}, defect=defect)[0].cards[0].parts
    assert [(x.bad, y.bad) for _, x, y in both.grid.rows] == [(False, False), (False, True), (False, True)]
    assert both.problem == "y: 2 bad (-1, 5), first at [1]"


def test_a_signal_is_marked_at_its_bad_value():
    signals = torch.zeros(3, 2, 1000)
    signals[1, 1, 700] = math.nan
    part = laid_out({"x": signals})[0].cards[0].parts[0]
    assert [(cell.place, cell.text) for cell in part.cells if cell.bad] == [("[700]", "NaN")]
    assert part.problem == "1 bad (NaN), first at [1, 700]"
    bands = re.findall(r"M([\d.]+) ([\d.]+)h", drawing(part))
    assert [(float(x), float(y)) for x, y in bands] == [(pytest.approx(0.7 * 400, abs=3), 50)]
    assert "1 NaN" in part.caption


def test_sequences_along_the_first_axis_are_shown_sample_by_sample():
    view, _ = laid_out({"x": torch.arange(15).view(5, 3)}, defect=Defect(field="x", low=0, high=12))
    assert [(cell.text, cell.bad) for _, cell in view.cards[0].parts[0].grid.rows][-2:] == [("10", False), ("13", True)]


@pytest.mark.parametrize(
    ("rows", "samples", "shown"),
    [([1], [71], [71, 70, 72]), ([1], [72], [72, None, None]), ([0, 1], [71, 72], [None] * 3), ([], [], [None] * 3)],
)
def test_rows_that_a_collate_function_reordered_get_no_wrong_index(rows, samples, shown):
    view, _ = laid_out({"y": torch.ones(3)}, rows, samples=samples, indices=[70, 71, 72])
    assert [sample.index for sample in view.table] == shown
    assert view.fetched == ([70, 71, 72] if None in shown else [])


def test_wide_fields_share_a_table():
    left, right = torch.zeros(3, 20), torch.zeros(3, 20)
    right[1, 19] = math.nan
    headers = laid_out({"a": left, "b": right, "y": torch.ones(3)})[0].headers
    assert [header for header in headers if "field" in header] == [
        "field b [19]",
        "field y",
        "field a [0]",
        "field b [0]",
    ]
    assert len(headers) == 16


def test_fields_without_rows_texts_and_dtypes_that_numpy_lacks():
    tensors = {"edges": torch.ones(2, 7), "t": torch.tensor(math.nan), "q": torch.ones(3, 2).to(torch.float8_e4m3fn)}
    view, page = laid_out(tensors, rows=(1, 99), path=["a.png", "<b>.png", "c.png"])
    assert [(part.name, bool(part.problem)) for part in view.shared] == [("t", True), ("edges", False)]
    assert view.fields[2] == ("q", "f8_e4m3 [3, 2]", "not shown")
    assert "&lt;b&gt;.png" in page


def test_an_image_that_has_lost_one_channel_can_still_be_recognised():
    images = torch.linspace(0, 1, 48).expand(3, 3, 48, 48).clone()
    images[1, 1] = math.nan
    guilty, normal = (card.parts[0] for card in laid_out({"x": images})[0].cards)
    assert np.array_equal(pixels(guilty)[20:-20, 20:-20], pixels(normal)[20:-20, 20:-20])
    assert tuple(pixels(guilty)[0, 0]) == (230, 30, 50)
    assert guilty.problem.endswith("drawn without channel 1")


@pytest.mark.parametrize(("classes", "listed"), [(35, 35), (150, 40)])
def test_each_of_many_classes_has_a_colour_of_its_own(classes, listed):
    masks = (torch.arange(16 * 24) % classes).view(16, 24).expand(3, 16, 24).to(torch.uint8).contiguous()
    part = laid_out({"x": torch.rand(3, 3, 16, 24), "1": masks})[0].cards[0].parts[1]
    assert (part.kind, len(part.legend), part.caption.split(";")[0]) == ("mask", listed, f"{classes} classes")
    assert len(np.unique(pixels(part).reshape(-1, 3), axis=0)) == classes


@pytest.mark.parametrize(("value", "rows"), [(0, 3), (-0.5, 32), (1e4, 3), (1e4, 32)])
def test_an_unusual_column_is_in_view_though_its_value_is_finite(value, rows):
    table = 1 + torch.rand(rows, 60, generator=torch.Generator().manual_seed(0))
    table[1, 41] = value
    view, _ = laid_out({"x": table}, size=rows)
    assert (view.headers[0], view.table[0].cells[0].unusual) == ("field x [41]", True)
    assert not any(cell.bad for sample in view.table for cell in sample.cells)
    assert rows < 8 or sum(cell.unusual for sample in view.table for cell in sample.cells) == 1


def test_short_rows_are_lines_only_if_each_value_follows_from_the_last():
    noise = torch.randn(16, 48, generator=torch.Generator().manual_seed(0))
    assert laid_out({"x": noise.cumsum(1)}, size=16)[0].cards[0].parts[0].kind == "series"
    assert laid_out({"x": noise}, size=16)[0].cards == []


@pytest.mark.parametrize(
    "box", [[10, 4, 30, 12], [10, 4, 20, 8], [0.5, 0.4, 0.5, 0.4], [7, 0.5, 0.4, 0.5, 0.4]], ids=str
)
def test_a_box_lies_in_the_same_place_in_each_notation(box):
    boxes = torch.zeros(3, 2, len(box))
    boxes[:, 0] = torch.tensor(box)
    # With these, the second way of writing cannot pass for corners.
    boxes[::2, 0, -4:-2] += 20 * (box[2] == 20)
    picture, listing = laid_out({"x": torch.zeros(3, 3, 20, 40), "t": boxes})[0].cards[0].parts
    rows, columns = np.nonzero(pixels(picture)[70:, :, 2] == 255)
    assert (columns.min(), columns.max(), 70 + rows.max()) == pytest.approx((96, 288, 115), abs=4)
    assert (listing.caption[:6], listing.problem) == ("1 box,", "")


def test_where_no_sample_is_named_one_with_a_bad_value_comes_first():
    table = torch.zeros(40, 3)
    table[33, 1] = math.nan
    view, page = laid_out({"x": table}, rows=(), size=40)
    assert (view.table[0].title, "guilty" in page) == ("row 33", False)


def test_fields_of_any_name_shape_and_content_can_be_laid_out():
    chance = random.Random(0)
    names = ["x", "boxes", "edge_index", "labels", "mask", "pos", "input_ids"]

    def tensor(size):
        shape = [chance.choice([0, 1, 1, 2, 2, 3, 4, 4, 5, 9, 50, size]) for _ in range(chance.randrange(4))]
        values = torch.arange(size * math.prod(shape)).double().view(size, *shape) * chance.choice([0, 1, -1e-3, 1e307])
        values = values[0] if chance.random() < 0.1 else values
        values.view(-1)[:: chance.choice([1, 7, 10**6])] = chance.choice([math.nan, math.inf, 0, 1])
        return values.to(chance.choice([torch.float64, torch.float32, torch.int64, torch.uint8, torch.bool]))

    for _ in range(200):
        size = chance.randint(1, 4)
        tensors = {name: tensor(size) for name in chance.sample(names, chance.randint(1, 3))}
        defect = Defect(field=chance.choice(names), low=0, high=3, longest=chance.choice([None, 2]))
        view, _ = laid_out(tensors, rows=[0], size=size, defect=defect)
        assert [name for name, _, _ in view.fields] == [*tensors]


def test_a_damaged_file_is_named_as_such():
    with pytest.raises(StepwatchError, match="the batch file is damaged"):
        load_tensors(save({"x": torch.ones(9)})[:-5])
