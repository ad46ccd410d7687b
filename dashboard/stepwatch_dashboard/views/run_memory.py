"""GPU and host memory, with the limit and the forecast."""

from __future__ import annotations

import dataclasses

import streamlit as st

from stepwatch.schema.records import Incident
from stepwatch.schema.summaries import Series
from stepwatch_dashboard import curves, markup
from stepwatch_dashboard.axis import BLUE, TIP, Rows, X, layer, quantity
from stepwatch_dashboard.curves import Line
from stepwatch_dashboard.views.scope import Scope

GB = 1e9
_DEVICES = {
    "GPU": {"gpu_allocated": "allocated", "gpu_reserved": "reserved", "gpu_peak": "peak", "gpu_limit": "limit"},
    "Host": {"host": "in use", "workers": "loader workers", "host_limit": "limit"},
}
_FORECAST = layer(
    "extra",
    {"type": "line", "stroke": {"expr": "datum.colour"}, "strokeDash": [2, 3], "strokeWidth": 2, "clip": True},
    x=X,
    y=quantity("mean"),
    detail={"field": "tip"},
    tooltip=TIP,
)


def show(scope: Scope) -> None:
    readings = scope.read("memory")
    devices = {device: names for device, names in _DEVICES.items() if set(names) & set(readings.series.names)}
    if not devices:
        markup.notice("No memory readings were recorded in these steps.")
    for device, names in devices.items():
        *used, limit = (Line(label, readings, name, GB) for name, label in names.items())
        used[1:] = [line for line in used[1:] if any(s.values[line.name].max for s in line.stretches)]
        whole, close = st.columns(2, gap="medium")
        with whole:
            _against_the_limit(f"{device} memory, GB", used, limit, scope)
        with close:
            # Far below its limit, a leak would look flat.
            if any(line.stretches for line in used):
                curves.draw(f"{device} memory close up, GB", used, scope.axis, scope.look)


def _against_the_limit(title: str, used: list[Line], limit: Line, scope: Scope) -> None:
    axis = scope.axis
    forecast = [
        row
        for warning in axis.incidents
        if warning.quantity == used[0].name and warning.resolved_at is None
        if warning.rank == scope.window.rank and axis.first <= warning.step <= axis.last
        for row in _forecast(warning, limit.readings.series, used[0].name, limit.name)
    ]
    ends = [row["x"] for row in forecast[1::2]]
    if ends and max(ends) > axis.last:
        onward = {"mean": forecast[-1]["mean"], "colour": curves.COLOURS[len(used)], "tip": "the limit"}
        forecast += [onward | {"x": step} for step in (axis.last, max(ends))]
    axis = dataclasses.replace(axis, last=max([axis.last, *ends]))
    curves.draw(title, [*used, limit], axis, dataclasses.replace(scope.look, from_zero=True), (_FORECAST, forecast))
    if ends:
        markup.title("", f"Dotted: the limit may be reached between steps {min(ends):,} and {max(ends):,}.")


def _forecast(warning: Incident, series: Series, used: str, limit: str) -> Rows:
    """Two lines from the reading at the warning to the limit: the soonest and the latest that it may be reached."""
    known = [s.values for s in series.stretches if s.first <= warning.step and {used, limit} <= s.values.keys()]
    if not known or warning.steps_left is None:
        return []
    rows: Rows = []
    # The host's limit is on the process and its workers together.
    level = sum(known[-1][name].max for name in (used, "workers" if used == "host" else "") if name in known[-1])
    for when, steps in zip(("at the soonest", "at the latest"), warning.steps_left, strict=True):
        tip = f"{when}, the limit is reached at step {warning.step + steps:,}"
        rows.append({"x": warning.step, "mean": level / GB, "colour": BLUE, "tip": tip})
        rows.append({"x": warning.step + steps, "mean": known[-1][limit].max / GB, "colour": BLUE, "tip": tip})
    return rows
