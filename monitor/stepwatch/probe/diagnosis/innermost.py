"""The innermost line outside torch and Python. Unlike the user's own line, it may lie in an installed library."""

from __future__ import annotations

import functools
import os
import re
import sys
from pathlib import Path
from types import CodeType, FrameType

import torch

from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.sites import Site

_TORCH = str(Path(torch.__file__).parent) + os.sep
_FRAME_AS_TEXT = re.compile(r'File "(.*)", line (\d+), in (?!<stepwatch>)')


def of_error(error: BaseException) -> Site | None:
    in_worker = _FRAME_AS_TEXT.findall(str(error).partition("Original Traceback")[2])
    lines = [(file, int(line)) for file, line in reversed(in_worker)]
    lines += [(frame.f_code.co_filename, line) for frame, line in sites.frames_of(error) if _is_own(frame)]
    return next((Site(file, line) for file, line in lines if _counts(file)), None)


def here(stop: CodeType) -> Site | None:
    """Looks no further out than the code `stop`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not stop:
        if _counts(frame.f_code.co_filename) and _is_own(frame):
            return Site(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def _is_own(frame: FrameType) -> bool:
    """A tensor subclass's handler only passes its caller's op on."""
    return frame.f_code.co_name not in ("__torch_function__", "__torch_dispatch__")


@functools.cache
def _counts(filename: str) -> bool:
    is_library = "-packages" + os.sep in filename and not (filename.startswith(_TORCH) or sites.is_ours(filename))
    return is_library or sites.is_users(filename)
