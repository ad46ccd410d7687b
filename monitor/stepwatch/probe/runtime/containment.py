"""Keeps our own errors out of the training run."""

from __future__ import annotations

import functools
import re
import traceback
from types import TracebackType

from stepwatch.probe.runtime import accelerators
from stepwatch.text.explanation import say

_FATAL_TO_THE_DEVICE = (
    "device-side assert",
    "illegal memory access",
    "unspecified launch failure",
    "illegal instruction",
    "misaligned address",
    "uncorrectable",
    "the launch timed out",
    "CUDA error: unknown error",
)
_FROM_THE_DEVICE = re.compile(r"\b(CUDA|HIP|cuDNN|cuFFT|cusolver)( driver)? error|_STATUS_|Error \[CUDA\]|UR_RESULT_")
# Waiting for the device fails during a graph's capture too.
_HARMLESS = re.compile(r"out of memory|captur")

errors: dict[str, str] = {}
"""The traceback of the first error in each activity. The test suite fails on any."""


class device:
    """Once a kernel has ruined the accelerator's context, every call to it fails, ours included."""

    lost = False


def note_if_fatal(error: BaseException) -> None:
    device.lost |= kills_the_device(error)


def kills_the_device(error: BaseException) -> bool:
    """After one of its errors that is not known to be fatal, the device itself is asked."""
    message = str(error) if isinstance(error, RuntimeError) else ""
    if any(phrase in message for phrase in _FATAL_TO_THE_DEVICE):
        return True
    return bool(_FROM_THE_DEVICE.search(message)) and not _HARMLESS.search(message) and not accelerators.all_answer()


def contain(error: Exception, activity: str) -> None:
    """For an error in our own bookkeeping, never in the user's call. Only the first is printed."""
    if kills_the_device(error):
        # Not our error. It is sticky, so the script's next call to the device raises it too.
        device.lost = True
    elif activity not in errors:
        errors[activity] = "".join(traceback.format_exception(error))
        if len(errors) == 1:
            place = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}, at {place.filename}:{place.lineno}"
            say(f"stepwatch: internal error while {activity} ({cause}); training is not affected")


class _Fence:
    """`contain` as a `with` block. Code that runs on every step uses `try` instead, which costs nothing."""

    def __init__(self, activity: str) -> None:
        self._activity = activity

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if isinstance(error, Exception):
            contain(error, self._activity)
        return isinstance(error, Exception)


contained = functools.cache(_Fence)
