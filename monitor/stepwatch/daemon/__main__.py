"""The daemon that watching starts by itself. It leaves when it is idle."""

import sys

from stepwatch.daemon import ownership
from stepwatch.errors import StepwatchError
from stepwatch.home.paths import Home

if __name__ == "__main__":
    home = Home.current()
    try:
        # Every rank of a job may start one. Those that lose leave before they have loaded a web server.
        with ownership.locked(home.prepare(), is_temporary=True):
            from stepwatch.daemon.server import IDLE_SECONDS, Daemon

            Daemon(home, idle_seconds=IDLE_SECONDS).serve()
    except ownership.AlreadyRunning:
        pass
    except StepwatchError as error:
        sys.exit(f"stepwatch: {error}")
