"""The dashboard's server. `stepwatch dashboard` starts it, and writes its order to stdin."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
import threading
import time
from pathlib import Path

import psutil
import streamlit as st
import uvicorn
from streamlit.web.bootstrap import load_config_options

from stepwatch import services
from stepwatch_dashboard import downloads, markup
from stepwatch_dashboard.gate import Gate
from stepwatch_dashboard.preloading import Preloading

# These outrank whatever the user has configured for Streamlit apps of their own.
_OPTIONS = {
    "server.baseUrlPath": "",
    "server.headless": True,
    "server.fileWatcherType": "none",
    "browser.gatherUsageStats": False,
    "client.toolbarMode": "minimal",
    "client.showErrorLinks": "false",
    "runner.magicEnabled": False,
    "theme.light.primaryColor": "#2563eb",
    "theme.dark.primaryColor": "#3b82f6",
    "global.developmentMode": False,
}


def serve(host: str, port: int, token: str, url: str, names: list[str], parent: int) -> None:
    listener = services.listen(port, host)
    # Until it hears this, whatever answers on that port may be someone else's.
    print("listening", flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    threading.Thread(target=_end_with, args=(psutil.Process(parent),), daemon=True).start()
    load_config_options(_OPTIONS)
    # The first visitor would otherwise wait for these.
    for module in ("run", "runs", "incident"):
        importlib.import_module(f"stepwatch_dashboard.views.{module}")
    importlib.import_module("pyarrow")
    markup.compile_templates()
    pages = Preloading(st.App(Path(__file__).with_name("app.py")))
    app = Gate(downloads.in_front_of(pages), token, url, names)
    # No access log: addresses hold passes.
    config = uvicorn.Config(app, log_level="warning", access_log=False, ws_per_message_deflate=False)
    uvicorn.Server(config).run([listener])


def _end_with(parent: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    os._exit(0)


if __name__ == "__main__":
    serve(**json.load(sys.stdin))
