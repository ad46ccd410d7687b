"""How a process ended, from the status directory that it left behind."""

from __future__ import annotations

import re
import sys

from stepwatch.schema.vitals import Ending
from stepwatch.watchdog import cgroups, kills, stacks
from stepwatch.watchdog.status_dir import Status, StatusDir

_FATAL = re.compile(r"^(?:Fatal Python error|Windows fatal exception): (.*)", re.M)
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
    "access violation": "an access violation",
    "stack overflow": "a stack overflow",
}


def examine(directory: StatusDir, status: Status, was_paused: bool = False) -> Ending:
    """For a process of this host that is gone. The finding is kept, so that everyone who asks gets the same one."""
    if ending := directory.ending():
        return ending
    position = directory.position()
    last_sign = max(status.time, position.time if position else 0)
    ending = from_signals(directory, last_sign, status.thread)
    if ending is None or ending.outcome == "preempted":
        before, after = status.oom_kills, cgroups.oom_kills(status.oom_counter)
        if before is not None and after is not None and after > before:
            ending = Ending(time=last_sign, outcome="killed", signal="SIGKILL", out_of_memory=True)
    is_deliberate = was_paused or _was_in_someones_hands(directory, status)
    ending = ending or Ending(time=last_sign, outcome="interrupted" if is_deliberate else "killed")
    if ending.outcome == "killed" and ending.signal is None and sys.platform == "win32":
        ending.signal = kills.WINDOWS_KILL
    if ending.outcome == "killed" and ending.scene is None:
        ending.scene = stacks.scene(status.stacks, directory.webhook())
    directory.end(ending)
    return ending


def _was_in_someones_hands(directory: StatusDir, status: Status) -> bool:
    """Editors end an idle kernel or a debugger with SIGKILL, and people end with it a Ctrl-C that takes too long."""
    if status.stacks and stacks.awaits_a_person(status.stacks[0].frames):
        return True
    return status.at_prompt if status.is_interactive else directory.was_interrupted()


def from_signals(directory: StatusDir, time: float, training_thread: int | None = None) -> Ending | None:
    """What the signal handlers wrote, which any host that shares the home can read."""
    if directory.was_terminated():
        return Ending(time=time, outcome="preempted", signal="SIGTERM")
    if directory.was_hung_up():
        return Ending(time=time, outcome="interrupted", signal="SIGHUP")
    crash = directory.crash()
    # Windows also logs exceptions that a library goes on to handle, under their codes.
    fatal = [found for found in _FATAL.finditer(crash) if found[1].strip() in _SIGNALS]
    if not fatal:
        return None
    threads = stacks.from_dump(crash[fatal[-1].end() :], training_thread, current_first=True)
    scene = stacks.scene(threads, directory.webhook())
    return Ending(time=time, outcome="killed", signal=_SIGNALS[fatal[-1][1].strip()], scene=scene)
