"""Streamlit's command line, after the slow imports that the first visitor would otherwise wait for."""

import importlib

from streamlit.web.cli import main

if __name__ == "__main__":
    for module in ("pandas", "pyarrow", "stepwatch.report.html"):
        importlib.import_module(module)
    main(prog_name="streamlit")
