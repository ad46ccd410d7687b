"""The label histogram over time, and this epoch's beside the first one's."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import msgspec
import streamlit as st

from stepwatch.schema.summaries import Histogram, LabelHistory
from stepwatch.text.explanation import number
from stepwatch_dashboard import curves, markup
from stepwatch_dashboard.axis import BAD, BLUE, GREY, TIP, Y_AXIS, Rows, Spec, X, datasets, layer, quantity, steps_text
from stepwatch_dashboard.views.scope import Scope

COLUMNS, HEAT_MAP_ROWS, BARS = 64, 40, 24
HEIGHT = 340
AXIS_LETTERS = 80
OUT_OF_RANGE = "✕ out of range"
# Fading into the page, light or dark, so that a rare label looks like an absent one and not like its opposite.
_SHARES = {"type": "sqrt", "range": [f"{BLUE}20", BLUE], "interpolate": "rgb", "zero": True}
_STRAYS = layer("broken", {"type": "rule", "stroke": BAD, "strokeWidth": 4}, x=X, tooltip=TIP)


def show(scope: Scope) -> None:
    drawn = False
    for phase, title in (("train", "Training labels"), ("eval", "Validation labels")):
        history = scope.client.labels(scope.run, msgspec.structs.replace(scope.window, phase=phase, most=COLUMNS))
        if history.stretches:
            drawn = True
            over_time, by_epoch = st.columns(2, gap="medium")
            with over_time:
                _heat_map(title, history, scope)
            with by_epoch:
                _bars(phase, history.epochs)
    if not drawn:
        markup.notice("No labels were recognised in these steps.")


def _common_width(histograms: Sequence[Histogram], most_bins: int) -> float:
    filled = [histogram for histogram in histograms if histogram.counts]
    width = max((histogram.width for histogram in filled), default=1)
    edges = [end(histogram.counts) * histogram.width for histogram in filled for end in (min, max)]
    while edges and max(edges) / width - min(edges) / width >= most_bins:
        width *= 2
    return width


def _total(histogram: Histogram) -> float:
    return sum(histogram.counts.values()) + histogram.ignored + histogram.out_of_range or 1


def _counts(histogram: Histogram, width: float) -> dict[int, float]:
    counts: defaultdict[int, float] = defaultdict(float)
    for position, count in histogram.counts.items():
        counts[math.floor(position * histogram.width / width)] += count
    return counts


def _bin_name(position: int, width: float, kind: str) -> str:
    if kind == "regression":
        return f"{number(position * width)} to {number((position + 1) * width)}"
    return steps_text(round(position * width), round((position + 1) * width) - 1)


def _heat_map(title: str, history: LabelHistory, scope: Scope) -> None:
    stretches, axis = history.stretches, scope.axis
    width, kind = _common_width(stretches, HEAT_MAP_ROWS), stretches[-1].kind
    # A class's row is centred on its number.
    shift = 0 if kind == "regression" else 0.5
    cells: Rows = []
    strays: Rows = []
    for before, histogram in zip([None, *stretches], stretches, strict=False):
        steps, total = f"step {steps_text(histogram.first, histogram.last)}", _total(histogram)
        span = {
            "x": axis.clamp(before.last if before else histogram.first - history.width),
            "x2": axis.clamp(histogram.last),
        }
        for position, count in _counts(histogram, width).items():
            tip = f"{steps}\nlabel {_bin_name(position, width, kind)}: {count / total:.1%}"
            low = position * width - shift
            cells.append(span | {"y": low, "y2": low + width, "share": count / total, "tip": tip})
        if histogram.out_of_range:
            tip = f"{steps}\n{histogram.out_of_range:,} out of range"
            strays.append({"x": axis.clamp(histogram.last), "shape": "diamond", "tip": tip})
    ticks = Y_AXIS | {"grid": False, "tickCount": 10} | ({} if kind == "regression" else {"tickMinStep": 1})
    legend: Spec = {"title": "share of the labels", "format": ".0%", "orient": "bottom", "titleOrient": "left"}
    legend["tickCount"] = 3
    heat = layer(
        "cells",
        {"type": "rect"},
        x=X,
        x2={"field": "x2"},
        y=quantity("y", scale={"nice": False, "zero": False}, axis=ticks),
        y2={"field": "y2"},
        color=quantity("share", scale=_SHARES, legend=legend),
        tooltip=TIP,
    )
    stray = sum(histogram.out_of_range for histogram in stretches)
    markup.title(title, "over time", f"◆ {stray:,} out of range" if stray else "")
    axis.draw(title, [heat, _STRAYS, curves.BROKEN], HEIGHT, cells=cells, broken=strays)


def _bars(phase: str, epochs: dict[int, Histogram]) -> None:
    if not epochs:
        markup.notice("This run has no epochs to compare.")
        return
    histograms = list(epochs.values())
    width, kind = _common_width(histograms, BARS), histograms[-1].kind
    counted = {epoch: _counts(histogram, width) for epoch, histogram in epochs.items()}
    positions = sorted({position for counts in counted.values() for position in counts})
    bars: Rows = []
    for epoch, histogram in epochs.items():
        counts = {_bin_name(position, width, kind): counted[epoch].get(position, 0) for position in positions}
        # Where the class count is unknown, a label that the first epoch never had is the best sign of a stray.
        new = [name for name, position in zip(counts, positions, strict=True) if position not in counted[min(epochs)]]
        remarks = dict.fromkeys(new if kind == "classes" else (), "new") | {OUT_OF_RANGE: f"{histogram.out_of_range:,}"}
        if any(other.ignored for other in histograms):
            counts["ignored"] = histogram.ignored
        if any(other.out_of_range for other in histograms):
            counts[OUT_OF_RANGE] = histogram.out_of_range
        for name, count in counts.items():
            share, stray = count / _total(histogram), remarks.get(name, "") if count else ""
            tip = f"epoch {epoch}\n{name}: {count:,.0f} ({share:.2%})"
            bars.append({"label": name, "epoch": f"epoch {epoch}", "share": share, "stray": stray, "tip": tip})
    if not bars:
        return
    names = [f"epoch {epoch}" for epoch in epochs]
    is_stray = f"datum.value == '{OUT_OF_RANGE}'"
    longest = max((len(bar["label"]) for bar in bars if bar["label"] != OUT_OF_RANGE), default=0)
    ticks = {
        "title": None,
        "labelAngle": 0 if longest * len(bars) / len(epochs) <= AXIS_LETTERS else -45,
        "labelExpr": f"{is_stray} ? ['✕ out of', 'range'] : datum.label",
        "labelOverlap": False,
        "labelPadding": 6,
        "labelColor": {"condition": {"test": is_stray, "value": BAD}, "value": GREY},
    }
    place = {
        "x": {"field": "label", "type": "nominal", "sort": None, "axis": ticks},
        "xOffset": {"field": "epoch", "sort": names},
        "y": quantity("share", axis=Y_AXIS | {"format": ".0%"}),
    }
    colours = {"domain": names, "range": [GREY, BLUE][-len(names) :]}
    colour = {"field": "epoch", "scale": colours, "legend": {"title": None, "orient": "bottom"}}
    count_mark = {"type": "text", "dy": -9, "fill": BAD, "fontWeight": "bold", "fontSize": 14}
    layers = [
        layer("bars", {"type": "bar"}, color=colour, tooltip=TIP, **place),
        layer("bars", count_mark, text={"field": "stray"}, **place),
    ]
    markup.title(" against ".join(reversed(names)).capitalize(), "share of the labels")
    spec = {"height": HEIGHT, "layer": layers, "datasets": datasets(bars=bars)}
    st.vega_lite_chart(spec=spec, key=f"epochs-{phase}", width="stretch")
