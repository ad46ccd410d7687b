"""A finding in the forms that experiment loggers take."""

from __future__ import annotations

import textwrap
from typing import Any

from stepwatch.schema.records import Incident
from stepwatch.text.explanation import explain

TAG = "stepwatch"


def as_scalars(incident: Incident) -> dict[str, float]:
    return {f"{TAG}/{incident.rule}": 1.0}


def as_markdown(incident: Incident) -> str:
    """Indented as code, so that names and messages stay text."""
    return textwrap.indent(explain(incident), "    ")


def write_text(writer: Any, incident: Incident, step: int) -> None:
    """If `writer` is TensorBoard's."""
    if type(writer).__name__ == "SummaryWriter":
        writer.add_text(f"{TAG}/findings", as_markdown(incident), step)
        writer.flush()
