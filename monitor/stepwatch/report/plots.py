"""Small curves that need no JavaScript: a run's sparkline and an incident's lead-up."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from stepwatch.report.pictures import BAD, STROKE, line_colour, svg
from stepwatch.schema.summaries import Series
from stepwatch.text.explanation import number

LOG_RATIO = 1000
"""Positive values that span more than this are drawn on a log scale."""
LEAST_BAND = 2
"""In percent of the width, so that one NaN can be seen."""


@dataclass(frozen=True)
class Plot:
    picture: str
    extent: str
    """The values that it spans, in words."""
    nonfinite_from: int | None


def plot(
    series: Series, name: str, first: int, last: int, *, magnitude: bool = False, text: Callable[[float], str] = number
) -> Plot | None:
    """Each stretch's highest value, so that no spike is lost, and a red band wherever there was a NaN or an Inf."""
    found = [(stretch.first, stretch.values[name]) for stretch in series.stretches if name in stretch.values]
    if not found:
        return None
    values = {step: spread.magnitude if magnitude else spread.max for step, spread in found if spread.count}
    low, high = min(values.values(), default=math.nan), max(values.values(), default=math.nan)
    is_log = low > 0 and high > LOG_RATIO * low

    def level(value: float) -> float:
        return math.log(value) if is_log else value / 2

    def x(step: int) -> float:
        return round(100 * (step - first) / max(last - first, 1), 2)

    def y(value: float) -> float:
        span = level(high) - level(low)
        return round(95 - 90 * ((level(value) - level(low)) / span), 1) if span else 50

    line, pen_is_down = "", False
    for step, _ in found:
        if step in values:
            # "h0" draws a lone reading as a dot.
            line += f"L{x(step)} {y(values[step])}" if pen_is_down else f"M{x(step)} {y(values[step])}h0"
        pen_is_down = step in values
    broken = [step for step, spread in found if spread.nan or spread.inf]
    spans = [(min(x(step), 100 - LEAST_BAND), max(x(step + series.width), x(step) + LEAST_BAND)) for step in broken]
    shade = "".join(f"M{left} 0H{right}V100H{left}z" for left, right in spans)
    edge = "".join(f"M{left} 3H{right}" for left, right in spans)
    shapes = [
        f'<path d="{shade}" fill="{BAD}" opacity=".22"/>',
        f'<path d="{line}" stroke="{line_colour(0)}" stroke-width="{1.5 if "L" in line else 5}" {STROKE}/>',
        f'<path d="{edge}" stroke="{BAD}" stroke-width="3" {STROKE}/>',
    ]
    extent = " to ".join(dict.fromkeys(map(text, (low, high)))) + ", log scale" * is_log if values else ""
    if extent and series.width > 1:
        extent = f"highest of every {series.width:,} steps: {extent}"
    return Plot(svg('viewBox="0 0 100 100" preserveAspectRatio="none"', shapes), extent, min(broken, default=None))
