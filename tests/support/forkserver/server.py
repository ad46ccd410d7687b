"""Reads pickled arguments for `subprocess.run` until its input ends, and writes the pickled outcome of each."""

import gc
import os
import pickle
import subprocess
import sys

from support.forkserver import popen, preload


def main():
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    # A library may print as it loads.
    os.dup2(2, 1)
    gc.disable()
    if preload.load():
        popen.use_daemon_server(sys.argv[1])
        popen.install()
    # Or each child would copy the server's memory by collecting garbage in it.
    gc.freeze()
    while requests.peek():
        command, options = pickle.load(requests)
        try:
            outcome = subprocess.run(command, **options)
        except Exception as error:
            outcome = error
        pickle.dump(outcome, replies)
        replies.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
