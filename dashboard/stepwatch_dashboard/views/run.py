"""One run: the verdict first, then a tab for each kind of evidence."""

from __future__ import annotations

from collections.abc import Callable

import streamlit as st

from stepwatch.client import Client
from stepwatch.schema.summaries import RunDetail, Window
from stepwatch_dashboard import address, curves, lookup, markup, zoom
from stepwatch_dashboard.axis import StepAxis
from stepwatch_dashboard.live import live
from stepwatch_dashboard.views import run_curves, run_labels, run_layers, run_memory, run_settings, stop_button
from stepwatch_dashboard.views.scope import Scope

_TABS: dict[str, Callable[[Scope], None]] = {
    "Curves": run_curves.show_curves,
    "Inputs": run_curves.show_inputs,
    "Labels": run_labels.show,
    "Layers": run_layers.show,
    "Memory": run_memory.show,
    "Ranks": run_curves.show_ranks,
    "Machine": lambda scope: markup.show("machine.html", "hosts", scope.detail),
    "Settings": run_settings.show,
}


@live
def page(client: Client) -> None:
    detail = lookup.run(client, st.query_params.get("id", "last"))
    # So that `last`, or a prefix, goes on meaning this run when another one starts.
    if st.query_params.get("id") != detail.verdict.run.id:
        st.query_params["id"] = detail.verdict.run.id
    markup.name_window(f"{detail.verdict.run.name}: {detail.verdict.label}")
    markup.show("run.html", "verdict", detail)
    if not detail.ranks:
        markup.notice("No training step has been recorded.")
        markup.show("machine.html", "hosts", detail)
        return
    run = detail.verdict.run
    is_empty = {"Ranks": len(detail.ranks) == 1, "Machine": not detail.processes, "Settings": not run.config}
    names = [name for name in _TABS if not is_empty.get(name)]
    with st.container(horizontal=True, horizontal_alignment="distribute", vertical_alignment="center"):
        tab = _choose_tab(names)
        with st.container(key="controls", horizontal=True, vertical_alignment="center", width="content"):
            rank = _choose_rank(detail, disabled=tab in ("Ranks", "Machine", "Settings"))
            look = curves.look_controls(disabled=tab in ("Labels", "Layers", "Machine", "Settings"))
            if tab not in ("Machine", "Settings"):
                zoom.control()
            stop_button.show(client, detail.verdict.run)
    reached = max([1, detail.verdict.run.step, *(incident.step for incident in detail.incidents)])
    first, last = zoom.current() or (0, reached)
    axis = StepAxis(first, last, detail.epochs, detail.incidents, _trial_starts(client, run.id, run.trials))
    _TABS[tab](Scope(client, detail, Window(rank=rank, first=first, last=last, most=curves.POINTS), axis, look))


@st.cache_resource(max_entries=64, show_spinner=False)
def _trial_starts(_client: Client, run: str, trials: int) -> list[int]:
    return [trial.first_step for trial in _client.trials(run)] if trials > 1 else []


def _choose_tab(names: list[str]) -> str:
    tabs = address.segment_of("tab", [name.lower() for name in names])
    tab = st.segmented_control("View", format_func=str.capitalize, required=True, label_visibility="collapsed", **tabs)
    return str(tab).capitalize()


def _choose_rank(detail: RunDetail, disabled: bool) -> int:
    ranks = [rank.rank for rank in detail.ranks]
    if len(ranks) == 1:
        return ranks[0]
    choice = address.one_of("rank", ranks)
    return st.selectbox(
        "Rank",
        ranks,
        format_func="rank {}".format,
        label_visibility="collapsed",
        width=110,
        disabled=disabled,
        **choice,
    )
