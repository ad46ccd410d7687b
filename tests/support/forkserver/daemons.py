"""Forks the daemon that watching starts, from a server of its own that has imported it.

Such a daemon is no one's child and has no pipe to anyone, so it does not matter which process starts it.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
from pathlib import Path

from support.forkserver.variables import read_at_start

MODULE = "stepwatch.daemon"
QUICK_START = str(Path(__file__).parents[1] / "quick")
PRELOADED = ("stepwatch.daemon.server", "uvicorn.loops.auto", "uvicorn.protocols.http.auto", "anyio._backends._asyncio")


def request(address, folder, environment, log):
    """Whether the server has started it."""
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"\n"], [log.fileno()])
        server.sendall(json.dumps([str(folder), environment]).encode() + b"\n")
        return bool(server.recv(1))


def _serve(listener):
    """Returns only in a child. The server leaves when its input ends."""
    at_start = read_at_start(os.environ) | {"PYTHONSAFEPATH": "1"}
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as client, client.makefile("rb") as lines:
            logs = socket.recv_fds(client, 1, 1)[1]
            # Cut short, if the client has been killed.
            if (line := lines.readline()).endswith(b"\n"):
                folder, environment = json.loads(line)
                is_usual = environment.get("PYTHONPATH", QUICK_START) == QUICK_START
                if is_usual and read_at_start(environment) == at_start and not os.fork():
                    _detach(folder, environment, *logs)
                    client.send(b"\1")
                    return
            for log in logs:
                os.close(log)
    os._exit(0)


def _detach(folder, environment, log):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with open(os.devnull) as nothing:
        for source, target in ((nothing.fileno(), 0), (log, 1), (log, 2)):
            os.dup2(source, target)
    os.close(log)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


if __name__ == "__main__":
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    # The kernel then reaps the daemons.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=int(sys.argv[1])) as listening:
        _serve(listening)
    runpy.run_module(MODULE, run_name="__main__")
