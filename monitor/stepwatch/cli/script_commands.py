"""The commands that start the user's script."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from stepwatch.cli import launching
from stepwatch.cli.shared import AsJson, Webhook, print_json, read_records
from stepwatch.home import Home
from stepwatch.settings import load_settings


def run(
    target: Annotated[list[str] | None, typer.Argument(metavar="SCRIPT [ARGS] | -m MODULE [ARGS] | -- COMMAND")] = None,
    name: Annotated[str | None, typer.Option(help="The run's name. By default, the script's.")] = None,
    on_fault: Annotated[str | None, typer.Option(metavar="report|stop|skip", help="What to do about a fault.")] = None,
    capture: Annotated[str | None, typer.Option(metavar="full|indices|none", help="What a snapshot may hold.")] = None,
    webhook: Webhook = None,
    valid: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=LOW..HIGH", help="A batch field's valid range.")
    ] = None,
    rule: Annotated[
        list[str] | None, typer.Option(metavar="RULE=off|N", help="Silence a rule, or ask for N times the evidence.")
    ] = None,
) -> None:
    """Run a training script as `python` would, and watch it."""
    from stepwatch.cli import supervisor
    from stepwatch.cli.alerts import warn_of_mistakes

    words = target or []
    # The parser drops the `--`, and it alone tells a command from a script.
    is_command = sys.argv[-len(words) - 1 :][:1] == ["--"]
    launched = launching.parse_target(words, is_command)
    tables = {"valid": ",".join(valid or ()), "rules": ",".join(rule or ())}
    warn_of_mistakes(Home.current())
    status = supervisor.supervise(
        launched, lambda: load_settings(name=name, on_fault=on_fault, capture=capture, webhook=webhook, **tables)
    )
    launching.exit_like(status)


def replay(
    incident_id: Annotated[
        str, typer.Argument(metavar="ID", help="An incident's id, a prefix, `last`, or a snapshot's folder.")
    ],
    script: Annotated[
        list[str] | None, typer.Argument(metavar="[-- SCRIPT [ARGS]]", help="Run this, not the recorded command.")
    ] = None,
    as_json: AsJson = False,
    pdb: Annotated[bool, typer.Option("--pdb", help="Stop in the debugger at the guilty op.")] = False,
    refetch: Annotated[
        bool, typer.Option("--refetch", help="Load the same samples afresh, to test a data fix.")
    ] = False,
    scan: Annotated[bool, typer.Option("--scan", help="List every sample that has the same defect.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before starting the script.")] = False,
) -> None:
    """Start the script, run the step that failed from its snapshot, and exit."""
    from stepwatch.cli import replay as replaying

    home = Home.current()
    folder = replaying.snapshot_of(home, incident_id, lambda: read_records()[1])
    result = replaying.replay(home, folder, script, ask=not yes, pdb=pdb, refetch=refetch, scan=scan)
    print_json(result) if as_json else print(replaying.describe(result))
    raise typer.Exit(1 if result.verdict == "could not reproduce" else 0)
