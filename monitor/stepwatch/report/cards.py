"""Decides what each of a sample's fields is, and shows it as that."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict

import numpy as np

from stepwatch.report import boxes, graphs, pictures, signals, tokens
from stepwatch.report.boxes import Boxes, Notation
from stepwatch.report.fields import Piece, around, counted, statistics, value_text
from stepwatch.report.view import Cell, Grid, Part
from stepwatch.schema.records import Defect

PICTURE_SIDE, THUMBNAIL_SIDE = 384, 128
MOST_IN_A_LEGEND, MOST_MASK_CLASSES = 40, 32
MATRIX_ROWS, MATRIX_COLUMNS = 6, 8
LEAST_DEPTH = 8
_MASK_NAME = re.compile(r"mask|label|seg|target|(^|[._])(y|gt)$", re.I)
_POINTS_NAME = re.compile(r"point|coord|xyz|(^|[._])pos$", re.I)


class Cards:
    def __init__(self, some: list[list[Piece]], defect: Defect | None, class_field: str | None) -> None:
        """What one sample leaves open is settled by `some` of the batch's. `class_field` is known to hold classes."""
        self._class_field = class_field if defect and defect.whole_numbers else None
        by_name: defaultdict[str, list[Piece]] = defaultdict(list)
        for pieces in some:
            for piece in pieces:
                by_name[piece.name].append(piece)
        has_image = any(_is_image(own[0]) for own in by_name.values())
        self._notations = {
            name: Notation.of(own)
            for name, own in by_name.items()
            if 2 * sum(boxes.is_boxes(piece, has_image) for piece in own) > sum(piece.values.size > 0 for piece in own)
            if all(piece.values.shape[1:] == own[0].values.shape[1:] for piece in own)
        }
        self._tabular, self._series = set[str](), set[str]()
        for name, own in by_name.items():
            first = own[0]
            if len(own) < len(some) or any(piece.values.shape != first.values.shape for piece in own):
                continue
            if first.values.size == 1:
                self._tabular.add(name)
            elif first.is_stacked and first.values.ndim == 1 and not first.is_whole and first.values.size:
                if signals.is_signal(first) or signals.are_series(np.stack([piece.values for piece in own])):
                    self._series.add(name)
                else:
                    self._tabular.add(name)
        self.is_table = self._tabular == {*by_name}
        """Every field is a number or a short row of them."""

    def columns(self, pieces: list[Piece]) -> list[Piece]:
        """Those that belong in the table, and not on a card."""
        return [p for p in pieces if p.name in self._tabular and (self.is_table or p.values.size > 1)]

    def has_bad_shapes(self, pieces: list[Piece]) -> bool:
        """A box or an edge can be bad although each of its numbers is valid."""
        graph = graphs.edges_and_nodes(pieces)
        return any(each.bad.any() for each in self._boxes(pieces)[0]) or bool(graph and graphs.part(*graph).problem)

    def thumbnail(self, pieces: list[Piece]) -> str | None:
        if graph := graphs.edges_and_nodes(pieces):
            return graphs.part(*graph).picture
        drawn = [piece for piece in _sliced(pieces) if self._is_picture(piece)]
        return self._picture(drawn[0], True, self._boxes(pieces)[0], THUMBNAIL_SIDE).picture if drawn else None

    def parts(self, pieces: list[Piece]) -> list[Part]:
        found, used = self._boxes(pieces)
        made: list[Part] = []
        if graph := graphs.edges_and_nodes([piece for piece in pieces if piece not in used]):
            made.append(graphs.part(*graph))
            used.append(graph[0])
        sequences: defaultdict[tuple[int, str], list[Piece]] = defaultdict(list)
        drawn: list[Part] = []
        for piece in _sliced([piece for piece in pieces if piece not in (*used, *self.columns(pieces))]):
            if piece.values.size == 1:
                made.append(Part(piece.name, "scalar", cells=[piece.cell(0)]))
            elif graph or (piece.values.ndim == 2 and _POINTS_NAME.search(piece.name)):
                made.append(plain(piece))
            elif piece.name in self._series or signals.is_signal(piece):
                made.append(signals.part(piece))
            elif self._is_picture(piece):
                drawn.append(self._picture(piece, not drawn, [] if drawn else found, PICTURE_SIDE))
            elif piece.is_whole and piece.values.ndim == 1 and piece.values.size:
                sequences[piece.values.size, piece.name.partition(", ")[2]].append(piece)
            else:
                made.append(plain(piece))
        return [*drawn, *(each.part() for each in found), *map(tokens.part, sequences.values()), *made]

    def _boxes(self, pieces: list[Piece]) -> tuple[list[Boxes], list[Piece]]:
        """With the pieces that they take in."""
        found, used = [], []
        for piece in pieces:
            if notation := self._notations.get(piece.name):
                shapes = ((len(piece.values),), (len(piece.values), 1))
                labels = [
                    p for p in pieces if p.values.shape in shapes and p not in used and p.name not in self._tabular
                ]
                found.append(Boxes(piece, labels, notation))
                used += [piece, *labels]
        return found, used

    def _is_picture(self, piece: Piece) -> bool:
        return piece.name not in self._notations and _is_image(piece)

    def _picture(self, piece: Piece, is_first: bool, found: list[Boxes], side: int) -> Part:
        values, bad = pictures.channels_last(piece.values), pictures.channels_last(piece.bad)
        assert values is not None and bad is not None
        height, width, channels = values.shape
        made = Part(
            piece.name, "image", f"{height} by {width} pixels; values {statistics(piece.values)}", piece.problem
        )
        if channels == 1 and self._is_mask(piece, is_first):
            made.kind, made.picture = "mask", pictures.mask(values[..., 0], bad[..., 0], side)
            made.legend, made.caption = _legend(piece)
            return made
        made.picture = pictures.image(values, bad, side, [box for each in found for box in each.on(height, width)])
        if lost := pictures.lost_channels(bad):
            which = f"channel{'s' * (len(lost) > 1)} {', '.join(map(str, lost))}"
            made.problem += f"; drawn without {which}"
        return made

    def _is_mask(self, piece: Piece, is_first: bool) -> bool:
        name, values = piece.name.partition(", ")[0], piece.values
        if name == self._class_field:
            return True
        if _MASK_NAME.search(name):
            return piece.is_whole or np.array_equal(values, np.round(values), equal_nan=True)
        is_photograph = is_first and values.dtype == np.uint8 and len(np.unique(values)) > MOST_MASK_CLASSES
        return piece.is_whole and not is_photograph


def plain(piece: Piece) -> Part:
    """The numbers around the first bad one."""
    values, bad = piece.values, piece.bad
    made = Part(piece.name, "other", f"{counted(values.size, 'value')}: {statistics(values)}", piece.problem)
    if values.ndim == 2 and values.size:
        bad_rows = np.asarray(bad.any(1))
        rows, columns = around(bad_rows, MATRIX_ROWS), around(bad[bad_rows.argmax()], MATRIX_COLUMNS)
        made.caption = f"{counted(len(values), 'row')} of {values.shape[1]:,}: {statistics(values)}"
        cells = [[Cell(str(r)), *(piece.cell(r * values.shape[1] + c) for c in columns)] for r in rows]
        made.grid = Grid(["row", *(f"[{column}]" for column in columns)], cells)
    else:
        made.cells = piece.cells()
        if len(made.cells) < values.size:
            made.caption += f"; showing {made.cells[0].place} to {made.cells[-1].place}"
    return made


def _is_image(piece: Piece) -> bool:
    return pictures.channels_last(piece.values) is not None and not signals.is_signal(piece)


def _sliced(pieces: list[Piece]) -> list[Piece]:
    """Of a sample's volumes, the same slice: the first with a bad value, or else the middle one."""
    volumes = [
        p for p in pieces if p.values.ndim == 4 and len(p.values) <= 4 and min(p.values.shape[1:]) >= LEAST_DEPTH
    ]
    if not volumes:
        return pieces
    shape = volumes[0].values.shape[1:]
    volumes = [piece for piece in pieces if piece.values.shape[-3:] == shape and piece.values.ndim <= 4]
    bad = np.logical_or.reduce([piece.bad.reshape(-1, *shape).any((0, 2, 3)) for piece in volumes])
    at = int(bad.argmax()) if bad.any() else shape[0] // 2
    return [
        dataclasses.replace(p, name=f"{p.name}, slice {at}", values=p.values[..., at, :, :], bad=p.bad[..., at, :, :])
        if p in volumes
        else p
        for p in pieces
    ]


def _legend(mask: Piece) -> tuple[list[Cell], str]:
    """Of very many classes, those that cover the most."""
    classes, areas = np.unique(np.trunc(mask.values[~mask.bad].astype(np.float64)), return_counts=True)
    largest = np.sort(classes[np.argsort(-areas, kind="stable")[:MOST_IN_A_LEGEND]])
    caption = counted(len(classes), "class", "classes")
    caption += f"; the {len(largest)} largest are listed" if len(largest) < len(classes) else ""
    return [Cell(value_text(value), colour=pictures.colour_of(value)) for value in largest], caption
