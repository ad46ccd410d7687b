"""A `subprocess.Popen` whose child, if it is to run Python, goes on with the Python that it was forked from."""

import contextlib
import os
import subprocess
import sys

from support.forkserver import interpreter

# Python, the linker or torch reads these once, as it loads.
READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "OMP_", "CUDA_", "PYTORCH_", "TORCH_", "TORCHDYNAMO_")
EMULATED = ("PYTHONPATH", "PYTHONUTF8")
REAL_POPEN = subprocess.Popen


def read_at_start(environment):
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(READ_AT_START) and name not in EMULATED and not name.endswith("_DIR")
    }


AT_START = read_at_start(os.environ)


def install():
    subprocess.Popen = ForkingPopen


class ForkingPopen(REAL_POPEN):
    def __init__(self, args, *more, **options):
        environment = dict(options.get("env") or os.environ)
        if not (more or options.get("shell")) and _can_fork(args, environment):
            prepare = options.get("preexec_fn") or (lambda: None)

            def instead_of_exec():
                prepare()
                _close_descriptors(options.get("close_fds", True), options.get("pass_fds", ()))
                # Only stepwatch's own programs are known to leave torch untouched for their children.
                if list(args[1:3]) != ["-m", "stepwatch"] and not _is_sandbox_launcher(args, environment):
                    subprocess.Popen = REAL_POPEN
                interpreter.run(list(map(str, args)), environment)

            options["preexec_fn"] = instead_of_exec
        super().__init__(args, *more, **options)


def _can_fork(args, environment):
    if len(args) < 2 or args[0] != sys.executable:
        return False
    if environment.get("PYTHONUTF8") != "1" or read_at_start(environment) != AT_START:
        return False
    return args[1] in ("-m", "-c") or os.path.isfile(args[1]) or _is_sandbox_launcher(args, environment)


def _is_sandbox_launcher(args, environment):
    return args[1] == "-I" and "STEPWATCH_SANDBOX" in environment


def _close_descriptors(close_all, kept):
    """Among them is the pipe on which the parent waits to hear of the exec."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if descriptor > 2 and descriptor not in kept and (close_all or not os.get_inheritable(descriptor)):
                os.close(descriptor)
