"""The daemon that watching starts by itself. It leaves when it is idle."""

import contextlib

from stepwatch.daemon.server import IDLE_SECONDS, AlreadyRunning, Daemon
from stepwatch.home import Home

if __name__ == "__main__":
    with contextlib.suppress(AlreadyRunning):
        Daemon(Home.current(), idle_seconds=IDLE_SECONDS).serve()
