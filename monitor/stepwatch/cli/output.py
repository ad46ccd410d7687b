"""Writes the file that `--output` names."""

from __future__ import annotations

import contextlib
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import typer

from stepwatch.errors import StepwatchError
from stepwatch.schema.records import new_id
from stepwatch.text.explanation import printable, say

_OUR_OUTPUT = re.compile(
    rb'(\xef\xbb\xbf)?(rank,step,epoch,phase,loss,|id,run_name,rank,rule,)|\{"run":\{"id":"|# stepwatch incident '
    rb"|# Samples to leave out of a run: |\s*<!doctype html>.* stepwatch</title>",
    re.S,
)
_HEAD_BYTES = 32768


@contextlib.contextmanager
def opened(output: Path) -> Iterator[BinaryIO]:
    try:
        if output.exists() and not output.is_file():
            with output.open("wb") as device:
                yield device
        else:
            _ask_before_replacing(output)
            with _replacing(output.resolve()) as file:
                yield file
    except OSError as error:
        raise StepwatchError(f"cannot write {output}: {error.strerror}") from None
    say(printable(f"stepwatch: wrote {output}"))


def _ask_before_replacing(output: Path) -> None:
    """A script means the name that it gives. A person may have completed the wrong one."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty() and output.exists()):
        return
    with output.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    question = printable(f"{output} was not written by stepwatch. Replace it?")
    if head and not _OUR_OUTPUT.match(head) and not typer.confirm(question, err=True):
        raise StepwatchError(f"{output} was left as it is")


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """An existing file is replaced only by a whole one, with the same permissions."""
    partial = path.with_name(f".{new_id()}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                # A rename would take no notice of a file's being read-only.
                path.open("ab").close()
                # Not every file system has permissions.
                with contextlib.suppress(OSError):
                    shutil.copymode(path, partial)
            yield file
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
