"""The step axis that a page's charts share, with its epochs, incidents and zoom.

Charts are Vega-Lite specifications whose data sets have fixed names. While a specification stays the same, Streamlit
swaps the data inside the chart that is on the screen. So whatever changes with each step belongs in the data.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import streamlit as st

from stepwatch.schema.records import Incident
from stepwatch.schema.summaries import Epoch
from stepwatch.text.explanation import action_text
from stepwatch_dashboard import address, zoom

Spec = dict[str, Any]
Rows = list[dict[str, Any]]
BAD, WARN, GREY, BLUE = "#ef4444", "#d98a00", "#8b93a1", "#3b82f6"
MOST_EPOCH_MARKS = 8
ACTION_SIGNS = {"dropped": "▼", "passed over": "▼", "rolled back": "◀", "gave up": "■"}
CHOICE = "choice"
"""The name of the selection by which a click chooses the `steps` of a mark."""
# Streamlit's theme sets labels far from their axis, and pushes the outer ones off their grid lines.
Y_AXIS: Spec = {"title": None, "minExtent": 52, "tickCount": 5, "labelPadding": 6, "labelFlush": False}
_X_AXIS: Spec = {"title": None, "tickMinStep": 1, "tickCount": 6, "labelPadding": 6}


def quantity(field: str, **more: object) -> Spec:
    return {"field": field, "type": "quantitative", **more}


def layer(data: str, mark: Spec, **encoding: object) -> Spec:
    return {"data": {"name": data}, "mark": mark, "encoding": encoding}


def datasets(**tables: Rows) -> Spec:
    return {name: _table(rows) for name, rows in tables.items()}


def _table(rows: Rows) -> pa.Table:
    # All numbers as floats: the browser has no other kind, and Arrow refuses a column that mixes in huge integers.
    columns = {key: [row[key] for row in rows] for key in (rows[0] if rows else ())}
    return pa.table({key: [float(v) if type(v) is int else v for v in values] for key, values in columns.items()})


def steps_text(first: int, last: int) -> str:
    return f"{first:,}" if first == last else f"{first:,} to {last:,}"


X = quantity("x")
TIP = {"field": "tip"}


@dataclass(frozen=True)
class StepAxis:
    first: int
    last: int
    epochs: Sequence[Epoch] = ()
    incidents: Sequence[Incident] = ()
    trials: Sequence[int] = ()
    """The first step of each, if there are several."""

    def clamp(self, step: float) -> float:
        return min(max(step, self.first), self.last)

    def draw(self, name: str, layers: list[Spec], height: int, **tables: Rows) -> None:
        """Draw layers whose `x` field is the step."""
        tables |= {"ends": [{"x": self.first}, {"x": self.last}], "notes": self._notes()}
        spec = {
            "height": height,
            "padding": {"top": 2, "right": 12, "left": 0, "bottom": 0},
            # From the right: long labels on the left would push a legend off a narrow screen.
            "config": {"legend": {"layout": {"bottom": {"anchor": "end"}}, "gradientLength": 150}},
            "layer": [_ENDS, *layers, *_NOTES],
            "datasets": datasets(**tables),
        }
        key = zoom.chart_key(name)
        selections = [zoom.SELECTION, *(param["name"] for each in layers for param in each.get("params", ()))]
        on_select = functools.partial(_follow_pointer, key)
        st.vega_lite_chart(spec=spec, key=key, on_select=on_select, selection_mode=selections, width="stretch")

    def _notes(self) -> Rows:
        epochs = [epoch for epoch in self.epochs if self.first <= epoch.first_step <= self.last]
        wording = "epoch {}" if len(epochs) <= MOST_EPOCH_MARKS else "e{}"
        # A sweep's epochs are counted on through all its trials, which says little.
        if trials := [Epoch(n, step) for n, step in enumerate(self.trials, 1) if self.first <= step <= self.last]:
            epochs, wording = trials, "trial {}"
        notes: Rows = []
        for epoch in epochs:
            # Labels any closer would overlap.
            if not notes or epoch.first_step - notes[-1]["x"] >= (self.last - self.first) / (MOST_EPOCH_MARKS + 1):
                tip = f"{'trial' if trials else 'epoch'} {epoch.number} begins"
                notes.append({"x": epoch.first_step, "text": wording.format(epoch.number), "colour": GREY, "tip": tip})
        for incident in self.incidents:
            if self.first <= incident.step <= self.last:
                sign, colour = ("✕", BAD) if incident.severity == "fault" else ("▲", WARN)
                tip = f"{incident.rule} at step {incident.step:,}\n{incident.summary}"
                notes.append({"x": incident.step, "text": sign, "colour": colour, "tip": tip})
            for action in (each for each in incident.actions if self.first <= each.step <= self.last):
                tip = f"{action_text(action)}\n{incident.rule}: {incident.summary}"
                # In the place of the incident's own sign, if both are at one step.
                notes = [note for note in notes if note["x"] != action.step or note["text"] != "▲"]
                notes.append({"x": action.step, "text": ACTION_SIGNS[action.kind], "colour": WARN, "tip": tip})
        return notes


def _follow_pointer(key: str) -> None:
    if chosen := st.session_state[key]["selection"].get(CHOICE):
        first, last = chosen[0]["steps"].split("-")
        address.put("at", first if first == last else f"{first}-{last}")
        zoom.renew_charts()
    else:
        zoom.follow_drag(key)


_ENDS = layer(
    "ends",
    {"type": "rule", "opacity": 0, "aria": False},
    x=quantity("x", scale={"nice": False, "zero": False}, axis=_X_AXIS),
) | {
    # One rectangle follows the pointer. The other reaches the server, and only on release, or it would zoom mid-drag.
    "params": [
        {"name": "dragged", "select": {"type": "interval", "encodings": ["x"], "zoom": False, "translate": False}},
        {
            "name": zoom.SELECTION,
            "select": {
                "type": "interval",
                "encodings": ["x"],
                "zoom": False,
                "translate": False,
                "on": "[pointerdown, window:mouseup] > window:pointerup",
            },
        },
    ]
}
_IS_EPOCH = f"datum.colour == '{GREY}'"
_DASHED: Spec = {"type": "rule", "aria": False, "strokeDash": [4, 3], "opacity": 0.7}
_NOTES = [
    layer("notes", _DASHED | {"stroke": {"expr": "datum.colour"}}, x=X),
    layer(
        "notes",
        {
            "type": "text",
            "fill": {"expr": "datum.colour"},
            "align": {"expr": f"{_IS_EPOCH} ? 'left' : 'center'"},
            "dy": {"expr": f"{_IS_EPOCH} ? -18 : -6"},
            "fontSize": {"expr": f"{_IS_EPOCH} ? 11 : 13"},
        },
        x=X,
        y={"value": 0},
        text={"field": "text"},
        tooltip=TIP,
    ),
]
