"""Starts the Streamlit server for the dashboard, on loopback only."""

from __future__ import annotations

import contextlib
import http.client
import importlib.util
import os
import signal
import subprocess
import sys
import time
import webbrowser
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stepwatch import services
from stepwatch.client import Client
from stepwatch.errors import StepwatchError
from stepwatch.explanation import say
from stepwatch.home import Home

USUAL_PORT = 8501
START_SECONDS = 60
KEEP_ALIVE_SECONDS = 60
_STREAMLIT_OPTIONS = {
    "server.address": services.LOOPBACK,
    "server.headless": "true",
    "server.fileWatcherType": "none",
    "browser.gatherUsageStats": "false",
    "client.toolbarMode": "minimal",
    "client.showErrorLinks": "false",
    "runner.magicEnabled": "false",
    "theme.light.primaryColor": "#2563eb",
    "theme.dark.primaryColor": "#3b82f6",
    "global.developmentMode": "false",
}


@dataclass
class Dashboard:
    home: Home
    url: str
    server: subprocess.Popen[bytes] | None
    """None where another process serves it."""

    def show(self, path: str, in_browser: bool) -> None:
        say(f"stepwatch: the dashboard is at {self.url}{path}" + (" (Ctrl-C closes it)" if self.server else ""))
        # With no display, Python would open a text browser in this terminal.
        if in_browser and (sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            webbrowser.open(self.url + path)
        if self.server:
            with contextlib.suppress(KeyboardInterrupt):
                self._stay(self.server)

    def _stay(self, server: subprocess.Popen[bytes]) -> None:
        asked_at = time.monotonic()
        while server.poll() is None:
            time.sleep(0.2)
            # With no page open, the daemon would leave as idle, and the next visitor would find it away.
            if time.monotonic() - asked_at > KEEP_ALIVE_SECONDS:
                asked_at = time.monotonic()
                with contextlib.suppress(StepwatchError):
                    if client := Client.find(self.home):
                        client.status()
        if server.returncode:
            raise StepwatchError(f"the dashboard stopped; see {self.home.service_file('dashboard', 'log')}")


@contextlib.contextmanager
def serving(home: Home, port: int | None) -> Iterator[Dashboard]:
    running = services.find(home.prepare(), "dashboard")
    if running and (port is None or running.url.endswith(f":{port}")):
        Client.start(home).status()
        yield Dashboard(home, running.url, None)
        return
    port = _free_port(port)
    Client.start(home).status()
    url, log = f"http://{services.LOOPBACK}:{port}", home.service_file("dashboard", "log")
    # So that a plain `kill` also reaches the clean-up below.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with log.open("wb") as output:
        environment = services.unwatched_environment() | {"STEPWATCH_HOME": str(home.root)}
        server = subprocess.Popen(
            _command(port), cwd=home.root, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while not _is_healthy(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise StepwatchError(f"the dashboard did not start; see {log}")
            time.sleep(0.1)
        with services.announced(home, "dashboard", url):
            yield Dashboard(home, url, server)
    finally:
        server.kill()
        server.wait()


def _command(port: int) -> list[str]:
    from streamlit import config

    package = importlib.util.find_spec("stepwatch_dashboard")
    assert package and package.origin
    options = [f"--{name}={value}" for name, value in (_STREAMLIT_OPTIONS | {"server.port": str(port)}).items()]
    if "server.allowedHosts" in config.get_config_options():
        options += [f"--server.allowedHosts={host}" for host in (services.LOOPBACK, "localhost")]
    return [sys.executable, "-m", "stepwatch_dashboard", "run", str(Path(package.origin).with_name("app.py")), *options]


def _free_port(wanted: int | None) -> int:
    try:
        listener = services.listen(wanted or USUAL_PORT)
    except StepwatchError:
        if wanted:
            raise
        listener = services.listen(0)
    with listener:
        return int(listener.getsockname()[1])


def _is_healthy(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection(services.LOOPBACK, port, timeout=2)) as connection:
        try:
            connection.request("GET", "/_stcore/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
