"""Turns a guilty sample's token ids back into text, where the script has a tokenizer, and finds its document."""

from __future__ import annotations

import itertools
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwatch.probe.capture import datasets, sample_names, tables
from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.diagnosis.experiments import defective
from stepwatch.probe.diagnosis.finding import Finding
from stepwatch.probe.diagnosis.samples.collation import axis_of
from stepwatch.probe.diagnosis.samples.ownership import ownership_of
from stepwatch.probe.runtime.instances import instances
from stepwatch.probe.stats.transfers import readable
from stepwatch.schema.records import Passage

MOST_DECODED = 512
TOKENS_QUOTED = 8
"""On each side of the bad one."""
TOKENS_SEARCHED = 32
SEARCH_SECONDS = 2
_TOKEN_FIELD = re.compile(r"input_ids|token(s|_ids)?$", re.I)
_LOOK_UPS = ("convert_ids_to_tokens", "id_to_piece", "decode_single_token_bytes", "id_to_token")
"""Of transformers, SentencePiece, tiktoken and tokenizers. The first wraps the others."""
_ROWS_AT_ONCE = 1000


class Decoder(NamedTuple):
    decode: Callable[[list[int]], str]
    size: int
    separators: frozenset[int]

    @classmethod
    def of(cls, tokenizer: Any) -> Decoder:
        separators = frozenset(getattr(tokenizer, "all_special_ids", ()))
        if hasattr(tokenizer, "id_to_token"):
            return cls(lambda ids: tokenizer.decode(ids, False), tokenizer.get_vocab_size(), separators)
        return cls(tokenizer.decode, getattr(tokenizer, "n_vocab", None) or len(tokenizer), separators)

    def pieces(self, ids: list[int]) -> list[str]:
        """What each id adds to the one before it, since a token alone loses its space."""
        pieces, before = [], list[int]()
        for each in ids:
            if 0 <= each < self.size:
                pieces.append(self.decode([*before, each])[len(self.decode(before).rstrip("\ufffd")) :])
                before = [each]
            else:
                pieces.append(f" <{each}>")
        return pieces


class Text(NamedTuple):
    passage: Passage
    evidence: list[str]
    document: str | None


def text_of(finding: Finding, batch: Batch) -> Text | None:
    """For the first guilty sample."""
    defect = finding.defect
    fields = {name: t for name, t in batch.fields.items() if _may_be_tokens(t)}
    named = [name for name in fields if _TOKEN_FIELD.search(name)]
    faulty = fields.get(defect.field) if defect and defect.whole_numbers else None
    # Where the labels are at fault, the inputs at the same positions have the words.
    names = sorted(named, key=lambda name: name != finding.field_name)
    names += [defect.field] if defect and faulty is not None else []
    if not names or not (decoders := _decoders(batch)):
        return None
    name, tensor = names[0], fields[names[0]].cpu()
    # Under any other name they may be the ids of users or of classes.
    if not named and not (defect and abs(defect.high - decoders[0].size) <= decoders[0].size / 10):
        return None
    owners = ownership_of(batch).owners.get(batch.paths[batch.names.index(name)])
    has_bad = defect is not None and faulty is not None and faulty.shape == tensor.shape
    bad = defective(faulty, defect) if defect and faulty is not None and has_bad else None
    marked = bad if bad is not None and bad.any() else None
    if marked is None and owners is not None:
        marked = owners.expand(tensor.shape) == finding.blame.positions[0]
    if marked is None or not marked.any():
        return None
    axis = 0 if tensor.dim() == 2 and owners is not None and axis_of(owners) == 1 != len(tensor) else tensor.dim() - 1
    *row, at = marked.movedim(axis, -1).nonzero()[0].tolist()
    ids = tensor.movedim(axis, -1)[tuple(row)].tolist()
    start = max(0, min(at - MOST_DECODED // 2, len(ids) - MOST_DECODED))
    ids, at = ids[start : start + MOST_DECODED], at - start
    pieces = decoders[0].pieces(ids)
    if any(other.pieces(ids) != pieces for other in decoders[1:]):
        return None
    passage = Passage(field=name, axis=axis, row=row, start=start, pieces=pieces)
    if marked is bad:
        before, after = "".join(pieces[max(0, at - TOKENS_QUOTED) : at]), "".join(pieces[at + 1 :][:TOKENS_QUOTED])
        is_known = 0 <= ids[at] < decoders[0].size
        which = f"the token is {pieces[at].strip()!r}" if is_known else f"the tokenizer has no id {ids[at]}"
        evidence = [f"{which}, in {(before + pieces[at] + after).strip()!r}"]
    else:
        evidence = [f"its text begins {''.join(pieces[at : at + 2 * TOKENS_QUOTED]).strip()!r}"]
    evidence += _place_in_a_pack(batch, tensor, passage, at)
    return Text(passage, evidence, _document(_between_separators(decoders[0], ids, at)))


def _may_be_tokens(tensor: Tensor) -> bool:
    is_whole = tensor.dtype in (torch.int64, torch.int32, torch.int16)
    return is_whole and tensor.layout is torch.strided and readable(tensor) is not None and tensor.dim() > 0


def _decoders(batch: Batch) -> list[Decoder]:
    """Several, where nothing tells which of them made the batch."""
    dataset = datasets.beneath_subsets(batch.dataset, 0)[0]
    found = _held_by(batch.custom_collate, getattr(batch.custom_collate, "__self__", None), dataset)
    # The garbage collector does not know of one that is written in Rust.
    found = found or [*_held_by(sys.modules["__main__"]), *instances(_is_a_tokenizer)]
    kinds = ([tokenizer for tokenizer in found if hasattr(type(tokenizer), name)] for name in _LOOK_UPS)
    return [*map(Decoder.of, next(filter(None, kinds), []))]


def _held_by(*holders: object) -> list[Any]:
    values = [value for holder in holders for value in [*getattr(holder, "__dict__", {}).values()]]
    kinds = {kind for kind in {*map(type, values)} if _is_a_tokenizer({*dir(kind)})}
    return [value for value in values if type(value) in kinds]


def _is_a_tokenizer(attributes: set[str]) -> bool:
    return "decode" in attributes and not attributes.isdisjoint(_LOOK_UPS)


def _place_in_a_pack(batch: Batch, tokens: Tensor, passage: Passage, at: int) -> list[str]:
    """Positions count from 0 again at each document."""
    name = passage.field.replace("input_ids", "position_ids")
    positions = batch.fields.get(name) if name != passage.field else None
    if positions is None or positions.shape != tokens.shape or readable(positions) is None:
        return []
    line = positions.cpu().movedim(passage.axis, -1)[tuple(passage.row)]
    starts = ((line[:-1] == 0) & (line[1:] == 1)).nonzero().flatten().tolist()
    ordinal = sum(start <= passage.start + at for start in starts)
    if len(starts) < 2 or not ordinal:
        return []
    return [f"it is in document {ordinal} of the {len(starts)} in that row, from position {starts[ordinal - 1]} on"]


def _between_separators(decoder: Decoder, ids: list[int], at: int) -> str:
    def is_text(each: int) -> bool:
        return each not in decoder.separators and 0 <= each < decoder.size

    before = [*itertools.takewhile(is_text, reversed(ids[:at]))][:TOKENS_SEARCHED][::-1]
    after = [*itertools.takewhile(is_text, ids[at + 1 :])][:TOKENS_SEARCHED]
    is_whole = 0 <= ids[at] < decoder.size
    return decoder.decode([*before, ids[at], *after] if is_whole else max(before, after, key=len))


def _document(text: str) -> str | None:
    """The one document that holds the text, in any dataset or list of the script's."""
    wanted, deadline = _letters(text), time.monotonic() + SEARCH_SECONDS
    for documents, name_of in _collections() if len(text.split()) > 3 else ():
        found = []
        for index, document in enumerate(documents):
            if time.monotonic() > deadline:
                return None
            if wanted in _letters(document):
                found.append(index)
        if found:
            return name_of(found[0]) if len(found) == 1 else None
    return None


def _letters(text: str) -> str:
    """Decoding may change the spaces and the case."""
    return "".join(text.casefold().split())


def _collections() -> Iterator[tuple[Iterable[str], Callable[[int], str]]]:
    # The largest first, since a split of it numbers its rows differently.
    for table in sorted(tables.all_tables(), key=lambda table: (-len(table), -len(table.column_names))):

        def name_of(index: int, table: Any = table) -> str:
            name = sample_names.name_of(table, index, of_labels=False)
            return name or f"row {index} of the dataset with the columns {', '.join(table.column_names)}"

        for field in table.data.schema:
            if str(field.type) in ("string", "large_string"):
                yield _texts_of(table, field.name), name_of
    for name, value in [*vars(sys.modules["__main__"]).items()]:
        if type(value) is list and value and type(value[0]) is str:
            yield map(str, value), f"{name}[{{}}]".format


def _texts_of(table: Any, column: str) -> Iterator[str]:
    values = table.data.column(column)
    for start in range(0, len(table), _ROWS_AT_ONCE):
        rows: Sequence[int] = [tables.source_row(table, at) for at in range(start, len(table))[:_ROWS_AT_ONCE]]
        yield from (values[row].as_py() or "" for row in rows)
