"""Sound as a waveform, and a time series as lines."""

from __future__ import annotations

import numpy as np

from stepwatch.report import pictures
from stepwatch.report.fields import Piece, counted, statistics
from stepwatch.report.tensors import Array, Flags
from stepwatch.report.view import Cell, Part

MOST_CHANNELS, LEAST_LENGTH = 16, 16
LONGEST_ROW = 100
"""A longer row of floats is a signal, and no row of a table."""
LEAST_WAVEFORM = 2000
LEAST_CORRELATION = 0.8
COLUMNS, LEAST_BAND = 400, 4
VALUES_SHOWN = 12


def is_signal(piece: Piece) -> bool:
    shape = [length for length in piece.values.shape if length != 1]
    if not piece.values.size or (piece.is_whole and piece.values.dtype != np.int16):
        return False
    if len(shape) == 1:
        return piece.values.size > (LEAST_WAVEFORM if piece.is_whole else LONGEST_ROW)
    return len(shape) == 2 and min(shape) <= MOST_CHANNELS and max(shape) >= max(LEAST_LENGTH, 3 * min(shape))


def are_series(rows: Array) -> bool:
    """Whether short rows, one for each sample, are values in time: each then goes with the one before it."""
    rows = rows[np.isfinite(rows).all(1)].astype(np.float64)
    if len(rows) < 3 or rows.shape[1] < LEAST_LENGTH:
        return False
    with np.errstate(all="ignore"):
        scores = (rows - rows.mean(0)) / rows.std(0)
        return bool(np.median((scores[:, 1:] * scores[:, :-1]).mean(0)) > LEAST_CORRELATION)


def part(piece: Piece) -> Part:
    values, bad = (np.atleast_2d(array.squeeze()) for array in (piece.values, piece.bad))
    if len(values) > values.shape[1]:
        values, bad = values.T, bad.T
    channels, length = values.shape
    kind = "waveform" if length >= LEAST_WAVEFORM else "series"
    size = counted(length, "value") + (f" in each of {channels} channels" if channels > 1 else "")
    made = Part(piece.name, kind, f"{size}: {statistics(piece.values)}", piece.problem, _drawn(values, bad))
    if channels > 1:
        made.legend = [Cell(str(channel), colour=pictures.line_colour(channel)) for channel in range(channels)]
    if bad.any():
        channel = int(bad.any(1).argmax())
        made.cells = Piece(piece.name, values[channel], bad[channel]).cells(VALUES_SHOWN)
    return made


def _drawn(values: Array, bad: Flags) -> str:
    """Each channel has a lane and a scale of its own. Where values share a column, the line spans them all."""
    length, height = values.shape[1], 100 / len(values)
    starts = np.unique(np.linspace(0, length, COLUMNS, endpoint=False).astype(int))
    across = starts / max(length - 1, 1) * COLUMNS
    width = max(COLUMNS / len(starts), LEAST_BAND)
    shapes = []
    for channel, (line, flags) in enumerate(zip(values, bad, strict=True)):
        # Halved, so that the range of the largest floats is finite.
        good = np.where(np.isfinite(line), line.astype(np.float64) / 2, np.nan)
        lows, highs = np.fmin.reduceat(good, starts), np.fmax.reduceat(good, starts)
        low, high = np.fmin.reduce(lows), np.fmax.reduce(highs)
        levels = [(ends - low) / (high - low) if high > low else ends * 0 + 0.5 for ends in (lows, highs)]
        bottoms, tops = (height * (channel + 0.92 - 0.84 * level) for level in levels)
        path, pen = "", "M"
        for x, bottom, top in zip(across, bottoms, tops, strict=True):
            path += "" if np.isnan(top) else f"{pen}{x:.1f} {bottom:.1f}V{top:.1f}"
            pen = "M" if np.isnan(top) else "L"
        lefts = np.clip(across[np.logical_or.reduceat(flags, starts)] - width / 2, 0, COLUMNS - width)
        band = "".join(f"M{x:.1f} {height * channel:.1f}h{width:.1f}v{height:.1f}h-{width:.1f}z" for x in lefts)
        shapes.append(f'<path d="{path}" stroke="{pictures.line_colour(channel)}" {pictures.STROKE}/>')
        shapes.append(f'<path d="{band}" fill="{pictures.BAD}" opacity=".7"/>')
    box = f'viewBox="0 0 {COLUMNS} 100" width="{COLUMNS}" height="{max(90, 22 * len(values))}"'
    return pictures.svg(f'{box} preserveAspectRatio="none" stroke-width="1.2"', shapes)
