"""A program that stands beside the script and tells its supervisor whether a signal has reached them both.

It is in the script's process group and has the script's command among its arguments, so Ctrl-C, a scheduler and
`pkill -f` all find it. It starts with the signals blocked. It is asked with a signal's number, and answers 0 or 1.

Its input ends when the supervisor is killed. It then kills the process that its first argument names, unless that is 0.
"""

import contextlib
import os
import signal
import sys
import time

GRACE_SECONDS = 0.05
"""For a sender that goes through the processes one by one."""
RECENT_SECONDS = 2


def main() -> None:
    if sys.platform == "win32":
        return
    received: dict[int, float] = {}
    numbers = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    for number in numbers:
        signal.signal(number, lambda number, frame: received.update({number: time.monotonic()}))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    while question := os.read(0, 1):
        if question[0] not in received:
            time.sleep(GRACE_SECONDS)
        when = received.pop(question[0], None)
        with contextlib.suppress(BrokenPipeError):
            os.write(1, bytes([when is not None and time.monotonic() - when < RECENT_SECONDS]))
    if script := int(sys.argv[1]):
        os.kill(script, signal.SIGKILL)


if __name__ == "__main__":
    main()
