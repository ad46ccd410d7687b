"""The script that Streamlit runs for every visit."""

from pathlib import Path

import streamlit as st

from stepwatch_dashboard import markup
from stepwatch_dashboard.views import incident, run, runs

st.set_page_config(page_title="stepwatch", page_icon=Path(__file__).with_name("icon.svg"), layout="wide")
pages = [
    st.Page(runs.page, title="Runs · stepwatch", default=True),
    st.Page(run.page, title="Run · stepwatch", url_path="run"),
    st.Page(incident.page, title="Incident · stepwatch", url_path="incident"),
]
page = st.navigation(pages, position="hidden")
markup.begin_page()
page.run()
