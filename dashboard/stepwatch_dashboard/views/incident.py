"""One incident: what happened, where, what to do, and the batch."""

from __future__ import annotations

import functools
import io
import zipfile

import streamlit as st

from stepwatch.client import Client, pick
from stepwatch.explanation import size_text
from stepwatch.report import story
from stepwatch.report.batch import BatchView
from stepwatch.report.html import as_html
from stepwatch.summaries import IncidentDetail
from stepwatch_dashboard import markup
from stepwatch_dashboard.live import live


@live
def page(client: Client) -> None:
    detail = client.incident(pick(client.incidents(), st.query_params.get("id", "last"), "incident").id)
    incident = detail.incident
    if st.query_params.get("id") != incident.id:
        st.query_params["id"] = incident.id
    markup.show("incident.html", "heading", detail, True)
    lead_up = story.lead_up(client, detail)
    actions = st.container(horizontal=True, vertical_alignment="center")
    markup.show("incident.html", "story", detail, lead_up, True)
    batch = _batch(client, detail, incident.id, detail.snapshot_files)
    markup.show("batch.html", "section", batch)
    markup.show("incident.html", "handling", detail)
    with actions:
        short, files = incident.id[:8], detail.snapshot_files
        st.code(f"stepwatch {'replay' if files else 'show'} {short}", language=None, width=300)
        st.space("stretch")
        if files:
            label, archive = (
                f"Download snapshot ({size_text(sum(files.values()))})",
                functools.partial(_zip, client, detail),
            )
            st.download_button(
                label, archive, f"snapshot-{short}.zip", "application/zip", "snapshot", on_click="ignore"
            )
        report = functools.partial(as_html, detail, lead_up, batch)
        st.download_button(
            "Download report", report, f"incident-{short}.html", "text/html", "report", on_click="ignore"
        )
        seen = detail.acknowledged_at is not None
        if st.button("Withdraw acknowledgement" if seen else "Acknowledge", type="secondary" if seen else "primary"):
            client.acknowledge(incident.id, not seen)
            st.rerun()


@st.cache_resource(max_entries=16, show_spinner="Reading the batch")
def _batch(_client: Client, _detail: IncidentDetail, incident: str, files: dict[str, int]) -> BatchView | str:
    """Streamlit's cache goes by the arguments without an underscore."""
    return story.saved_batch(_client, _detail)


def _zip(client: Client, detail: IncidentDetail) -> bytes:
    file, incident = io.BytesIO(), detail.incident.id
    with zipfile.ZipFile(file, "w") as archive:
        for name in detail.snapshot_files:
            archive.writestr(f"{incident}/{name}", client.snapshot_file(incident, name))
    return file.getvalue()
