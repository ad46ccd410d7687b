"""Children that a launcher forks before it has touched torch. Each waits to become one of its Pythons."""

import fcntl
import os
import pickle
import socket

from support.forkserver import interpreter

VARIABLE = "SPARE_PYTHONS"
_MOST_DESCRIPTORS = 64
_waiting = []


def fork(count):
    for _ in range(count):
        ours, theirs = socket.socketpair()
        if not (pid := os.fork()):
            ours.close()
            _wait_for_an_order(theirs)
        theirs.close()
        _waiting.append((pid, ours))


def is_left():
    return bool(_waiting)


def start(command, environment, folder, descriptors, new_session=False):
    """Returns the child's process id. `descriptors` maps each number in the child to one in this process."""
    pid, spare = _waiting.pop()
    with spare:
        socket.send_fds(spare, [b"\n"], list(descriptors.values()))
        spare.sendall(pickle.dumps((command, environment, os.path.abspath(folder), list(descriptors), new_session)))
        # As Popen waits for the exec.
        spare.recv(1)
    return pid


def _wait_for_an_order(launcher):
    """Never returns."""
    with launcher, launcher.makefile("rb") as orders:
        is_needed, received, *_ = socket.recv_fds(launcher, 1, _MOST_DESCRIPTORS)
        if not is_needed:
            os._exit(0)
        command, environment, folder, numbers, new_session = pickle.load(orders)
        if new_session:
            os.setsid()
    os.chdir(folder)
    # Out of the way first, since one may have arrived under another's number.
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers) + 1) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(moved, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    interpreter.run(command, environment)


def _leave_them_to_the_parent():
    while _waiting:
        _waiting.pop()[1].close()


os.register_at_fork(after_in_child=_leave_them_to_the_parent)
