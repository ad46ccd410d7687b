"""The button that stops a live run. It asks first."""

from __future__ import annotations

import streamlit as st

from stepwatch.client import Client
from stepwatch.schema.records import Run


def show(client: Client, run: Run) -> None:
    if run.status != "running":
        return
    asked = f"asked to stop {run.id} {run.attempt}"
    if st.session_state.get(asked):
        st.caption("It will stop before its next update.", width="content")
        return
    with st.popover("Stop run"):
        st.text("Stop this run before its next update?\nWhat its script has not saved will be lost.")
        if st.button("Yes, stop it", type="primary"):
            client.stop_run(run.id)
            st.session_state[asked] = True
            st.rerun()
