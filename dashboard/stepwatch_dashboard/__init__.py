"""The dashboard: Streamlit pages over the daemon's API."""
