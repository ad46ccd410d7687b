"""The options of `stepwatch run`. They are read with argparse, since loading typer would delay every script."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import NoReturn

from stepwatch.cli.supervise import launching, supervisor
from stepwatch.errors import UsageError, suggestion
from stepwatch.settings import load_choices

_OPTIONS = {
    "--name": ("NAME", "The name of the run. The default is the name of the script."),
    "--on-fault": (
        "report|stop|skip|recover",
        "What to do when a fault is found: only report it (the default), stop the run, or skip the bad batch. "
        "With recover, also drop loss spikes, leave bad samples out and roll back harmed weights.",
    ),
    "--capture": (
        "full|indices|none",
        "What to save of a failing batch: its content (the default), only its dataset indices, or nothing.",
    ),
    "--exclude": ("12,57|FILE", "Never train on these samples: their indices, or a file with one on each line."),
    "--webhook": ("URL", "Send each incident to this webhook URL."),
    "--valid": ("FIELD=LOW..HIGH", "The valid range of a batch field, such as image=0..1. You can repeat it."),
    "--rule": ("RULE=off|N", "Turn a rule off, or tune it: 2 makes a warning half as sensitive. You can repeat it."),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see stepwatch run --help)")


def run(words: Sequence[str]) -> NoReturn:
    own = _count_own(words)
    given, rest = _parser().parse_args(words[:own]), list(words[own:])
    is_command = rest[:1] == ["--"]
    target = launching.parse_target(rest[is_command:], is_command)
    options = {name: values[-1] for name, values in vars(given).items() if values and name != "rule"}
    options |= {"valid": ",".join(given.valid or ()), "rules": ",".join(given.rule or ()), "exclude": given.exclude}
    launching.exit_like(supervisor.supervise(target, lambda: load_choices(**options)))


def _count_own(words: Sequence[str]) -> int:
    """Ours come first. From the first word that is not ours, all belong to Python or to the script."""
    count = 0
    while count < len(words) and words[count] != "--" and (words[count].startswith("--") or words[count] == "-h"):
        option, equals, _ = words[count].partition("=")
        if option in ("-h", "--help"):
            return count + 1
        if option not in _OPTIONS:
            raise UsageError(f"no such option: {option}; {suggestion(option, list(_OPTIONS))}")
        count += 1 if equals else 2
    return count


def _parser() -> _Parser:
    parser = _Parser(
        usage="stepwatch run [OPTIONS] SCRIPT [ARGS] | -m MODULE [ARGS] | -- COMMAND",
        description="Run a training script as `python` would, and watch it.",
    )
    for option, (metavar, meaning) in _OPTIONS.items():
        parser.add_argument(option, metavar=metavar, help=meaning, action="append")
    return parser
