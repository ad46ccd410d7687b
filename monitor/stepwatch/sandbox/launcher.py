"""A program that runs its arguments under the kernel's restrictions. With none it only tries the restrictions.

It stays outside, to pass on signals and to end whatever the command leaves running. Its child enters the sandbox and
starts the command. It uses only the standard library, so that the command's environment cannot break it.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2]))

from stepwatch.sandbox import landlock, overlay, seccomp
from stepwatch.sandbox.plan import VARIABLE, Plan
from stepwatch.sandbox.syscalls import forbid_new_privileges, prctl

_FORWARDED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_SET_PARENT_DEATH_SIGNAL = 1
_POLL_SECONDS = 0.1
_CANNOT_START = 127


def main(plan: Plan, command: list[str]) -> int:
    if plan.method == "overlay":
        overlay.enter_namespaces(plan)
    _die_with_parent()
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})
    if child := os.fork():
        return _supervise(child, plan.scratch)
    _die_with_parent()
    # Or a shell script's `kill 0` would reach whatever was started beside us.
    os.setsid()
    overlays = _restrict(plan)
    if not command:
        print(json.dumps(overlays))
        return 0
    return _run(command, plan.directory)


def _restrict(plan: Plan) -> list[str]:
    # Landlock requires it. It also keeps `sudo` in, and shows each Python that it is inside.
    forbid_new_privileges()
    if plan.method == "landlock":
        landlock.restrict([plan.scratch])
        seccomp.protect_metadata()
        return []
    # Landlock's first version forbids every move between folders.
    with_landlock = landlock.version() >= 2
    overlays = overlay.mount_all(plan, follow_automounts=with_landlock)
    if with_landlock:
        landlock.restrict([plan.scratch, *overlays])
    return overlays


def _run(command: list[str], directory: str) -> int:
    def prepare() -> None:
        _die_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    # An inherited descriptor or working directory would lead to the real files, so neither is passed on.
    process = subprocess.Popen(command, cwd=directory, close_fds=True, preexec_fn=prepare)
    while True:
        # The first process of a PID namespace inherits its orphans.
        pid, status = os.wait()
        if pid == process.pid:
            return _exit_status(status)


def _supervise(child: int, scratch: str) -> int:
    free_at_start = shutil.disk_usage(scratch).free
    # The child is not reaped yet, so its group's id cannot pass to another process.
    while not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        received = signal.sigtimedwait({*_FORWARDED, signal.SIGCHLD}, _POLL_SECONDS)
        if received and received.si_signo in _FORWARDED:
            _signal_group(child, received.si_signo)
        free = shutil.disk_usage(scratch).free
        # A live run may need the same disk for its next checkpoint.
        if free < free_at_start / 2 and _size_of(scratch) > free:
            where = Path(scratch).parent
            print(
                f"stepwatch: stopped the script before it filled {where}; set TMPDIR to a larger disk", file=sys.stderr
            )
            break
    _signal_group(child, signal.SIGKILL)
    return _exit_status(os.waitpid(child, 0)[1])


def _size_of(folder: str) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                size += Path(parent, name).lstat().st_blocks * 512
    return size


def _signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, number)


def _die_with_parent() -> None:
    prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _exit_status(wait_status: int) -> int:
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    try:
        sys.exit(main(Plan.decode(os.environ[VARIABLE]), sys.argv[1:]))
    except OSError as error:
        print(f"stepwatch: cannot start {error.filename or 'the sandbox'}: {error.strerror}", file=sys.stderr)
        sys.exit(_CANNOT_START)
