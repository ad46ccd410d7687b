"""The options of the commands that serve the dashboard."""

from __future__ import annotations

from typing import Annotated

import typer

from stepwatch.cli.shared import Webhook, named, reader
from stepwatch.home.paths import Home
from stepwatch.settings import load_choices
from stepwatch.transport import services

Port = Annotated[
    int | None,
    typer.Option(min=1, max=65535, help="The dashboard's port. The default is 8501, or a free port if that is in use."),
]
Browser = Annotated[bool, typer.Option("--browser/--no-browser", help="Open the dashboard in a browser.")]


def demo(
    dashboard: Annotated[
        bool, typer.Option("--dashboard/--no-dashboard", help="Show the result on the dashboard, and keep it running.")
    ] = True,
    port: Port = None,
    browser: Browser = True,
    webhook: Webhook = None,
    on_fault: Annotated[
        str | None,
        typer.Option(
            metavar="recover|skip|report",
            help="Run the second demo, in which a few images are corrupt. With recover, the run is saved.",
        ),
    ] = None,
) -> None:
    """Train a small network that breaks in epoch 3."""
    from stepwatch.cli.demo import WITH_A_BUG, WITH_CORRUPT_DATA, run_demo

    choices = load_choices(name="demo", on_fault=on_fault or "report", capture="full", webhook=webhook)
    run_demo(WITH_CORRUPT_DATA if on_fault else WITH_A_BUG, choices, dashboard, port, browser)


def dashboard(
    incident: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="Open this incident's page.", show_default=False)
    ] = None,
    host: Annotated[
        str,
        typer.Option(metavar="ADDRESS", help="The address to listen on. Set STEPWATCH_TOKEN unless it is localhost."),
    ] = services.LOOPBACK,
    port: Port = None,
    browser: Browser = True,
) -> None:
    """Open the dashboard. It runs until you press Ctrl-C."""
    from stepwatch.cli.dashboard import serving

    path = "" if incident is None else services.incident_path(named(reader().incidents(), incident, "incident").id)
    with serving(Home.current(), port, host) as page:
        page.show(path, browser)
