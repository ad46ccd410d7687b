"""The tests' side of the fork server."""

import atexit
import contextlib
import functools
import importlib.util
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from support.forkserver import daemons
from support.forkserver.variables import read_at_start

TESTS = Path(__file__).parents[2]
# Windows cannot fork, and the system libraries of macOS do not survive it. `dev.py gpu` may have no greenlet.
CAN_FORK = sys.platform == "linux" and bool(importlib.util.find_spec("greenlet"))


def run(command, **options):
    """As `subprocess.run`, with options that can be pickled. One command runs at a time."""
    if not CAN_FORK:
        return subprocess.run(command, **options)
    server = _server(_variables())
    pickle.dump((command, options), server.stdin)
    server.stdin.flush()
    outcome = pickle.load(server.stdout)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def forking_daemons():
    """A context within which a daemon that this process starts is forked."""
    if not CAN_FORK:
        return contextlib.nullcontext()
    from support.forkserver import popen

    popen.use_daemon_server(_daemon_server(_variables()))
    return mock.patch("subprocess.Popen", popen.DaemonPopen)


def _variables():
    """Each set has its own servers, in case a test or a library changes those that Python reads as it starts."""
    return frozenset(read_at_start(os.environ).items())


@functools.cache
def _server(variables):
    return _start("server", _daemon_server(variables), stdout=subprocess.PIPE)


@functools.cache
def _daemon_server(variables):
    # Not under TMPDIR, which may be too long for a socket's address.
    folder = tempfile.mkdtemp(dir="/tmp")
    atexit.register(shutil.rmtree, folder)
    with socket.create_server(f"{folder}/daemons", family=socket.AF_UNIX) as listener:
        # A daemon is known by the last word of its command line.
        _start("daemons", str(listener.fileno()), daemons.MODULE, pass_fds=[listener.fileno()])
        return listener.getsockname()


def _start(module, *arguments, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [sys.executable, "-X", "utf8", "-m", f"support.forkserver.{module}", *arguments]
    server = subprocess.Popen(command, cwd=TESTS, env=environment, stdin=subprocess.PIPE, **options)
    atexit.register(server.communicate)
    return server
