"""Every run with its state, and several of them overlaid."""

from __future__ import annotations

import re
from typing import get_args

import streamlit as st

from stepwatch.report.plots import Plot, plot
from stepwatch.report.readings import Readings
from stepwatch.schema.summaries import State, Verdict, Window
from stepwatch.transport.client import Client
from stepwatch_dashboard import address, curves, markup, zoom
from stepwatch_dashboard.axis import StepAxis
from stepwatch_dashboard.curves import Line
from stepwatch_dashboard.live import live
from stepwatch_dashboard.views.run_curves import TITLES
from stepwatch_dashboard.views.scope import MOST_CHARTS

PAGE_LENGTH = 30
SPARKLINE_POINTS = 80
STATES = get_args(State)


@live
def page(client: Client) -> None:
    verdicts = client.verdicts()[::-1]
    if notice := client.damage_notice():
        markup.notice(notice)
    if not verdicts:
        markup.show("runs.html", "welcome")
        return
    names = {verdict.run.id: f"{verdict.run.id[:6]} {verdict.run.name}" for verdict in verdicts}
    searching, filtering, comparing = st.columns([3, 2, 6])
    hint = "Name, id, state, project, owner, host or finding"
    words = searching.text_input("Search", placeholder=hint, **address.text("search")).casefold().split()
    states = filtering.multiselect("State", placeholder="Any", **address.some_of("state", STATES))
    # Straight in a column, the chosen runs would scroll out of sight and not wrap.
    compared = comparing.container().multiselect(
        "Compare",
        format_func=names.__getitem__,
        placeholder="Choose runs to overlay",
        **address.some_of("compare", list(names), len(curves.COLOURS)),
    )
    with st.container():
        if compared:
            last = max(verdict.run.step for verdict in verdicts if verdict.run.id in compared)
            _compare(client, {run: names[run] for run in compared}, last)
    found = [v for v in verdicts if (not states or v.state in states) and all(word in _text(v) for word in words)]
    shown = found[: _rows()]
    markup.show("runs.html", "table", [(v, _sparkline(client, v.run.id, v.run.step)) for v in shown])
    if len(shown) < len(found):
        st.button(f"Show more ({len(found) - len(shown):,} older)", key="more", on_click=_list_more)


def _text(verdict: Verdict) -> str:
    run, finding = verdict.run, verdict.finding
    texts = [run.name, run.id, run.host, run.project, run.owner, run.status, verdict.label]
    texts += [finding.rule, finding.summary] if finding else []
    return " ".join(filter(None, texts)).casefold()


def _rows() -> int:
    rows = st.query_params.get("rows", "")
    return int(rows) if re.fullmatch("[1-9][0-9]{0,8}", rows) else PAGE_LENGTH


def _list_more() -> None:
    st.query_params["rows"] = str(_rows() + PAGE_LENGTH)


@st.cache_resource(max_entries=1000, show_spinner=False)
def _sparkline(_client: Client, run: str, step: int) -> Plot | None:
    return plot(_client.series(run, "curves", Window(most=SPARKLINE_POINTS)), "loss", 0, step + step // 50)


def _compare(client: Client, names: dict[str, str], last_step: int) -> None:
    with st.container(horizontal=True, vertical_alignment="center", gap="medium"):
        look = curves.look_controls()
        zoom.control()
    first, last = zoom.current() or (0, max(last_step, 1))
    window = Window(first=first, last=last, most=curves.POINTS)
    found = {label: Readings(client, run, "curves", window) for run, label in names.items()}
    charts = {title: [Line(label, s, name) for label, s in found.items()] for name, title in TITLES.items()}
    metrics = {label: Readings(client, run, "metrics", window) for run, label in names.items()}
    for name in list(dict.fromkeys(name for read in metrics.values() for name in read.series.names))[:MOST_CHARTS]:
        charts[f"Metric {name}"] = [Line(label, read, name) for label, read in metrics.items()]
    curves.draw_all(charts, StepAxis(first, last), look)
