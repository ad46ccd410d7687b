"""Kinds of `subprocess.Popen` whose child, if it is to run Python, goes on with a Python that has started already."""

import contextlib
import inspect
import multiprocessing.util
import os
import subprocess
import sys

from support.forkserver import daemons, interpreter, spares
from support.forkserver.variables import read_at_start

AT_START = read_at_start(os.environ)
REAL_POPEN, REAL_SPAWN = subprocess.Popen, multiprocessing.util.spawnv_passfds
REAL_EXECUTE = REAL_POPEN._execute_child
_daemon_server = None


def use_daemon_server(address):
    global _daemon_server
    _daemon_server = address


def install():
    subprocess.Popen = ForkingPopen


class DaemonPopen(REAL_POPEN):
    """For any process. It leaves only the daemon to a server."""

    def __init__(self, args, *more, **options):
        if isinstance(args, list) and args[-3:] == [sys.executable, "-m", daemons.MODULE] and args[0] == "/bin/sh":
            is_started = daemons.request(_daemon_server, options["cwd"], options["env"], options["stdout"])
            args = ["/bin/sh", "-c", ""] if is_started else args
        super().__init__(args, *more, **options)


class ForkingPopen(DaemonPopen):
    """For a process that has not touched torch."""

    def __init__(self, args, *more, **options):
        environment = dict(options.get("env") or os.environ)
        if not (more or options.get("shell")) and _can_fork(args, environment):
            prepare = options.get("preexec_fn") or (lambda: None)

            def instead_of_exec():
                prepare()
                _close_descriptors(options.get("close_fds", True), options.get("pass_fds", ()))
                # Only stepwatch's own programs are known to leave torch untouched for their children.
                if list(args[1:3]) != ["-m", "stepwatch"] and not _is_sandbox_launcher(args, environment):
                    subprocess.Popen = REAL_POPEN if "STEPWATCH_SANDBOX" in environment else DaemonPopen
                    if count := int(environment.pop(spares.VARIABLE, 0)):
                        spares.fork(count)
                        # On the class, which torchrun has imported by name.
                        REAL_POPEN._execute_child, multiprocessing.util.spawnv_passfds = _execute_child, _spawn
                interpreter.run(list(map(str, args)), environment)

            options["preexec_fn"] = instead_of_exec
        super().__init__(args, *more, **options)


def _execute_child(self, *args, **kwargs):
    call = inspect.signature(REAL_EXECUTE).bind(self, *args, **kwargs).arguments
    command, environment = call["args"], dict(call["env"] or os.environ)
    is_plain = not (call["shell"] or call["preexec_fn"] or call["pass_fds"])
    if not (is_plain and spares.is_left() and _can_fork(command, environment)):
        return REAL_EXECUTE(self, *args, **kwargs)
    ends = enumerate([call["p2cread"], call["c2pwrite"], call["errwrite"]])
    streams = {number: number if end == -1 else end for number, end in ends}
    self.pid = spares.start(list(command), environment, call["cwd"] or ".", streams, call["start_new_session"])
    self._child_created = True
    pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
    return self._close_pipe_fds(*(call[end] for end in pipes))


def _spawn(path, args, passed):
    command, environment = list(map(os.fsdecode, args)), dict(os.environ)
    if spares.is_left() and command[-1] == "--multiprocessing-fork" and _can_fork(command, environment):
        return spares.start(command, environment, ".", {number: number for number in (0, 1, 2, *passed)})
    return REAL_SPAWN(path, args, passed)


def _can_fork(args, environment):
    if len(args) < 2 or args[0] != sys.executable:
        return False
    if environment.get("PYTHONUTF8") != "1" or read_at_start(environment) != AT_START:
        return False
    first = interpreter.without_options(args[1:])[0]
    return first in ("-m", "-c") or os.path.isfile(first) or _is_sandbox_launcher(args, environment)


def _is_sandbox_launcher(args, environment):
    return args[1] == "-I" and "STEPWATCH_SANDBOX" in environment


def _close_descriptors(close_all, kept):
    """Among them is the pipe on which the parent waits to hear of the exec."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if descriptor > 2 and descriptor not in kept and (close_all or not os.get_inheritable(descriptor)):
                os.close(descriptor)
