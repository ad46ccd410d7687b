"""The command line. Commands are thin, and every known error leaves through one place as one line."""

from __future__ import annotations

import io
import os
import sys
from typing import NoReturn

from stepwatch.errors import StepwatchError, UsageError
from stepwatch.text.explanation import printable, say


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A console whose code page lacks a character of a run's name must not turn that into an error.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _dispatch(sys.argv[1:])
    except StepwatchError as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except Exception as error:
        # Typer's releases differ in where its usage errors are defined.
        if type(error).__name__ == "Abort":
            sys.exit(130)
        if not hasattr(error, "format_message"):
            raise
        command = getattr(getattr(error, "ctx", None), "command_path", "stepwatch")
        _fail(f"{error.format_message()} (see {command} --help)", 2)


def _dispatch(words: list[str]) -> NoReturn:
    if words[:1] == ["run"]:
        from stepwatch.cli.run import run

        run(words[1:])
    from stepwatch.cli.commands import app

    sys.exit(app(words or ["--help"], prog_name="stepwatch", standalone_mode=False) or 0)


def _fail(message: str, status: int) -> NoReturn:
    say(f"stepwatch: {printable(' '.join(message.splitlines()))}")
    sys.exit(status)
