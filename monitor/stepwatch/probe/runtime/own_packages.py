"""Tells which installed packages are the user's own training code."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

_INSTALLED = re.compile(r"(.*(?:site|dist)-packages)[\\/]([^\\/.]+)")
_RUN_OTHER_CODE = {"torch", "stepwatch", "accelerate", "deepspeed", "pytest", "coverage", "debugpy", "IPython"}


def is_own(filename: str, project: Path) -> bool:
    """It was started with `python -m`, or was installed from the project's folder with `pip install .`."""
    found = _INSTALLED.match(filename)
    return found is not None and (found[2] == _started_package() or found[2] in _built_here(found[1], project))


def _started_package() -> str | None:
    options = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    package = options[-1].partition(".")[0] if options[-2:-1] == ["-m"] else None
    return None if package in _RUN_OTHER_CODE or "ipykernel" in (package or "") else package


@functools.cache
def _built_here(site_packages: str, project: Path) -> frozenset[str]:
    return frozenset(
        name for record in _records(Path(site_packages), project) for name in re.findall(r"(?m)^\w+", record)
    )


def _records(site_packages: Path, project: Path) -> Iterator[str]:
    for link in site_packages.glob("*.dist-info/direct_url.json"):
        with contextlib.suppress(OSError, ValueError, LookupError):
            source = json.loads(link.read_bytes())
            if "dir_info" in source and project.is_relative_to(url2pathname(urlparse(source["url"]).path)):
                yield link.with_name("RECORD").read_text("utf-8")
