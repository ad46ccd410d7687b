"""Curves: a line through each stretch's mean, a band from its least to its greatest value, and a mark for each NaN."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from stepwatch.report.readings import Readings
from stepwatch.schema.summaries import Stretch
from stepwatch.text.explanation import number
from stepwatch_dashboard import address, markup
from stepwatch_dashboard.axis import BAD, BLUE, GREY, TIP, Y_AXIS, Rows, Spec, StepAxis, X, layer, quantity, steps_text

COLOURS = (BLUE, "#e8890c", "#10a37f", "#a66bf0", "#d9559f", GREY, "#22b8cf", "#a3a021")
DASHES = ([1, 0], [6, 3], [2, 2], [8, 3, 2, 3])
HEIGHT = 240
POINTS = 300
"""About one for every two pixels. The browser, not the daemon, is what limits a page's speed."""
FEW_POINTS = 40
"""A line whose points would number no more than this across the whole chart has a dot on each."""
VALIDATION = "validation"
_OWN_COLOUR = {"expr": "scale('color', datum.line)"}
# The style sheet shows the one that is pointed at.
_UNDER_POINTER: Spec = {"type": "rect", "fill": GREY, "opacity": 0, "aria": False}
_TICKS = "datum.value == 0 ? '0' : format(datum.value, inrange(abs(datum.value), [0.001, 99999]) ? ',.5~r' : '.2~e')"


@dataclass(frozen=True)
class Look:
    log: bool = False
    smoothing: float = 0
    from_zero: bool = False


@dataclass(frozen=True)
class Line:
    label: str
    readings: Readings
    name: str
    unit: float = 1
    short_label: str = ""
    """For the figures beside a chart's title."""

    @functools.cached_property
    def stretches(self) -> list[Stretch]:
        return [stretch for stretch in self.readings.series.stretches if self.name in stretch.values]


def look_controls(disabled: bool = False) -> Look:
    """Inside a horizontal container. Where they do not apply, they are disabled and hidden."""
    log = st.toggle("Log scale", disabled=disabled, **address.switch("log"))
    smoothing = st.slider("Smoothing", width=190, disabled=disabled, **address.fraction("smoothing", 0.99))
    return Look(log, smoothing)


def grid(columns: int = 2) -> Iterator[DeltaGenerator]:
    """Cells, row after row, for as long as they are asked for."""
    return itertools.chain.from_iterable(st.columns(columns, gap="medium") for _ in itertools.count())


def draw_all(
    charts: Mapping[str, Sequence[Line]],
    axis: StepAxis,
    look: Look,
    extras: Mapping[str, tuple[Spec, Rows]] | None = None,
) -> int:
    """Draws the charts that have something to show, and returns their number."""
    filled = {title: lines for title, lines in charts.items() if any(line.stretches for line in lines)}
    for (title, lines), cell in zip(filled.items(), grid(), strict=False):
        with cell:
            draw(title, lines, axis, look, (extras or {}).get(title))
    return len(filled)


def draw(title: str, lines: Sequence[Line], axis: StepAxis, look: Look, extra: tuple[Spec, Rows] | None = None) -> None:
    # A line's look goes by its place among them all, so that a run keeps its colour in a chart that lacks another.
    places = [place for place, line in enumerate(lines) if line.stretches]
    lines = [lines[place] for place in places]
    colours = [COLOURS[place % len(COLOURS)] for place in places]
    dashes = [DASHES[place % len(DASHES)] for place in places]
    has_legend = places != [0]
    points = [point for line in lines for point in _points(line, axis, look.smoothing)]
    labels = [line.label for line in lines]
    # The browser interprets each expression and scale for every point, so a lone line does without them.
    own_colour = _OWN_COLOUR if has_legend else BLUE
    by_line = {
        channel: {"field": "line", "type": "nominal", "legend": None, "scale": {"domain": labels, "range": looks}}
        for channel, looks in (("color", colours), ("strokeDash", dashes))
        if has_legend
    }
    y = quantity("mean", scale=_scale(points, look), axis=Y_AXIS | {"labelExpr": _TICKS})
    # The outline keeps a spike visible where smoothing has flattened the line and the band has no height.
    band: Spec = {"type": "area", "aria": False, "strokeOpacity": 0.55, "strokeWidth": 1}
    band |= {"fill": own_colour, "stroke": own_colour, "fillOpacity": 0.16}
    if VALIDATION in labels:
        band["fillOpacity"] = {"expr": f"datum.line == '{VALIDATION}' ? 0 : 0.16"}
    layers = [
        layer("points", band, x=X, y=y | {"field": "min"}, y2={"field": "max"}, detail={"field": "line"}),
        layer("points", {"type": "line", "aria": False, "strokeWidth": 1.6, "color": BLUE}, x=X, y=y, **by_line),
        layer("dots", {"type": "circle", "size": 24, "opacity": 1, "fill": own_colour}, x=X, y=y),
        layer("tips", _UNDER_POINTER, x=X, x2={"field": "x2"}, tooltip=TIP),
        BROKEN,
    ]
    dots = [point for point in points if point["dot"]]
    tables = {"points": points, "dots": dots, "tips": _tips(lines, axis), "broken": _broken(lines, axis)}
    if extra:
        layers.append(extra[0])
        tables["extra"] = extra[1]
    markup.title(title, _latest(lines), _problem(lines))
    axis.draw(title, layers, HEIGHT, **tables)
    if has_legend:
        # In HTML, which wraps at any width. Vega's own legend is cut off.
        markup.show("common.html", "legend", list(zip(labels, colours, dashes, strict=True)))


BROKEN = layer(
    "broken",
    {"type": "point", "filled": True, "fill": BAD, "size": 55, "opacity": 1, "shape": {"expr": "datum.shape"}},
    x=X,
    y={"value": 6},
    tooltip=TIP,
)


def _points(line: Line, axis: StepAxis, smoothing: float) -> Rows:
    points: Rows = []
    average = weight = 0.0
    stretches = line.stretches
    covered = (stretches[-1].last - stretches[0].first + 1) / (axis.last - axis.first + 1)
    for stretch in stretches:
        spread = stretch.values[line.name]
        point = {"x": axis.clamp((stretch.first + stretch.last) / 2), "line": line.label, "dot": False}
        if spread.count:
            # An exponential average that is not biased toward zero at its start, and keeps a constant exact.
            weight = weight * smoothing + 1
            average = spread.mean if weight == 1 else average + (spread.mean - average) / weight
            point |= {"min": spread.min / line.unit, "max": spread.max / line.unit, "mean": average / line.unit}
            point["dot"] = len(stretches) <= FEW_POINTS * covered
        else:
            point |= {"min": None, "max": None, "mean": None}
        points.append(point)
    # A reading with a NaN on each side has no line to be part of.
    for before, point, after in zip([None, *points], points, [*points[1:], None], strict=False):
        if point["mean"] is not None and not any(other and other["mean"] is not None for other in (before, after)):
            point["dot"] = True
    return points


def _scale(points: Rows, look: Look) -> Spec:
    """On a log scale, this also lifts zeros to the least positive value."""
    values = [point[key] for point in points for key in ("min", "mean", "max") if point[key] is not None]
    if not look.log or not any(values):
        return {"zero": look.from_zero}
    if min(values) < 0:
        return {"type": "symlog", "zero": False}
    least = min(value for value in values if value)
    for point in points:
        point.update({key: least for key in ("min", "mean", "max") if point[key] == 0})
    return {"type": "log", "nice": False}


def _reading(line: Line, stretch: Stretch) -> str:
    spread = stretch.values[line.name]
    parts = [number(spread.mean / line.unit)] if spread.count else []
    if spread.min < spread.max:
        parts[0] = f"mean {parts[0]} ({number(spread.min / line.unit)} to {number(spread.max / line.unit)})"
    return ", ".join(parts + [name for name, count in (("NaN", spread.nan), ("Inf", spread.inf)) if count])


def _latest(lines: Sequence[Line]) -> str:
    if (dtype := lines[0].stretches[-1].values[lines[0].name].dtype) or len(lines) > 2:
        return dtype or ""
    return " · ".join(f"{line.short_label or line.label}: " * (len(lines) > 1) + _last_value(line) for line in lines)


def _last_value(line: Line) -> str:
    stretch = line.readings.last(line.name)
    spread = stretch.values[line.name]
    value = number(spread.mean / line.unit) if spread.count else "NaN" if spread.nan else "Inf"
    # The batches of a validation pass share one step.
    is_mean = spread.count and (spread.min < spread.max or spread.nan or spread.inf)
    where = "at step" if stretch.first == stretch.last else "in steps"
    return f"{'mean ' if is_mean else ''}{value} {where} {steps_text(stretch.first, stretch.last)}"


def _counts(stretch: Stretch) -> str:
    steps, updates = f"step {steps_text(stretch.first, stretch.last)}", stretch.values.get("update")
    if updates is None or (updates.min, updates.max) == (stretch.first, stretch.last):
        return steps
    return f"{steps} (update {steps_text(int(updates.min), int(updates.max))})"


def _tips(lines: Sequence[Line], axis: StepAxis) -> Rows:
    tips: dict[int, str] = {}
    for line in lines:
        for stretch in line.stretches:
            text = tips.get(stretch.first) or _counts(stretch)
            tips[stretch.first] = f"{text}\n{line.label}: {_reading(line, stretch)}"
    starts = sorted(tips)
    return [
        {"x": axis.clamp(start - 0.5), "x2": axis.clamp(end - 0.5), "tip": tips[start]}
        for start, end in zip(starts, [*starts[1:], axis.last + 1], strict=True)
    ]


def _broken(lines: Sequence[Line], axis: StepAxis) -> Rows:
    return [
        {
            "x": axis.clamp(stretch.first),
            "shape": "diamond" if spread.nan else "triangle-up",
            "tip": f"step {steps_text(stretch.first, stretch.last)}\n{line.label}: {_reading(line, stretch)}",
        }
        for line in lines
        for stretch in line.stretches
        if (spread := stretch.values[line.name]).nan or spread.inf
    ]


def _problem(lines: Sequence[Line]) -> str:
    spreads = [stretch.values[line.name] for line in lines for stretch in line.stretches]
    counts = {"◆ {:,} NaN": sum(spread.nan for spread in spreads), "▲ {:,} Inf": sum(spread.inf for spread in spreads)}
    return "  ".join(wording.format(count) for wording, count in counts.items() if count)
