"""The tab with a run's settings, and with its trials if it has several."""

from __future__ import annotations

import streamlit as st

from stepwatch.client import Client
from stepwatch.report.final_values import final_values
from stepwatch.schema.summaries import Trial
from stepwatch.text import differences
from stepwatch_dashboard import markup
from stepwatch_dashboard.views.scope import Scope

MOST_TRIALS = 50
MOST_COLUMNS = 8


def show(scope: Scope) -> None:
    run = scope.detail.verdict.run
    if run.trials > 1:
        trials = scope.client.trials(run.id)
        names = differences.distinguishing([trial.config for trial in trials])[:MOST_COLUMNS]
        rows = [(t, _final_values(scope.client, t, run.id, t.number, t.last_step)) for t in trials[-MOST_TRIALS:]]
        values = [*dict.fromkeys(name for _, final in rows for name in final)][:MOST_COLUMNS]
        markup.show("settings.html", "trials", run, rows, values, names)
    groups: dict[str, list[str]] = {}
    for name in sorted(run.config, key=differences.rank):
        groups.setdefault(name.partition(".")[0], []).append(name)
    markup.show("settings.html", "listing", run, groups)


@st.cache_resource(max_entries=1000, ttl=60, show_spinner=False)
def _final_values(_client: Client, _trial: Trial, run: str, number: int, last_step: int) -> dict[str, float]:
    return final_values(_client, run, _trial)
