"""Runs Python as on a system that offers less: `python restricted.py SYSTEM ARGUMENTS...`."""

import errno
import os
import sys
from pathlib import Path

from stepwatch.sandbox.seccomp import intercept
from stepwatch.sandbox.syscalls import call

ORDINARY_USER = 1000
UNSHARE = {"x86_64": 272, "aarch64": 97}
LANDLOCK_CREATE_RULESET, NEW_USER_NAMESPACE = 444, 0x1000_0000


def become_an_ordinary_user():
    """One who has no capabilities after the next exec, and who owns our files but no one else's."""
    user, group = os.geteuid(), os.getegid()
    call("unshare", NEW_USER_NAMESPACE)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{ORDINARY_USER} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{ORDINARY_USER} {group} 1")


if __name__ == "__main__":
    system = sys.argv[1]
    if system == "overlay":
        become_an_ordinary_user()
    else:
        # As Docker's seccomp profile does.
        intercept({UNSHARE[os.uname().machine]: errno.EPERM})
    if system == "audit":
        intercept({LANDLOCK_CREATE_RULESET: errno.ENOSYS})
    os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
