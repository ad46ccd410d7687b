"""The innermost line outside torch and Python. Unlike the user's own line, it may lie in an installed library."""

from __future__ import annotations

import sys
from types import CodeType, FrameType

from stepwatch.probe.diagnosis.error_text import wrapped_by
from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.sites import Site


def of_error(error: BaseException) -> Site | None:
    """Where a library has wrapped an error, the line of the first one."""
    found = (sites.site_of(each, _counts, sites.PASS_OPS_ON) for each in reversed([error, *wrapped_by(error)]))
    return next(filter(None, found), None)


def here(stop: CodeType) -> Site | None:
    """Looks no further out than the code `stop`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not stop:
        if _counts(frame.f_code.co_filename) and frame.f_code.co_name not in sites.PASS_OPS_ON:
            return Site(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def at(site: Site | None) -> Site | None:
    """For a call that was recorded at this line."""
    return site and site.innermost


def _counts(filename: str) -> bool:
    # Cython names a source file that is not installed, by a path from the folder in which it was built.
    return (sites.is_installed(filename) or sites.is_users(filename)) and not filename.endswith((".pyx", ".pxi"))
