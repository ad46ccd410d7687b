"""The pages, and the tabs of a run. Not named `pages`, which Streamlit would take for its own."""
