"""The tests' side of the fork server."""

import atexit
import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

from support.forkserver.popen import read_at_start

TESTS = Path(__file__).parents[2]


def run(command, **options):
    """As `subprocess.run`, with options that can be pickled. One command runs at a time."""
    if sys.platform != "linux":
        # Windows cannot fork, and the system libraries of macOS do not survive it.
        return subprocess.run(command, **options)
    server = _server(frozenset(read_at_start(os.environ).items()))
    pickle.dump((command, options), server.stdin)
    server.stdin.flush()
    outcome = pickle.load(server.stdout)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


@functools.cache
def _server(variables):
    """One for each set of `variables`, in case a test or a library changes those that Python reads as it starts."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [sys.executable, "-X", "utf8", "-m", "support.forkserver.server"]
    server = subprocess.Popen(command, cwd=TESTS, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(server.communicate)
    return server
