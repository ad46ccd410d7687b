"""Keeps our own errors out of the training run."""

from __future__ import annotations

import functools
import traceback
from types import TracebackType

from stepwatch.text.explanation import say

_FATAL_TO_THE_DEVICE = (
    "device-side assert",
    "illegal memory access",
    "unspecified launch failure",
    "illegal instruction",
)

errors: dict[str, str] = {}
"""The traceback of the first error in each activity. The test suite fails on any."""


class device:
    """Once a kernel has ruined the accelerator's context, every call to it fails, ours included."""

    lost = False


def kills_the_device(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _FATAL_TO_THE_DEVICE)


class _Fence:
    """Fences our bookkeeping, never the user's call. The first error costs one line on stderr, and later ones none."""

    __slots__ = ("_activity",)

    def __init__(self, activity: str) -> None:
        self._activity = activity

    # A built-in that does nothing: a step passes a dozen fences, and a Python call for each would show.
    __enter__ = staticmethod(int)

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        if kills_the_device(error):
            # Not our error. It is sticky, so the script's next call to the device raises it too.
            device.lost = True
        elif self._activity not in errors:
            errors[self._activity] = "".join(traceback.format_exception(error))
            if len(errors) > 1:
                return True
            place = traceback.extract_tb(trace)[-1]
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}, at {place.filename}:{place.lineno}"
            say(f"stepwatch: internal error while {self._activity} ({cause}); training is not affected")
        return True


contained = functools.cache(_Fence)
