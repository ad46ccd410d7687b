"""Starts the dashboard's server, and tells its owner how to get in."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import secrets
import signal
import socket
import stat
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from stepwatch.access import links, signed_links
from stepwatch.cli import browser
from stepwatch.client import Client
from stepwatch.daemon.alerts import destinations
from stepwatch.errors import StepwatchError
from stepwatch.home.paths import Home, private, write_private
from stepwatch.system import processes
from stepwatch.text.explanation import say
from stepwatch.transport import services

USUAL_PORT = 8501
START_SECONDS = 60
KEEP_ALIVE_SECONDS = 60


@dataclass
class Dashboard:
    home: Home
    address: services.Address
    server: subprocess.Popen[bytes] | None
    """None where another process serves it."""

    def show(self, path: str, in_browser: bool) -> None:
        kind = _pass_for_stderr()
        link = links.link(self.address, path, kind)
        say(f"stepwatch: the dashboard is at {link}" + (" (Ctrl-C closes it)" if self.server else ""))
        if kind != "terminal":
            say(f"stepwatch: {self._other_ways_in(kind)}")
        if in_browser:
            browser.open_privately(self.home, links.link(self.address, path, "once"))
        if self.server:
            with contextlib.suppress(KeyboardInterrupt):
                self._stay(self.server)

    def _other_ways_in(self, kind: signed_links.Kind | None) -> str:
        opening = "that link lets in one browser, within five minutes; others need" if kind else "a new browser needs"
        token = "STEPWATCH_TOKEN" if services.chosen_token() else _token_file(self.home)
        return f"{opening} the token in {token}, or the link that `stepwatch dashboard` prints on a terminal"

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
def serving(home: Home, port: int | None, host: str = services.LOOPBACK) -> Iterator[Dashboard]:
    token = _token(home.prepare(), host)
    running = services.find(home, "dashboard")
    if running and host == services.LOOPBACK and port in (None, urlsplit(running.url).port):
        Client.start(home).status()
        yield Dashboard(home, running, None)
        return
    public_url = _public_url(home)
    # A public URL leads to a fixed port. If that is taken, passes would go to whoever took it.
    ports = [port or USUAL_PORT] if port or public_url else [USUAL_PORT, 0]
    order = {"host": host, "ports": ports, "token": token, "public_url": public_url, "names": _further_names(host)}
    # So that a plain `kill` also reaches the clean-up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _server(home, order) as server:
        Client.start(home).status()
        url = _url_when_ready(home, server, host)
        with services.announced(home, "dashboard", url, token):
            yield Dashboard(home, services.Address(url, os.getpid(), processes.birth(os.getpid()), token), server)


@contextlib.contextmanager
def _server(home: Home, order: Mapping[str, object]) -> Iterator[subprocess.Popen[bytes]]:
    with open(home.service_file("dashboard", "log"), "ab", opener=private) as output:
        server = subprocess.Popen(
            [sys.executable, "-m", "stepwatch_dashboard"],
            cwd=home.root,
            env=services.service_environment(home),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
        )
    with server:
        try:
            assert server.stdin
            # Not as arguments, which other users can read.
            with contextlib.suppress(OSError), server.stdin:
                server.stdin.write(json.dumps({**order, "parent": os.getpid()}).encode())
            yield server
        finally:
            server.kill()


def _url_when_ready(home: Home, server: subprocess.Popen[bytes], host: str) -> str:
    """The server chooses its port, since one that is free now may be taken by the time it has started."""
    assert server.stdout
    answer = json.loads(server.stdout.readline() or "{}")
    if "url" in answer and _is_healthy(host, answer["port"]):
        return str(answer["url"])
    log = home.service_file("dashboard", "log")
    raise StepwatchError(answer.get("error", f"the dashboard did not start; see {log}"))


def _token(home: Home, host: str) -> str:
    """The same from one start to the next, so that a browser stays let in."""
    if token := services.chosen_token():
        return token
    if not services.is_loopback(host):
        raise StepwatchError(f"other machines could reach {host}, so set STEPWATCH_TOKEN to a long random text first")
    try:
        if token := _token_file(home).read_text(encoding="utf-8-sig").strip():
            return token
    except FileNotFoundError:
        pass
    except (OSError, UnicodeDecodeError):
        raise StepwatchError(f"cannot read {_token_file(home)} as UTF-8 text; delete it to get a new token") from None
    token = secrets.token_urlsafe(24)
    write_private(_token_file(home), f"{token}\n".encode())
    return token


def _token_file(home: Home) -> Path:
    return home.root / "dashboard.token"


def _pass_for_stderr() -> signed_links.Kind | None:
    """A file may be read by others. A pipe may end in one, or in an editor's console, or in `ssh HOST COMMAND`."""
    if links.is_terminal(sys.stderr):
        return "terminal"
    with contextlib.suppress(OSError, ValueError, AttributeError):
        # Slurm's pipes always end in the job's log.
        if stat.S_ISFIFO(os.fstat(sys.stderr.fileno()).st_mode) and "SLURM_JOB_ID" not in os.environ:
            return "once"
    return None


def _public_url(home: Home) -> str | None:
    configuration = destinations.load(home)
    for problem in configuration.problems:
        if problem.startswith(destinations.PUBLIC_URL_VARIABLE):
            raise StepwatchError(problem)
    return configuration.public_url


def _further_names(host: str) -> list[str]:
    names = [host, *os.environ.get("STEPWATCH_ALLOWED_HOSTS", "").split(",")]
    return names if services.is_loopback(host) else [*names, socket.getfqdn(), f"{socket.gethostname()}.local"]


def _is_healthy(host: str, port: int) -> bool:
    connection = http.client.HTTPConnection(services.LOOPBACK_OF_WILDCARD.get(host, host), port, timeout=START_SECONDS)
    with contextlib.closing(connection):
        try:
            connection.request("GET", "/_stcore/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
