"""Real failures. A card holds its own sample's numbers and no other's, however the batch was put together."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from stepwatch.report import story
from stepwatch.report.html import environment


def failure(watch, samples, size, collate, loss_of, model=None, raises=None):
    def train():
        network = model or nn.Linear(1, 1)
        optimizer = torch.optim.SGD(network.parameters(), 0.01)
        for batch in DataLoader(samples, size, collate_fn=collate):
            loss_of(network, batch).backward()
            optimizer.step()

    watched = watch(train, raises=raises)
    view = story.saved_batch(watched.client, watched.client.incident(watched.fault.id))
    assert "guilty" in str(environment().get_template("batch.html").module.section(view))
    assert view.cards[0].place in ("", f"row {watched.fault.rows[0]}")
    return view


def column(part, header):
    return [row[part.grid.headers.index(header)].text for row in part.grid.rows]


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_a_detection_sample_has_its_own_image_and_boxes(watch, size):
    """Three channels and four boxes of four numbers can each pass for the rows of a batch."""
    corners = torch.tensor([[1.0, 1, 9, 9]] * 4)
    samples = [(torch.full((3, 20, 20), n + 0.5), {"boxes": corners + n, "file": f"{n}.jpg"}) for n in range(8)]
    samples[5][1]["boxes"][2, 2] = 2

    def loss_of(model, batch):
        sizes = torch.cat([target["boxes"][:, 2:] - target["boxes"][:, :2] for target in batch[1]])
        return (model(batch[0][0].mean()[None]) * sizes.log()).mean()

    view = failure(watch, samples, size, lambda rows: tuple(zip(*rows, strict=True)), loss_of)
    assert [(card.index == 5, card.standing) for card in view.cards] == [(True, "guilty"), (False, "normal")][:size]
    for card in view.cards:
        picture, boxes, *texts = card.parts
        assert f"{card.index}.5 to {card.index}.5" in picture.caption
        assert column(boxes, "x1") == [str(card.index + 1)] * 4
        assert boxes.problem == ("box 2 has a width of -4" if card.index == 5 else "")
        assert {card.name, *(text.cells[0].text for text in texts)} - {""} == {f"{card.index}.jpg"}
    assert [name for name, _, _ in view.fields] == ["0", "1.boxes"]


def test_a_graph_has_its_sizes_and_its_bad_edge_in_its_own_numbering(watch):
    graphs = [(torch.ones(n, 1), torch.arange(2 * n + 2).view(2, -1) % n) for n in (7, 5)]
    graphs[1][1][1, 3] = 99

    def join(rows):
        starts = [0, len(rows[0][0])]
        edges = torch.cat([edges + start for (_, edges), start in zip(rows, starts, strict=False)], 1)
        return SimpleNamespace(x=torch.cat([x for x, _ in rows]), edge_index=edges)

    view = failure(watch, graphs, 2, join, lambda model, b: model(b.x)[b.edge_index[1]].sum(), raises=IndexError)
    guilty, normal = (card.parts[0] for card in view.cards)
    assert guilty.caption.startswith("5 nodes, 6 edges")
    assert guilty.problem == "edge 3 goes from node 3 to node 99, but its nodes are 0..4"
    assert (normal.caption, normal.problem) == ("7 nodes, 8 edges", "")


def test_sorted_clips_keep_their_names(watch):
    clips = [(torch.full((3000 + 100 * n,), n + 1.0), f"{n}.wav") for n in range(4)]
    clips[1][0][500] = math.nan

    def longest_first(rows):
        sounds, paths = zip(*sorted(rows, key=lambda row: -len(row[0])), strict=True)
        return {"audio": nn.utils.rnn.pad_sequence(sounds), "path": list(paths)}

    guilty, normal = failure(watch, clips, 4, longest_first, lambda m, b: m(b["audio"][..., None]).mean()).cards
    assert (guilty.title, guilty.place, guilty.name) == ("sample 1", "row 2", "1.wav")
    assert (guilty.parts[0].kind, guilty.parts[0].problem) == ("waveform", "1 bad (NaN), first at [500]")
    assert (normal.title, normal.parts[1].cells[0].text) == ("sample 0", "0.wav")
    assert "0 to 1," in normal.parts[0].caption


def test_a_packed_document_is_decoded_without_its_neighbours(watch):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = ["pad", "one", "two", "three", "four", "five", "<new>"]
    vocabulary = models.WordLevel({word: number for number, word in enumerate(words)}, "pad")
    documents = [[1, 1, 1], [2, 2, 2], [3, 3], [4, 5, 6, 4]]

    class Packer:
        def __call__(self, rows):
            ids = torch.tensor([token for row in rows for token in row]).view(2, 6)
            return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}

    pack = Packer()
    pack.tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary))
    view = failure(watch, documents, 4, pack, lambda m, b: m(b["input_ids"]).sum(), nn.Embedding(6, 2), IndexError)
    (part,) = view.cards[0].parts
    assert (view.cards[0].title, view.cards[0].place) == ("sample 3", "row 1")
    assert part.grid.headers == ["position", "text", "input_ids", "attention_mask", "labels"]
    assert (column(part, "text"), column(part, "labels")) == (["four", "five", "<new>", "four"], ["4", "5", "6", "4"])
    assert [word.text.strip() for word in part.words if word.bad] == ["<new>"]
