"""GPU and host memory, with the limit and the forecast."""

from __future__ import annotations

import dataclasses

from stepwatch.records import Incident
from stepwatch.summaries import Series
from stepwatch_dashboard import curves, markup
from stepwatch_dashboard.axis import BLUE, TIP, Rows, X, layer, quantity
from stepwatch_dashboard.curves import Line
from stepwatch_dashboard.views.scope import Scope

GB = 1e9
_DEVICES = {
    "GPU": {"gpu_allocated": "allocated", "gpu_reserved": "reserved", "gpu_peak": "peak", "gpu_limit": "limit"},
    "Host": {"host": "in use", "host_limit": "limit"},
}
_FORECAST = layer(
    "extra",
    {"type": "line", "stroke": BLUE, "strokeDash": [2, 3], "strokeWidth": 2, "clip": True},
    x=X,
    y=quantity("mean"),
    detail={"field": "tip"},
    tooltip=TIP,
)


def show(scope: Scope) -> None:
    series, axis = scope.series("memory"), scope.axis
    devices = {device: names for device, names in _DEVICES.items() if set(names) & set(series.names)}
    if not devices:
        markup.notice("No memory readings were recorded in these steps.")
        return
    warnings = [i for i in axis.incidents if "memory" in i.rule and i.steps_left and i.resolved_at is None]
    warnings = [i for i in warnings if i.rank == scope.window.rank and axis.first <= i.step <= axis.last]
    forecasts = {
        device: [row for i in warnings if _device_of(i, list(devices)) == device for row in _forecast(i, series, names)]
        for device, names in ((device, list(names)) for device, names in devices.items())
    }
    axis = dataclasses.replace(axis, last=max([axis.last, *(row["x"] for rows in forecasts.values() for row in rows)]))
    for (device, names), cell in zip(devices.items(), curves.grid(len(devices)), strict=False):
        with cell:
            lines = [Line(label, series, name, GB) for name, label in names.items()]
            curves.draw(
                f"{device} memory, GB",
                lines,
                axis,
                dataclasses.replace(scope.look, from_zero=True),
                (_FORECAST, forecasts[device]),
            )
            if ends := [row["x"] for row in forecasts[device][1::2]]:
                markup.title("", f"Dotted: the limit may be reached between steps {min(ends):,} and {max(ends):,}.")


def _device_of(warning: Incident, devices: list[str]) -> str:
    return "GPU" if "GPU" in devices and "host" not in warning.summary.casefold() else "Host"


def _forecast(warning: Incident, series: Series, names: list[str]) -> Rows:
    """Two lines from the reading at the warning to the limit: the soonest and the latest that it may be reached."""
    used, limit = names[0], names[-1]
    known = [s.values for s in series.stretches if s.first <= warning.step and {used, limit} <= s.values.keys()]
    if not known or warning.steps_left is None:
        return []
    rows: Rows = []
    for when, steps in zip(("at the soonest", "at the latest"), warning.steps_left, strict=True):
        tip = f"{when}, the limit is reached at step {warning.step + steps:,}"
        rows.append({"x": warning.step, "mean": known[-1][used].max / GB, "tip": tip})
        rows.append({"x": warning.step + steps, "mean": known[-1][limit].max / GB, "tip": tip})
    return rows
