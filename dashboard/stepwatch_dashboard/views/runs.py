"""Every run with its state and the settings that set it apart."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import get_args

import streamlit as st

from stepwatch.client import Client
from stepwatch.report.plots import Plot, plot
from stepwatch.schema.summaries import State, Verdict, Window
from stepwatch.text import differences
from stepwatch_dashboard import address, curves, markup, run_order
from stepwatch_dashboard.live import live
from stepwatch_dashboard.views import compare

PAGE_LENGTH = 30
SPARKLINE_POINTS = 80
RUNS_SEARCHED_FOR_SETTINGS = 100
MOST_SETTINGS_OFFERED = 60


@live
def page(client: Client) -> None:
    verdicts = client.verdicts()[::-1]
    if notice := client.damage_notice():
        markup.notice(notice)
    if not verdicts:
        markup.show("runs.html", "welcome")
        return
    runs = {verdict.run.id: verdict.run for verdict in verdicts}
    names = {run.id: f"{run.id[:6]} {run.name}" for run in runs.values()}
    names |= compare.names_of([*runs.values()][:RUNS_SEARCHED_FOR_SETTINGS])
    with st.container(key="finding", horizontal=True, vertical_alignment="bottom"):
        hint = "Name, state, owner, incident, or a setting: lr=0.01"
        words = st.text_input("Search", placeholder=hint, **address.text("search")).casefold().split()
        states = st.multiselect("State", placeholder="Any", width=220, **address.some_of("state", get_args(State)))
        group, order, descending = _choose_order(verdicts)
    # Straight in a column, the chosen runs would scroll out of sight and not wrap.
    compared = st.container().multiselect(
        "Compare",
        format_func=names.__getitem__,
        placeholder="Choose runs to compare",
        **address.some_of("compare", list(names), len(curves.COLOURS)),
    )
    with st.container():
        if compared:
            compare.show(client, [runs[run] for run in compared])
    found = [v for v in verdicts if (not states or v.state in states) and run_order.matches(v, words)]
    shown = run_order.arranged(found, order, descending, group)[: _rows()]
    varied = differences.telling_apart([verdict.run for _, verdict in shown])
    sorted_by = [order] if order not in run_order.ORDERS else []
    rows = [
        (
            heading,
            verdict,
            differences.pairs(verdict.run.config, dict.fromkeys([*sorted_by, *varied[verdict.run.id]])),
            _sparkline(client, verdict.run.id, verdict.run.step),
        )
        for heading, verdict in shown
    ]
    markup.show("runs.html", "table", rows)
    if len(shown) < len(found):
        st.button(f"Show more ({len(found) - len(shown):,} left)", key="more", on_click=_list_more)


def _choose_order(verdicts: Sequence[Verdict]) -> tuple[str, str, bool]:
    configs = [verdict.run.config for verdict in verdicts]
    settings = differences.differing(configs[:RUNS_SEARCHED_FOR_SETTINGS])[:MOST_SETTINGS_OFFERED]
    # An address may name any setting.
    wanted = [st.query_params.get(parameter, "") for parameter in ("group", "sort")]
    settings += [name for name in wanted if any(name in config for config in configs)]
    groups, orders = ([*dict.fromkeys([*usual, *settings])] for usual in (run_order.GROUPS, run_order.ORDERS))
    return (
        st.selectbox("Group by", groups, width=170, **address.one_of("group", groups)),
        st.selectbox("Sort by", orders, width=170, **address.one_of("sort", orders)),
        st.toggle("Reverse", **address.switch("reverse")),
    )


def _rows() -> int:
    rows = st.query_params.get("rows", "")
    return int(rows) if re.fullmatch("[1-9][0-9]{0,8}", rows) else PAGE_LENGTH


def _list_more() -> None:
    st.query_params["rows"] = str(_rows() + PAGE_LENGTH)


@st.cache_resource(max_entries=1000, show_spinner=False)
def _sparkline(_client: Client, run: str, step: int) -> Plot | None:
    return plot(_client.series(run, "curves", Window(most=SPARKLINE_POINTS)), "loss", 0, step + step // 50)
