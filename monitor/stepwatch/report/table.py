"""Samples as the rows of a table. However wide it is, the columns that matter are in view."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stepwatch.report.fields import Piece, value_text
from stepwatch.report.tensors import Array
from stepwatch.report.view import BatchView, Cell

ROWS, COLUMNS = 12, 16
ENOUGH_TO_COMPARE = 7
UNUSUAL, UNUSUAL_AMONG_FEW = 2, 10
"""How many times the width of the other samples' range a value lies outside it."""


class _Column(NamedTuple):
    name: str
    at: int | None
    """None for a field that is one number."""
    cells: list[Cell]
    distance: float


def fill(view: BatchView, shown: list[list[Piece]], normal: list[list[Piece]], texts: list[dict[str, str]]) -> None:
    """`shown` and `texts` have an entry for each of the view's rows. `normal` are the samples to compare with."""
    columns = []
    is_accused = np.array([sample.standing != "normal" for sample in view.table])
    threshold = UNUSUAL if len(normal) >= ENOUGH_TO_COMPARE else UNUSUAL_AMONG_FEW
    for field, pieces in enumerate(zip(*shown, strict=True)):
        values, bad = np.stack([p.values.ravel() for p in pieces]), np.stack([p.bad.ravel() for p in pieces])
        distances = np.zeros(values.shape)
        if len(normal) > 1 and not bad[is_accused].any():
            others = np.stack([sample[field].values.ravel() for sample in normal])
            distances[is_accused] = _distances(values[is_accused], others)
        for at in range(values.shape[1]):
            own = zip(values[:, at], bad[:, at].tolist(), (distances[:, at] > threshold).tolist(), strict=True)
            cells = [Cell(value_text(value), is_bad, unusual=is_far) for value, is_bad, is_far in own]
            columns.append(_Column(pieces[0].name, at if values.shape[1] > 1 else None, cells, distances[:, at].max()))
    _choose(view, columns)
    for name in dict.fromkeys(name for own in texts for name in own):
        view.headers.append(f"field {name}")
        for sample, own_texts in zip(view.table, texts, strict=True):
            sample.cells.append(Cell(own_texts.get(name, "")))


def _choose(view: BatchView, columns: list[_Column]) -> None:
    def urgency(column: _Column) -> tuple[bool, float]:
        is_unusual = any(cell.unusual for cell in column.cells)
        return not any(cell.bad for cell in column.cells), -column.distance if is_unusual else 0

    # Bad and unusual columns and labels come first, so that they are on the screen.
    columns.sort(key=lambda column: (*urgency(column), column.at is not None))
    farthest = sorted(range(len(columns)), key=lambda at: -columns[at].distance)[: COLUMNS // 4]
    chosen = {at for at in farthest if columns[at].distance}
    # Wide fields share the room that is left.
    by_need = sorted(range(len(columns)), key=lambda n: (*urgency(columns[n]), n not in chosen, columns[n].at or 0))
    kept = [columns[at] for at in sorted(by_need[:COLUMNS])]
    for before, column in zip([None, *kept], kept, strict=False):
        place = "" if column.at is None else f"[{column.at}]"
        view.headers.append(place if before and before.name == column.name else f"field {column.name} {place}".rstrip())
    view.hidden_columns = len(columns) - len(kept)
    for row, sample in enumerate(view.table):
        sample.cells = [column.cells[row] for column in kept]


def _distances(values: Array, others: Array) -> Array:
    values, others = values.astype(np.float64), others.astype(np.float64)
    low, high = np.fmin.reduce(others), np.fmax.reduce(others)
    with np.errstate(all="ignore"):
        # A column that is the same in all the others may be a flag, which differs by 1.
        width = np.where(high > low, high - low, np.maximum(np.abs(high), 1))
        distances = np.nan_to_num(np.maximum(low - values, values - high) / width, nan=0).clip(0)
    # A logarithm, a root or a division fails at 0, which may be quite near the others.
    is_measured = (others != np.round(others)).any(0) | (low > 1)
    is_odd = (low > 0) & is_measured & ((values == 0) | ((values < 0) & (len(others) >= ENOUGH_TO_COMPARE)))
    return np.asarray(np.where(is_odd, np.maximum(distances, UNUSUAL_AMONG_FEW + 1), distances))
