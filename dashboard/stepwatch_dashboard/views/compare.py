"""Several runs side by side: their curves, final values, settings and source."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec
import streamlit as st

from stepwatch.client import Client
from stepwatch.report.final_values import final_values
from stepwatch.report.readings import Readings
from stepwatch.schema.records import RunSummary
from stepwatch.schema.summaries import Difference, Topic, Window
from stepwatch.text import differences
from stepwatch_dashboard import curves, markup, zoom
from stepwatch_dashboard.axis import StepAxis
from stepwatch_dashboard.curves import Line
from stepwatch_dashboard.views.run_curves import TITLES
from stepwatch_dashboard.views.scope import MOST_CHARTS

SETTINGS_IN_A_NAME = 2


def show(client: Client, runs: Sequence[RunSummary]) -> None:
    finals = [_final_values(client, run.id, run.step, run.status) for run in runs]
    settings = differences.differing([run.config for run in runs])
    values = [*dict.fromkeys(name for final in finals for name in final)]
    markup.show("settings.html", "side_by_side", [*zip(runs, finals, curves.COLOURS, strict=False)], values, settings)
    with st.container(horizontal=True, vertical_alignment="center", gap="medium"):
        look = curves.look_controls()
        zoom.control()
    first, last = zoom.current() or (0, max(1, *(run.step for run in runs)))
    curves.draw_all(
        _charts(client, runs, Window(first=first, last=last, most=curves.POINTS)), StepAxis(first, last), look
    )
    for run in runs[1:]:
        progress = [(each.status, each.step.bit_length()) for each in (runs[0], run)]
        markup.show("settings.html", "difference", _difference(client, runs[0].id, run.id, progress))


def names_of(runs: Sequence[RunSummary]) -> dict[str, str]:
    """With the settings that tell apart the runs of one script."""
    varied = differences.telling_apart(runs)
    return {
        run.id: " ".join([run.id[:6], run.name, *differences.pairs(run.config, varied[run.id])[:SETTINGS_IN_A_NAME]])
        for run in runs
    }


def _charts(client: Client, runs: Sequence[RunSummary], window: Window) -> dict[str, list[Line]]:
    def read(topic: Topic, window: Window) -> dict[str, Readings]:
        return {label: Readings(client, run, topic, window) for run, label in names.items()}

    def lines(found: dict[str, Readings], name: str) -> list[Line]:
        return [Line(label, read, read.per_update(name), short_label=label.split()[0]) for label, read in found.items()]

    names, evaluation = names_of(runs), msgspec.structs.replace(window, phase="eval")
    training = read("curves", window)
    charts = {TITLES["loss"]: lines(training, "loss"), "Validation loss": lines(read("curves", evaluation), "loss")}
    for found in (read("metrics", window), read("metrics", evaluation)):
        for name in [*dict.fromkeys(name for each in found.values() for name in each.series.names)][:MOST_CHARTS]:
            charts[f"Validation metric {name}" if f"Metric {name}" in charts else f"Metric {name}"] = lines(found, name)
    return charts | {title: lines(training, name) for name, title in TITLES.items() if name != "loss"}


@st.cache_resource(max_entries=64, show_spinner=False)
def _final_values(_client: Client, run: str, step: int, status: str) -> dict[str, float]:
    return final_values(_client, run)


@st.cache_resource(max_entries=64, ttl=60, show_spinner=False)
def _difference(_client: Client, first: str, second: str, progress: object) -> Difference:
    """Streamlit's cache goes by the arguments without an underscore."""
    return _client.difference(first, second, None, None)
