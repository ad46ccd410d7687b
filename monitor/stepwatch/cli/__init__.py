"""The command line. Commands are thin, and every known error leaves through one place as one line."""

from __future__ import annotations

import io
import os
import sys
from typing import NoReturn

from stepwatch.errors import StepwatchError
from stepwatch.explanation import printable, say


def main() -> NoReturn:
    from stepwatch.cli.commands import app

    if isinstance(sys.stdout, io.TextIOWrapper):
        # A console whose code page lacks a character of a run's name must not turn that into an error.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="stepwatch", standalone_mode=False) or 0)
    except StepwatchError as error:
        _fail(str(error), 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except Exception as error:
        # Typer's releases differ in where its usage errors are defined.
        if type(error).__name__ == "Abort":
            sys.exit(130)
        if not hasattr(error, "format_message"):
            raise
        _fail(f"{error.format_message()} (see stepwatch --help)", 2)


def _fail(message: str, status: int) -> NoReturn:
    say(f"stepwatch: {printable(' '.join(message.splitlines()))}")
    sys.exit(status)
