"""Lays a saved batch out for reading: the guilty samples first, beside a normal one."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stepwatch.report import fields, pictures
from stepwatch.report.fields import BatchField
from stepwatch.report.tensors import Array, Flags, Tensor
from stepwatch.schema.records import Manifest
from stepwatch.text.explanation import number

GUILTY_CARDS = 3
MOST_THUMBNAILS = 32
MOST_INDICES = 256
TABLE_ROWS, TABLE_COLUMNS = 12, 16
MOST_TOKENS, SLICE_LENGTH, LEGEND_LENGTH = 128, 24, 12
PICTURE_SIDE, THUMBNAIL_SIDE = 384, 128
LONGEST_TEXT = 300


class Cell(NamedTuple):
    text: str
    bad: bool = False
    place: str = ""
    colour: str | None = None


@dataclass
class Part:
    """One field of one sample."""

    name: str
    kind: str
    caption: str = ""
    problem: str = ""
    picture: str | None = None
    cells: list[Cell] = field(default_factory=list)


@dataclass
class Sample:
    row: int
    index: int | None
    guilty: bool
    parts: list[Part] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    picture: str | None = None


@dataclass
class BatchView:
    size: int | None
    guilty: int
    bounds: str | None
    """What the blamed field should have held."""
    has_marks: bool = False
    fields: list[tuple[str, str, str]] = field(default_factory=list)
    cards: list[Sample] = field(default_factory=list)
    thumbnails: list[Sample] = field(default_factory=list)
    headers: list[str] = field(default_factory=list)
    hidden_columns: int = 0
    table: list[Sample] = field(default_factory=list)
    shared: list[Part] = field(default_factory=list)
    """The fields that do not have one entry for each sample."""
    fetched: list[int] = field(default_factory=list)
    """The samples' indices in the order of fetching, where it is not known which row is which."""


def lay_out(manifest: Manifest, tensors: dict[str, Tensor]) -> BatchView:
    saved, defect, size = manifest.batch, manifest.defect, manifest.batch.size or 0
    guilty = [row for row in manifest.incident.rows if 0 <= row < size and not manifest.incident.suspects]
    view = BatchView(saved.size, len(guilty), _bounds(manifest))
    per_sample: list[BatchField] = []
    for name in fields.tensor_keys(saved.content) if saved.content else ():
        if (tensor := tensors.get(name)) is None:
            continue
        values = tensor.values
        view.fields.append(
            (name, fields.describe(tensor), "not shown" if values is None else fields.statistics(values))
        )
        if values is not None and size and size in values.shape[:2]:
            per_sample.append(fields.field_of(name, values, size, defect))
        elif values is not None:
            bad = fields.bad_values(values, defect if defect and defect.field == name else None)
            view.shared.append(_sliced(name, "other", values, bad))
    view.has_marks = any(own.bad.any() for own in per_sample) or any(part.problem for part in view.shared)
    texts = dict(fields.text_fields(saved.content, size)) if saved.content and size else {}
    indices = _indices_by_row(manifest, guilty)
    view.fetched = [] if len(indices) == size else (saved.indices or [])[:MOST_INDICES]

    def sample(row: int) -> Sample:
        return Sample(row, indices.get(row), row in guilty)

    # A row with marks in it is a poor example of a normal one, even where it is not to blame.
    others = sorted(set(range(size)) - set(guilty), key=lambda row: (any(f.bad[row].any() for f in per_sample), row))
    is_table = all(own.kind in ("scalar", "columns") for own in per_sample)
    if tabular := [own for own in per_sample if is_table or own.kind == "columns"]:
        rows = guilty[: TABLE_ROWS - 1] + others if others else guilty
        view.table = [sample(row) for row in rows[:TABLE_ROWS]]
        _fill_table(view, tabular, texts if is_table else {})
    if not is_table or (texts and not tabular):
        shown = guilty[:GUILTY_CARDS] + others[:1] if guilty else others[: GUILTY_CARDS + 1]
        view.cards = [sample(row) for row in shown]
        for card in view.cards:
            card.parts = [_part(own, card.row) for own in per_sample if own.kind != "columns"]
            card.parts += [Part(n, "scalar", cells=[Cell(t[card.row][:LONGEST_TEXT])]) for n, t in texts.items()]
        if drawn := next((own for own in per_sample if own.kind in ("image", "mask")), None):
            rest = [row for row in guilty + others if row not in shown]
            view.thumbnails = [sample(row) for row in rest[:MOST_THUMBNAILS]]
            for thumbnail in view.thumbnails:
                thumbnail.picture = _picture(drawn, thumbnail.row, THUMBNAIL_SIDE)
    return view


def _indices_by_row(manifest: Manifest, guilty: list[int]) -> dict[int, int]:
    fetched, blamed = manifest.batch.indices or [], manifest.incident.samples
    indices = dict(enumerate(fetched)) if len(fetched) == manifest.batch.size else {}
    if guilty and set(blamed) == {indices.get(row) for row in guilty}:
        return indices
    # A collate function may reorder the rows, and only the guilty ones were traced back.
    return {guilty[0]: blamed[0]} if len(guilty) == len(blamed) == 1 else {}


def _bounds(manifest: Manifest) -> str | None:
    defect = manifest.defect
    if defect and defect.longest is not None:
        return f"field {defect.field} may be at most {defect.longest:,} long"
    if defect is None or not (math.isfinite(defect.low) or math.isfinite(defect.high)):
        return None
    return f"field {defect.field} must lie in {number(defect.low)}..{number(defect.high)}"


def _fill_table(view: BatchView, tabular: list[BatchField], texts: dict[str, list[str]]) -> None:
    rows = [sample.row for sample in view.table]
    columns: list[tuple[BatchField, int, list[Cell]]] = []
    for own in tabular:
        values, bad = own.values[rows].reshape(len(rows), -1), own.bad[rows].reshape(len(rows), -1)
        for position in range(values.shape[1]):
            cells = [
                Cell(fields.value_text(v), bool(b)) for v, b in zip(values[:, position], bad[:, position], strict=True)
            ]
            columns.append((own, position, cells))
    # Bad columns and labels come first, so that they are on the screen however wide the table is.
    columns.sort(key=lambda column: (not any(cell.bad for cell in column[2]), column[0].kind != "scalar"))
    # Wide fields share the room that is left.
    by_need = sorted(range(len(columns)), key=lambda at: (not any(c.bad for c in columns[at][2]), columns[at][1]))
    shown = [columns[at] for at in sorted(by_need[:TABLE_COLUMNS])]
    kept = []
    for at, (own, position, cells) in enumerate(shown):
        place = f"[{position}]" if own.kind == "columns" else ""
        kept.append((place if at and shown[at - 1][0] is own else f"field {own.name} {place}".rstrip(), cells))
    kept += [(f"field {name}", [Cell(text[row][:LONGEST_TEXT]) for row in rows]) for name, text in texts.items()]
    view.headers, view.hidden_columns = [header for header, _ in kept], max(0, len(columns) - TABLE_COLUMNS)
    for position, sample in enumerate(view.table):
        sample.cells = [cells[position] for _, cells in kept]


def _part(own: BatchField, row: int) -> Part:
    values, bad = np.asarray(own.values[row]), np.asarray(own.bad[row])
    if own.kind == "scalar":
        return Part(own.name, "scalar", cells=[Cell(fields.value_text(values.flat[0]), bool(bad.any()))])
    if own.kind not in ("image", "mask"):
        part = _sliced(own.name, own.kind, values, bad)
        if own.longest is not None and bad.any():
            part.problem = f"{int(bad.sum()):,} too many, from {_place(int(bad.argmax()), bad.shape)} on"
        return part
    part = Part(own.name, own.kind, fields.statistics(values), _problem(values, bad), _picture(own, row, PICTURE_SIDE))
    if own.kind == "mask":
        classes = np.unique(np.trunc(values[~bad].astype(np.float64)))[:LEGEND_LENGTH]
        part.cells = [Cell(fields.value_text(value), colour=pictures.colour_of(value)) for value in classes]
    return part


def _picture(own: BatchField, row: int, side: int) -> str:
    values, bad = pictures.channels_last(own.values[row]), pictures.channels_last(own.bad[row])
    assert values is not None and bad is not None
    return pictures.mask(values[..., 0], bad[..., 0], side) if own.kind == "mask" else pictures.image(values, bad, side)


def _sliced(name: str, kind: str, values: Array, bad: Flags) -> Part:
    """The values around the first bad one."""
    length = MOST_TOKENS if kind == "tokens" else SLICE_LENGTH
    start = max(0, min(int(bad.argmax()) - length // 4, values.size - length)) if bad.any() else 0
    cells = [
        Cell(fields.value_text(values.flat[at]), bool(bad.flat[at]), _place(at, values.shape))
        for at in range(start, min(start + length, values.size))
    ]
    caption = f"{values.size:,} value{'' if values.size == 1 else 's'}: {fields.statistics(values)}"
    if len(cells) < values.size:
        caption += f"; showing {cells[0].place} to {cells[-1].place}"
    return Part(name, kind, caption, _problem(values, bad), cells=cells)


def _problem(values: Array, bad: Flags) -> str:
    if not bad.any():
        return ""
    kinds = np.unique(values[bad])
    some = ", ".join(fields.value_text(value) for value in kinds[:3]) + (", ..." if len(kinds) > 3 else "")
    return f"{int(bad.sum()):,} bad ({some}), first at {_place(int(bad.argmax()), bad.shape)}"


def _place(position: int, shape: tuple[int, ...]) -> str:
    return f"[{', '.join(str(index) for index in np.unravel_index(position, shape))}]"
