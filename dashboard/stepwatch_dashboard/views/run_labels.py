"""The label histogram over time, and this epoch's beside the first one's."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import streamlit as st
from msgspec.structs import replace

from stepwatch.report.fields import counted
from stepwatch.schema.records import Phase, RunSummary
from stepwatch.schema.summaries import Histogram, LabelHistory
from stepwatch_dashboard import address, curves, label_bins, markup
from stepwatch_dashboard.axis import (
    BAD,
    BLUE,
    GREY,
    TIP,
    Y_AXIS,
    Rows,
    Spec,
    StepAxis,
    X,
    datasets,
    layer,
    quantity,
    steps_text,
)
from stepwatch_dashboard.label_bins import Bins
from stepwatch_dashboard.views.scope import Scope

COLUMNS, HEAT_MAP_ROWS, BARS, OPENED_BARS = 64, 40, 24, 20
MOST_NAMED = 5
HEIGHT = 340
AXIS_LETTERS = 80
OUT_OF_RANGE = "✕ out of range"
_TITLES: dict[Phase, str] = {"train": "Training labels", "eval": "Validation labels"}
_PERCENT = ".3~%"
# Fading into the page, light or dark, so that a rare label looks like an absent one and not like its opposite.
_SHARES = {"type": "sqrt", "range": [f"{BLUE}20", BLUE], "interpolate": "rgb", "zero": True}
_STRAYS = layer("broken", {"type": "rule", "stroke": BAD, "strokeWidth": 4}, x=X, tooltip=TIP)


def show(scope: Scope) -> None:
    histories = {
        phase: history
        for phase in _TITLES
        if (history := scope.client.labels(scope.run, replace(scope.window, phase=phase, most=COLUMNS))).stretches
    }
    if not histories:
        markup.notice("No labels were recognised in these steps.")
        return
    opened = _choose_classes(
        [h for history in histories.values() for h in (*history.stretches, *history.epochs.values())]
    )
    for phase, history in histories.items():
        over_time, by_epoch = st.columns(2, gap="medium")
        with over_time:
            _heat_map(_TITLES[phase], history, opened, scope.axis)
        with by_epoch:
            _bars(phase, history.epochs, opened, scope.detail.verdict.run)


def _choose_classes(histograms: Sequence[Histogram]) -> range | None:
    """Of more classes than there are bars, few enough to have a bar each."""
    bins = Bins.fitting(histograms)
    if bins.kind == "regression" or (bins.high - bins.low) / bins.width <= BARS:
        return None
    groups = dataclasses.replace(bins, width=OPENED_BARS * bins.width)
    positions = sorted({position for histogram in histograms for position in groups.counts(histogram)})
    ranges = [range(*map(round, groups.edges(position))) for position in positions]
    choices = {"all": None} | {f"{classes[0]}-{classes[-1]}": classes for classes in ranges}
    chosen = st.selectbox(
        "Classes",
        list(choices),
        format_func=lambda key: "All classes" if key == "all" else f"Classes {key.replace('-', ' to ')}",
        label_visibility="collapsed",
        width=220,
        **address.one_of("classes", list(choices)),
    )
    return choices[chosen]


def _heat_map(title: str, history: LabelHistory, opened: range | None, axis: StepAxis) -> None:
    stretches = history.stretches
    bins = Bins.fitting(stretches, HEAT_MAP_ROWS, opened)
    kind = bins.kind
    # A class's row is centred on its number.
    shift = 0 if kind == "regression" else 0.5
    cells: Rows = []
    strays: Rows = []
    for before, histogram in zip([None, *stretches], stretches, strict=False):
        steps, total = f"step {steps_text(histogram.first, histogram.last)}", label_bins.total(histogram)
        span = {
            "x": axis.clamp(before.last if before else histogram.first - history.width),
            "x2": axis.clamp(histogram.last),
        }
        for position, count in bins.counts(histogram).items():
            tip = f"{steps}\nlabel {bins.name(position)}: {count / total:.1%}"
            low, high = bins.edges(position)
            cells.append(span | {"y": low - shift, "y2": high - shift, "share": count / total, "tip": tip})
        if histogram.out_of_range:
            tip = f"{steps}\n{histogram.out_of_range:,} out of range"
            strays.append({"x": axis.clamp(histogram.last), "shape": "diamond", "tip": tip})
    ticks = Y_AXIS | {"grid": False, "tickCount": 10} | ({} if kind == "regression" else {"tickMinStep": 1})
    legend: Spec = {"title": "share of the labels", "format": ".2~p", "orient": "bottom", "titleOrient": "left"}
    legend["tickCount"] = 2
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


def _bars(phase: str, epochs: dict[int, Histogram], opened: range | None, run: RunSummary) -> None:
    if not epochs:
        markup.notice("This run has no epochs to compare.")
        return
    histograms = list(epochs.values())
    finest, bins = Bins.fitting(histograms), Bins.fitting(histograms, BARS, opened)
    # Class by class, since a bar of several hides the loss of one.
    changed = label_bins.changes(epochs[min(epochs)], epochs[max(epochs)], finest)
    marks = {math.floor(position * finest.width / bins.width): change for position, change in changed.items()}
    positions = sorted({position for histogram in histograms for position in bins.counts(histogram)})
    bars: Rows = []
    for epoch, histogram in epochs.items():
        in_bins = bins.counts(histogram)
        counts = {bins.name(position): in_bins.get(position, 0) for position in positions}
        remarks = {bins.name(position): marks.get(position, "") for position in positions if epoch == max(epochs)}
        remarks[OUT_OF_RANGE] = counted(histogram.out_of_range, "label") if histogram.out_of_range else ""
        if any(other.ignored for other in histograms):
            counts["ignored"] = histogram.ignored
        if any(other.out_of_range for other in histograms):
            counts[OUT_OF_RANGE] = histogram.out_of_range
        for name, count in counts.items():
            share, stray = count / label_bins.total(histogram), remarks.get(name, "")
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
        "y": quantity("share", axis=Y_AXIS | {"format": _PERCENT}),
    }
    colours = {"domain": names, "range": [GREY, BLUE][-len(names) :]}
    colour = {"field": "epoch", "scale": colours, "legend": {"title": None, "orient": "bottom"}}
    count_mark = {"type": "text", "angle": 270, "align": "left", "dx": 4, "fill": BAD, "fontWeight": "bold"}
    layers = [
        layer("bars", {"type": "bar"}, color=colour, tooltip=TIP, **place),
        # Upright and above the bars, where neither a bar nor the next mark covers it.
        layer("bars", count_mark, text={"field": "stray"}, **place | {"y": {"value": 0}}),
    ]
    is_over = run.status == "finished" or max(epochs) != run.epoch
    markup.title(" against ".join(reversed(names)).capitalize(), "share of the labels", _gone(changed, finest, is_over))
    spec = {"height": HEIGHT, "layer": layers, "datasets": datasets(bars=bars)}
    st.vega_lite_chart(spec=spec, key=f"epochs-{phase}", width="stretch")


def _gone(changed: dict[int, str], bins: Bins, is_epoch_over: bool) -> str:
    names = [bins.name(position) for position in sorted(changed) if changed[position] == "gone"]
    if not names:
        return ""
    more = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
    return f"{'gone' if is_epoch_over else 'gone so far'}: {', '.join(names[:MOST_NAMED])}{more}"
