"""`stepwatch alerts` and its subcommands."""

from __future__ import annotations

from typing import Annotated

import typer

from stepwatch.cli.shared import AsJson, print_json
from stepwatch.home.paths import Home
from stepwatch.text.explanation import printable, say

alerts = typer.Typer(rich_markup_mode=None, help="Test the delivery of alerts.")


@alerts.command()
def test(
    name: Annotated[
        str | None, typer.Argument(help="The name of a destination in alerts.toml. The default is all destinations.")
    ] = None,
    webhook: Annotated[
        str | None, typer.Option(metavar="URL", help="Test this URL instead of the destinations.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Send a test message to each destination. The exit status is 1 if any message fails."""
    from stepwatch.daemon.alerts.destinations import FILE, is_exposed
    from stepwatch.daemon.alerts.send_test import try_destinations

    home = Home.current().prepare()
    results, problems = try_destinations(home, name, webhook)
    for problem in problems:
        say(f"stepwatch: {printable(problem)}")
    if is_exposed(home):
        say(f"stepwatch: other users can read {home.root / FILE}; run chmod 600 on it")
    if as_json:
        print_json(results)
    else:
        for result in results:
            print(printable(str(result)))
    if problems or any(result.failure for result in results):
        raise typer.Exit(1)
