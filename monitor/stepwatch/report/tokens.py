"""A sequence of tokens: its text, and all of its fields over the same positions."""

from __future__ import annotations

import numpy as np

from stepwatch.report.fields import Piece, around, counted
from stepwatch.report.view import Cell, Grid, Part

MOST_POSITIONS, MOST_WORDS = 48, 200


def part(pieces: list[Piece]) -> Part:
    """The pieces are of one length."""
    bad = np.logical_or.reduce([piece.bad for piece in pieces])
    words = next((piece.words for piece in pieces if piece.words is not None and piece.words.any()), None)
    shown = around(bad, MOST_POSITIONS)
    caption = counted(bad.size, "position") + (f"; showing {shown[0]} to {shown[-1]}" if len(shown) < bad.size else "")
    caption += f"; its position 0 is {pieces[0].start:,} in the batch" if pieces[0].start else ""
    named = len(pieces) > 1
    problems = [f"{_header(piece)}: " * named + piece.problem for piece in pieces if piece.problem]
    made = Part(", ".join(piece.name for piece in pieces), "tokens", caption, "; ".join(problems))
    headers = ["position", *["text"] * (words is not None), *(_header(piece) if named else "value" for piece in pieces)]
    made.grid = Grid(headers, [])
    for at in shown:
        text = [] if words is None else [Cell(_visible(words[at] or ""))]
        made.grid.rows.append([Cell(str(at)), *text, *(piece.cell(at) for piece in pieces)])
    if words is not None:
        decoded = [at for at in around(bad, MOST_WORDS) if words[at] is not None]
        made.words = [Cell(words[at], bool(bad[at]), f"[{at}]") for at in decoded]
        if decoded:
            made.words = [Cell("… ")] * (decoded[0] > 0) + made.words + [Cell(" …")] * (decoded[-1] < bad.size - 1)
    return made


def _header(piece: Piece) -> str:
    """A name that is a number would pass for a value."""
    return f"field {piece.name}" if piece.name[:1].isdecimal() else piece.name


def _visible(word: str) -> str:
    return word.replace("\n", "↵").strip() or "␣" * bool(word)
