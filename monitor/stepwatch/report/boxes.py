"""A detection sample's boxes: how they are written, which are bad, and where they lie on its image."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from stepwatch.report.fields import Piece, counted, value_text
from stepwatch.report.pictures import Box
from stepwatch.report.tensors import Array, Flags
from stepwatch.report.view import Cell, Grid, Part

CORNERS, CORNER_AND_SIZE, CENTRE_AND_SIZE = ("x1", "y1", "x2", "y2"), ("x", "y", "w", "h"), ("cx", "cy", "w", "h")
MOST_LISTED, MOST_DRAWN = 8, 200
_NAME = re.compile(r"box|rois?$", re.I)
_NOT_BOXES = re.compile(r"point|pose|landmark", re.I)


def is_boxes(piece: Piece, has_image: bool) -> bool:
    """YOLO puts a class, and perhaps the image's number, before the four shares of the image."""
    if piece.values.ndim != 2 or not 4 <= (columns := piece.values.shape[1]) <= 6 or _NOT_BOXES.search(piece.name):
        return False
    if columns == 4:
        return has_image or bool(_NAME.search(piece.name))
    return has_image and not piece.is_whole and _are_shares(piece.values[:, -4:])


@dataclass(frozen=True)
class Notation:
    columns: tuple[str, ...]
    in_shares: bool
    """Of the image's width and height, and not in pixels."""

    @classmethod
    def of(cls, pieces: list[Piece]) -> Notation:
        """Nothing says which it is, so it is the one that most of the batch's boxes fit."""
        boxes = np.concatenate([piece.values[~_padding(piece), -4:] for piece in pieces])
        in_shares, have_corners = _are_shares(boxes), (boxes[:, 2:] > boxes[:, :2]).all(1)
        if not re.search("wh", pieces[0].name) and 3 * have_corners.sum() >= 2 * len(boxes):
            return cls(CORNERS, in_shares)
        return cls(CENTRE_AND_SIZE if in_shares or "cxcy" in pieces[0].name else CORNER_AND_SIZE, in_shares)

    def corners(self, boxes: Array) -> Array:
        first, second = np.split(boxes[:, -4:].astype(np.float64), 2, axis=1)
        if self.columns == CORNERS:
            return np.hstack([first, second])
        first = first - second / 2 if self.columns == CENTRE_AND_SIZE else first
        return np.hstack([first, first + second])


class Boxes:
    def __init__(self, piece: Piece, labels: list[Piece], notation: Notation) -> None:
        """`labels` are the fields that have one value for each box."""
        self._piece, self._labels, self._notation = piece, labels, notation
        self._real = np.flatnonzero(~_padding(piece))
        with np.errstate(all="ignore"):
            self._corners = notation.corners(piece.values)
            self._sizes = self._corners[:, 2:] - self._corners[:, :2]
        self._is_flat = (self._sizes <= 0) & ~_padding(piece)[:, None]
        flags = [piece.bad.any(1), self._is_flat.any(1), *(label.bad.reshape(-1) for label in labels)]
        self.bad: Flags = np.logical_or.reduce(flags)

    def on(self, height: int, width: int) -> list[Box]:
        """The bad ones come last, and so lie on top."""
        corners = self._corners / (1 if self._notation.in_shares else [width, height] * 2)
        drawn = [at for at in self._bad_first()[:MOST_DRAWN] if np.isfinite(corners[at]).all()]
        return [Box(str(at), corners[at].tolist(), bool(self.bad[at])) for at in reversed(drawn)]

    def part(self) -> Part:
        piece, notation, listed = self._piece, self._notation, self._bad_first()[:MOST_LISTED]
        caption = counted(len(self._real), "box", "boxes")
        if listed:
            caption += f", read as {', '.join(notation.columns)}" + " in shares of the image" * notation.in_shares
            caption += f"; showing {len(listed)}" if len(listed) < len(self._real) else ""
        made = Part(piece.name, "boxes", caption, self._problem())
        before = [f"[{column}]" for column in range(piece.values.shape[1] - 4)]
        headers = ["box", *before, *notation.columns, *(label.name.rpartition(".")[2] for label in self._labels)]
        marks = piece.bad.copy()
        marks[:, -2:] |= self._is_flat
        marks[:, -4:-2] |= self._is_flat & (notation.columns == CORNERS)
        rows = [
            [
                Cell(str(at)),
                *(Cell(value_text(value), bool(bad)) for value, bad in zip(piece.values[at], marks[at], strict=True)),
                *(label.cell(at) for label in self._labels),
            ]
            for at in listed
        ]
        made.grid = Grid(headers, rows) if rows else None
        return made

    def _bad_first(self) -> list[int]:
        return sorted(self._real.tolist(), key=lambda at: not self.bad[at])

    def _problem(self) -> str:
        if not self.bad.any():
            return ""
        at, others = int(self.bad.argmax()), int(self.bad.sum()) - 1
        if self._is_flat[at].any():
            side = int(self._is_flat[at].argmax())
            fault = f"has a {('width', 'height')[side]} of {value_text(self._sizes[at, side])}"
        else:
            own = [(piece, piece.values[at][piece.bad[at]]) for piece in (self._piece, *self._labels)]
            fault = next(f"has {value_text(bad[0])} in field {piece.name}" for piece, bad in own if bad.size)
        return f"box {at} {fault}" + (f", and {others:,} more {'is' if others == 1 else 'are'} bad" if others else "")


def _padding(piece: Piece) -> Flags:
    boxes = piece.values[:, -4:]
    return np.asarray((boxes == boxes[:, :1]).all(1) & (boxes[:, 0] <= 0) & piece.is_stacked)


def _are_shares(boxes: Array) -> bool:
    return bool(2 * (np.abs(boxes) <= 1).all(1).sum() > len(boxes))
