"""The tests' side of the fork server."""

import atexit
import functools
import pickle
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[2]


def run(command, **options):
    """As `subprocess.run`, with options that can be pickled. One command runs at a time."""
    if sys.platform != "linux":
        # Windows cannot fork, and the system libraries of macOS do not survive it.
        return subprocess.run(command, **options)
    server = _server()
    pickle.dump((command, options), server.stdin)
    server.stdin.flush()
    outcome = pickle.load(server.stdout)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


@functools.cache
def _server():
    command = [sys.executable, "-X", "utf8", "-m", "support.forkserver.server"]
    server = subprocess.Popen(command, cwd=TESTS, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(server.communicate)
    return server
