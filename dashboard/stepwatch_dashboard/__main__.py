"""The dashboard's server. `stepwatch dashboard` starts it, writes its order to stdin and reads one line of answer."""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import socket
import sys
import threading
import time
from pathlib import Path

import psutil
import streamlit as st
import uvicorn
from streamlit.web.bootstrap import load_config_options

from stepwatch.errors import StepwatchError
from stepwatch.transport import services
from stepwatch_dashboard import axis, downloads, markup
from stepwatch_dashboard.gate import Gate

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


def serve(host: str, ports: list[int], token: str, public_url: str | None, names: list[str], parent: int) -> None:
    try:
        listener = _listen_on_first_free(ports, host)
    except StepwatchError as error:
        _answer(error=str(error))
        return
    port = listener.getsockname()[1]
    url = public_url or _own_url(host, port)
    _answer(url=url, port=port)
    threading.Thread(target=_end_with, args=(psutil.Process(parent),), daemon=True).start()
    load_config_options(_OPTIONS)
    # The first visitor would otherwise wait for these.
    for module in ("run", "runs", "incident"):
        importlib.import_module(f"stepwatch_dashboard.views.{module}")
    axis.datasets(first=[{"x": 0}])
    markup.compile_templates()
    pages = st.App(Path(__file__).with_name("app.py"))
    app = Gate(downloads.in_front_of(pages), token, url, names)
    # Streamlit collects all garbage after each refresh. Going through the libraries took longer than drawing the page.
    gc.freeze()
    # No access log: addresses hold passes.
    config = uvicorn.Config(app, log_level="warning", access_log=False, ws_per_message_deflate=False)
    uvicorn.Server(config).run([listener])


def _listen_on_first_free(ports: list[int], host: str) -> socket.socket:
    for port in ports[:-1]:
        with contextlib.suppress(StepwatchError):
            return services.listen(port, host)
    return services.listen(ports[-1], host)


def _own_url(host: str, port: int) -> str:
    name = socket.gethostname() if host in services.LOOPBACK_OF_WILDCARD else host
    return f"http://[{name}]:{port}" if ":" in name else f"http://{name}:{port}"


def _answer(**fields: object) -> None:
    print(json.dumps(fields), flush=True)
    # No one reads the pipe from here on.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


def _end_with(parent: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    os._exit(0)


if __name__ == "__main__":
    serve(**json.load(sys.stdin))
