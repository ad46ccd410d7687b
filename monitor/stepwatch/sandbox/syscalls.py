"""The Linux system calls that Python does not wrap."""

from __future__ import annotations

import ctypes
import os

_SET_NO_NEW_PRIVS, _GET_NO_NEW_PRIVS = 38, 39
_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | str | bytes | None) -> int:
    """Calls a function of the C library, and raises OSError if it fails."""
    converted = [
        ctypes.c_long(each) if isinstance(each, int) else os.fsencode(each) if isinstance(each, str) else each
        for each in arguments
    ]
    result: int = getattr(_libc, function)(*converted)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


def prctl(option: int, first: int = 0, second: int | bytes = 0) -> int:
    return call("prctl", option, first, second, 0, 0)


def forbid_new_privileges() -> None:
    prctl(_SET_NO_NEW_PRIVS, 1)


def has_no_new_privileges() -> bool:
    return bool(prctl(_GET_NO_NEW_PRIVS))
