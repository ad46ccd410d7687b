"""A graph: its sizes, its bad edges, and a drawing where it is small."""

from __future__ import annotations

import math
import re

import numpy as np

from stepwatch.report import pictures
from stepwatch.report.fields import Piece, counted
from stepwatch.report.tensors import Array, Flags
from stepwatch.report.view import Cell, Grid, Part

MOST_LISTED, MOST_NODES_DRAWN, MOST_EDGES_DRAWN, MOST_NODES_NUMBERED = 6, 80, 400, 24
_EDGES = re.compile(r"(^|[._])(edge|adj|link)", re.I)
_NODES = re.compile(r"(^|\.)(x|z|h|pos|nodes?\w*|feat\w*)$", re.I)


def edges_and_nodes(pieces: list[Piece]) -> tuple[Piece, Piece | None] | None:
    """The nodes are given only where one kind of them is known to be what the edges join."""
    matrices = [piece for piece in pieces if piece.values.ndim == 2]
    pairs = [piece for piece in matrices if len(piece.values) == 2 and piece.values.dtype.kind == "i"]
    named = [piece for piece in pairs if _EDGES.search(piece.name)]
    features = [piece for piece in pieces if _NODES.search(piece.name) and piece.values.ndim]
    features = features or [piece for piece in matrices if not piece.is_whole and not piece.is_stacked]
    if not (pairs := named or [piece for piece in pairs if features and not piece.is_stacked]):
        return None
    edges = next((piece for piece in pairs if piece.bad.any()), pairs[0])
    is_one_kind = len({(piece.start, len(piece.values)) for piece in features}) == 1
    return edges, features[0] if is_one_kind else None


def part(edges: Piece, nodes: Piece | None) -> Part:
    ends, bad, count = edges.values.astype(np.int64), edges.bad, len(nodes.values) if nodes else None
    caption, limit = counted(ends.shape[1], "edge"), ""
    if nodes and count:
        caption = f"{counted(count, 'node')}, {caption}"
        is_outside = (ends < nodes.start) | (ends >= nodes.start + count)
        # If most are, the edges count their nodes in some other way.
        if 2 * is_outside.sum() <= is_outside.size:
            ends, bad, limit = ends - nodes.start, bad | is_outside, f", but its nodes are 0..{count - 1}"
            caption += f"; its node 0 is node {nodes.start:,} of the batch" if nodes.start else ""
    made = Part(edges.name, "graph", caption)
    if count and limit and count <= MOST_NODES_DRAWN and ends.shape[1] <= MOST_EDGES_DRAWN:
        made.picture = _drawn(ends, bad, count)
    if listed := np.flatnonzero(bad.any(0)).tolist():
        made.problem = f"edge {listed[0]} goes from node {ends[0, listed[0]]} to node {ends[1, listed[0]]}{limit}"
        made.problem += f"; {len(listed):,} edges are bad" if len(listed) > 1 else ""
    listed += np.flatnonzero(~bad.any(0))[:MOST_LISTED].tolist()
    rows = [
        [Cell(str(at)), *(Cell(str(ends[end, at]), bool(bad[end, at])) for end in (0, 1))]
        for at in listed[:MOST_LISTED]
    ]
    made.grid = Grid(["edge", "from", "to"], rows) if rows else None
    return made


def _drawn(ends: Array, bad: Flags, count: int) -> str:
    """The nodes stand in a circle. One that does not exist stands beside it."""

    def spot(node: int, radius: float = 42) -> tuple[float, float]:
        angle = 2 * math.pi * node / count
        inside = round(55 + radius * math.sin(angle), 1), round(55 - radius * math.cos(angle), 1)
        return inside if 0 <= node < count else (128, 30)

    def lines(chosen: Array) -> str:
        return "".join("M{} {}L{} {}".format(*spot(start), *spot(end)) for start, end in chosen.T.tolist())

    def label(node: int, x: float, y: float, colour: str) -> str:
        return f'<text x="{x}" y="{y + 2.5}" fill="{colour}">{node}</text>'

    is_bad, grey, blue, red = bad.any(0), pictures.GREY, pictures.line_colour(0), pictures.BAD
    shapes = [
        f'<path d="{lines(ends[:, ~is_bad])}" stroke="{grey}" opacity=".7" {pictures.STROKE}/>',
        f'<path d="{lines(ends[:, is_bad])}" stroke="{red}" stroke-width="2.5" {pictures.STROKE}/>',
    ]
    for node in range(count):
        shapes.append('<circle cx="{}" cy="{}" r="{}" fill="{}"/>'.format(*spot(node), min(3, 90 / count), blue))
        shapes += [label(node, *spot(node, 50), grey)] if count <= MOST_NODES_NUMBERED else []
    if missing := ends[(ends < 0) | (ends >= count)].tolist():
        x, y = spot(missing[0])
        shapes += [f'<circle cx="{x}" cy="{y}" r="3.5" fill="{red}"/>', label(missing[0], x, y - 10, red)]
    return pictures.svg('viewBox="0 0 150 110" font-size="7" font-family="sans-serif" text-anchor="middle"', shapes)
