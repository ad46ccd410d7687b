"""What every tab of a run is given."""

from __future__ import annotations

from dataclasses import dataclass

import msgspec
import streamlit as st

from stepwatch.client import Client
from stepwatch.report.readings import Readings
from stepwatch.schema.summaries import RunDetail, Topic, Window
from stepwatch_dashboard import address
from stepwatch_dashboard.axis import StepAxis
from stepwatch_dashboard.curves import Look

MOST_CHARTS = 8


@dataclass(frozen=True)
class Scope:
    client: Client
    detail: RunDetail
    window: Window
    axis: StepAxis
    look: Look

    @property
    def run(self) -> str:
        return self.detail.verdict.run.id

    def read(self, topic: Topic, **changes: object) -> Readings:
        return Readings(self.client, self.run, topic, msgspec.structs.replace(self.window, **changes))


def choose(noun: str, names: list[str]) -> list[str]:
    """All of a few names; of many, those that the user picks, or else the first ones."""
    if len(names) <= MOST_CHARTS:
        return names
    hint = f"Showing the first {MOST_CHARTS} of {len(names):,}; choose others"
    return st.multiselect(noun, placeholder=hint, **address.some_of(noun.lower(), names)) or names[:MOST_CHARTS]
