"""Where growth began, layer by step, and how much room each layer has left in its dtype."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import streamlit as st

from stepwatch.schema.summaries import Series, Spread, Stretch, Topic, Window
from stepwatch.text.explanation import number, rounded
from stepwatch_dashboard import address, markup, zoom
from stepwatch_dashboard.axis import BAD, TIP, Rows, StepAxis, X, layer, quantity, steps_text
from stepwatch_dashboard.views.scope import Scope

COLUMNS, MOST_ROWS, HEADROOM_ROWS = 48, 50, 12
NOTABLE_GROWTH = 10
OUTPUT = "(model output)"
LARGEST = {"float16": 65504, "bfloat16": 3.39e38, "float32": 3.4e38, "float64": 1.79e308}
_MEASURES: tuple[Topic, ...] = ("activations", "gradients", "weights")
_GROWTH = quantity(
    "growth",
    scale={
        "type": "log",
        "domain": [0.01, 1, 10, 1000],
        "range": ["#3b82f6", "#8b93a133", "#f5b942", "#c2410c"],
        "interpolate": "rgb",
        "clamp": True,
    },
    legend={
        "title": "times its usual size",
        "orient": "bottom",
        "titleOrient": "left",
        "format": "~g",
        "values": [0.01, 1, 10, 1000],
    },
)


class Headroom(NamedTuple):
    layer: str
    dtype: str
    peak: float
    factor: float
    """How many times larger it could get; 0 once it has overflowed."""

    @property
    def percent_used(self) -> float:
        """Of the dtype's exponent range above 1."""
        return 100 * math.log(max(self.peak, 1)) / math.log(LARGEST[self.dtype]) if self.factor else 100


def show(scope: Scope) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        measures = address.one_of("measure", _MEASURES)
        topic = st.radio(
            "Measure", _MEASURES, format_func=str.capitalize, horizontal=True, label_visibility="collapsed", **measures
        )
        wanted = (
            st.text_input(
                "Layers",
                placeholder="Filter layers by name",
                label_visibility="collapsed",
                width=260,
                **address.text("layers"),
            )
            .strip()
            .casefold()
        )
    # The verdict, the usual sizes and the headroom come from the whole run, so that no zoom changes them.
    whole_run = Window(rank=scope.window.rank, most=COLUMNS)
    activations = _measured(scope, "activations", whole_run)
    whole = activations if topic == "activations" else _measured(scope, topic, whole_run)
    shown = _measured(scope, topic, msgspec.structs.replace(scope.window, most=COLUMNS)) if zoom.current() else whole
    usual = {name: _usual(whole, name) for name in whole.names}
    growth, room = st.columns([3, 2], gap="medium")
    with growth:
        # A live run may gain a layer between the two requests.
        if names := [name for name in shown.names if name in usual and wanted in name.casefold()]:
            _heat_map(shown, names, usual, _verdict(whole, usual), scope.axis)
        else:
            markup.notice("No such layer was recorded in these steps. Try a wider range.")
    with room:
        peaks = _headroom(activations, [name for name in activations.names if wanted in name.casefold()])
        markup.show("run.html", "headroom", sorted(peaks, key=lambda room: room.factor)[:HEADROOM_ROWS])


def _measured(scope: Scope, topic: Topic, window: Window) -> Series:
    layers = scope.client.series(scope.run, topic, window)
    if topic != "activations":
        return layers
    # The model's own forward can do more than its last layer did. Unlike the layers, it is read on every step.
    curves = scope.client.series(scope.run, "curves", window)
    outputs = [Stretch(s.first, s.last, {OUTPUT: s.values["output"]}) for s in curves.stretches if "output" in s.values]
    return Series(layers.width, layers.stretches + outputs)


def _growth(spread: Spread, usual: float) -> float:
    return math.inf if spread.nan or spread.inf else spread.magnitude / usual


def _verdict(series: Series, usual: dict[str, float]) -> str:
    grown = [
        (stretch.last, name, growth)
        for stretch in sorted(series.stretches, key=lambda stretch: stretch.last)
        for name, spread in stretch.values.items()
        if (growth := _growth(spread, usual[name])) >= NOTABLE_GROWTH
    ]
    if not grown:
        return "no layer has grown tenfold"
    step, name, growth = grown[0]
    if name == OUTPUT and math.isfinite(growth):
        # The output is read on every step, so it shows a layer's growth before that layer's next sample can.
        sampled = min((s.last for s in series.stretches if s.last > step and OUTPUT not in s.values), default=None)
        causes = (found for found in grown if found[0] == sampled and found[1] != OUTPUT and math.isfinite(found[2]))
        step, name, growth = next(causes, grown[0])
    which = "the model's output" if name == OUTPUT else f"layer {name}"
    return f"{which} was the first to {'hold NaN or Inf' if math.isinf(growth) else 'grow tenfold'}, by step {step:,}"


def _usual(series: Series, name: str) -> float:
    """The median over the first half of the steps.

    Healthy layers grow a good deal in their first steps, where readings are dense. So each counts for the steps that
    have passed since the one before.
    """
    sizes = {s.last: size for s in series.stretches if name in s.values and (size := s.values[name].magnitude)}
    if not sizes:
        return 1
    steps = [step for step in sizes if step <= (min(sizes) + max(sizes)) / 2]
    weighted = sorted((sizes[step], step - before) for before, step in itertools.pairwise([steps[0] - 1, *steps]))
    totals = [*itertools.accumulate(weight for _, weight in weighted)]
    return weighted[bisect.bisect_left(totals, totals[-1] / 2)][0]


def _readings(series: Series, name: str) -> list[Spread]:
    return [stretch.values[name] for stretch in series.stretches if name in stretch.values]


def _rows(names: list[str]) -> dict[str, list[str]]:
    layers = [name for name in names if name != OUTPUT]
    per_row = math.ceil(len(layers) / MOST_ROWS) or 1
    groups = [layers[start : start + per_row] for start in range(0, len(layers), per_row)]
    rows = {group[0] + (f" +{len(group) - 1}" if len(group) > 1 else ""): group for group in groups}
    return rows | ({OUTPUT: [OUTPUT]} if OUTPUT in names else {})


def _spans(stretches: list[Stretch], axis: StepAxis) -> Iterator[dict[str, float]]:
    """A sample stands for the steps up to the next one. The last reaches no further than the one before it did."""
    starts = [stretch.first for stretch in stretches]
    least = (axis.last - axis.first) / 100
    end = max(stretches[-1].last + 1, starts[-1] + max(least, starts[-1] - starts[-2:][0]))
    for start, stop in itertools.pairwise([*starts, end]):
        # A sample of the last step would otherwise have no width.
        yield {"x": axis.clamp(min(start, axis.last - least)), "x2": axis.clamp(stop)}


def _heat_map(series: Series, names: list[str], usual: dict[str, float], verdict: str, axis: StepAxis) -> None:
    rows = _rows(names)
    cells: Rows = []
    for row, group in rows.items():
        stretches = [stretch for stretch in series.stretches if any(name in stretch.values for name in group)]
        for stretch, span in zip(stretches, _spans(stretches, axis), strict=True):
            spreads = {name: stretch.values[name] for name in group if name in stretch.values}
            growths = {name: _growth(spread, usual[name]) for name, spread in spreads.items()}
            worst = max(growths, key=growths.__getitem__)
            is_broken = math.isinf(growths[worst])
            size = f"peak {number(spreads[worst].magnitude)} ({rounded(growths[worst])} times the usual)"
            tip = f"step {steps_text(stretch.first, stretch.last)}\n{worst}: {'NaN or Inf' if is_broken else size}"
            growth = min(max(growths[worst], 1e-30), 1e30)
            cells.append(span | {"row": row, "growth": growth, "broken": is_broken, "tip": tip})
    y = {
        "field": "row",
        "type": "nominal",
        "scale": {"domain": list(rows)},
        "axis": {
            "title": None,
            "labelLimit": 220,
            "minExtent": 90,
            "labelFontSize": 11,
            "labelOverlap": False,
            "labelFlush": False,
        },
    }
    layers = [
        layer("cells", {"type": "rect"}, x=X, x2={"field": "x2"}, y=y, color=_GROWTH, tooltip=TIP),
        layer("broken", {"type": "rect", "fill": BAD}, x=X, x2={"field": "x2"}, y=y, tooltip=TIP),
        layer("broken", {"type": "text", "text": "◆", "fill": "white", "align": "left", "fontSize": 9}, x=X, y=y),
    ]
    broken = [cell for cell in cells if cell["broken"]]
    markup.title("Growth", verdict, "◆ NaN or Inf" if broken else "")
    axis.draw("layers", layers, 110 + len(rows) * (26 if len(rows) < 16 else 15), cells=cells, broken=broken)
    remark = "Layers are recorded only on some steps. Each colour lasts until the next reading."
    if (per_row := max(map(len, rows.values()))) > 1:
        remark += f" Each row shows the worst of {per_row} neighbouring layers; filter by name to see them apart."
    markup.title("", remark)


def _headroom(series: Series, names: list[str]) -> list[Headroom]:
    found = []
    for name in names:
        readings = _readings(series, name)
        if (dtype := readings[-1].dtype) and dtype in LARGEST:
            peak = max(spread.magnitude for spread in readings)
            # A NaN says nothing of size: one from anywhere soon fills every layer.
            has_overflowed = any(spread.inf for spread in readings)
            found.append(Headroom(name, dtype, peak, 0 if has_overflowed else LARGEST[dtype] / max(peak, 1e-300)))
    return found
