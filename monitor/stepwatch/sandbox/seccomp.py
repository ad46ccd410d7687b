"""Covers the system calls that change a file and that Landlock lets through."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
from collections.abc import Mapping
from typing import NamedTuple

from stepwatch.sandbox.syscalls import forbid_new_privileges, prctl

_SET_SECCOMP, _MODE_FILTER = 22, 2
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET = 0, 4
_ALLOW, _ERRNO = 0x7FFF_0000, 0x0005_0000


class _Architecture(NamedTuple):
    identifier: int
    truncate: int
    metadata: tuple[int, ...]
    """Every form of chmod, chown, utime, setxattr and removexattr."""


_ON_EVERY_ARCHITECTURE = (452, 463, 466)
_ARCHITECTURES = {
    "x86_64": _Architecture(
        0xC000_003E, 76, (90, 91, 268, 92, 93, 94, 260, 132, 235, 261, 280, 188, 189, 190, 197, 198, 199)
    ),
    "aarch64": _Architecture(0xC000_00B7, 45, (52, 53, 54, 55, 88, 5, 6, 7, 14, 15, 16)),
}


def protect_metadata() -> None:
    """A filter cannot see paths. So that `cp -p` and linkers still work, these calls succeed and do nothing."""
    if architecture := _ARCHITECTURES.get(os.uname().machine):
        ignored = dict.fromkeys((*architecture.metadata, *_ON_EVERY_ARCHITECTURE), 0)
        # Landlock sees truncate() only from Linux 6.2.
        intercept(ignored | {architecture.truncate: errno.EACCES})


def intercept(errors: Mapping[int, int]) -> None:
    """From now on each of these system calls only returns its error number."""
    identifier = _ARCHITECTURES[os.uname().machine].identifier
    program = [(_LOAD, 0, 0, _ARCHITECTURE_OFFSET), (_JUMP_IF_EQUAL, 1, 0, identifier), (_RETURN, 0, 0, _ALLOW)]
    program.append((_LOAD, 0, 0, _NUMBER_OFFSET))
    for number, error in errors.items():
        program += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _ERRNO | error)]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    forbid_new_privileges()
    prctl(_SET_SECCOMP, _MODE_FILTER, struct.pack("HP", len(program), ctypes.addressof(code)))
