"""Has the kernel refuse writes outside some folders, and signals to processes outside the sandbox."""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Iterable

from stepwatch.sandbox.syscalls import call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _REMOVE_FILE, _MAKE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 5, 1 << 8, 1 << 13, 1 << 14
_REMOVE_AND_MAKE_ANYTHING = sum(1 << bit for bit in range(4, 13))
_SCOPE_SIGNAL = 1 << 1
_ALWAYS_ALLOWED = {
    # GPUs, terminals and /dev/null.
    "/dev": _WRITE_FILE,
    # CUDA fails to start if it cannot name its threads.
    "/proc": _WRITE_FILE | _TRUNCATE,
    # Loader workers pass their batches through it.
    "/dev/shm": _WRITE_FILE | _TRUNCATE | _MAKE_FILE | _REMOVE_FILE,
}


def version() -> int:
    """Of Landlock's interface; 0 where there is none."""
    try:
        return call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(writable: Iterable[str]) -> None:
    """For this process and all that it starts."""
    abi = version()
    writes = _WRITE_FILE | _REMOVE_AND_MAKE_ANYTHING | (_REFER if abi >= 2 else 0) | (_TRUNCATE if abi >= 3 else 0)
    attributes = struct.pack("QQQ", writes, 0, _SCOPE_SIGNAL if abi >= 6 else 0)
    ruleset = call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    for folder, rights in (_ALWAYS_ALLOWED | dict.fromkeys(writable, writes)).items():
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_PATH)
            call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights & writes, descriptor), 0)
            os.close(descriptor)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
