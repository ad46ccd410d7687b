"""Each command's options, and a call to whatever does its work."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from stepwatch import services
from stepwatch.cli import launching
from stepwatch.client import Client, pick
from stepwatch.errors import StepwatchError
from stepwatch.explanation import explain, say
from stepwatch.home import Home
from stepwatch.records import Incident, RunSummary, to_json
from stepwatch.settings import check_url, load_settings

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    help="A flight recorder for PyTorch training.",
)
daemon = typer.Typer(invoke_without_command=True, rich_markup_mode=None)
app.add_typer(daemon, name="daemon")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]
IncidentId = Annotated[str, typer.Argument(metavar="ID", help="An incident's id, a unique prefix of one, or `last`.")]
Webhook = Annotated[str | None, typer.Option(metavar="URL", help="Post each incident as JSON to this URL.")]
DashboardPort = Annotated[int | None, typer.Option(min=1, max=65535, help="The dashboard's port: 8501, or a free one.")]
Browser = Annotated[bool, typer.Option("--browser/--no-browser", help="Open the dashboard in a browser.")]


@app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
def run(
    target: Annotated[list[str] | None, typer.Argument(metavar="SCRIPT [ARGS] | -m MODULE [ARGS] | -- COMMAND")] = None,
    name: Annotated[str | None, typer.Option(help="The run's name. By default, the script's.")] = None,
    on_fault: Annotated[str | None, typer.Option(metavar="report|stop|skip", help="What to do about a fault.")] = None,
    capture: Annotated[str | None, typer.Option(metavar="full|indices|none", help="What a snapshot may hold.")] = None,
    webhook: Webhook = None,
) -> None:
    """Run a training script as `python` would, and watch it."""
    from stepwatch.cli import supervisor

    words = target or []
    # The parser drops the `--`, and it alone tells a command from a script.
    is_command = sys.argv[-len(words) - 1 :][:1] == ["--"]
    launched = launching.parse_target(words, is_command)
    status = supervisor.supervise(
        launched, lambda: load_settings(name=name, on_fault=on_fault, capture=capture, webhook=webhook)
    )
    launching.exit_like(status)


@app.command()
def demo(
    dashboard: Annotated[bool, typer.Option("--dashboard/--no-dashboard", help="Leave the dashboard open.")] = True,
    port: DashboardPort = None,
    browser: Browser = True,
    webhook: Webhook = None,
) -> None:
    """Train a small network that breaks in epoch 3, and show what stepwatch finds."""
    from stepwatch.cli.demo import run_demo

    run_demo(load_settings(name="demo", on_fault="report", capture="full", webhook=webhook), dashboard, port, browser)


@app.command()
def dashboard(port: DashboardPort = None, browser: Browser = True) -> None:
    """Open the dashboard, and keep it up until Ctrl-C."""
    from stepwatch.cli.dashboard import serving

    with serving(Home.current(), port) as page:
        page.show("", browser)


@app.command()
def runs(as_json: AsJson = False) -> None:
    """List the runs, oldest first."""
    from stepwatch.cli.tables import print_runs

    found = _read()[0]
    _print_json(found) if as_json else print_runs(found)


@app.command()
def incidents(as_json: AsJson = False) -> None:
    """List the faults and warnings, oldest first."""
    from stepwatch.cli.tables import print_incidents

    found = _read()[1]
    _print_json(found) if as_json else print_incidents(found)


@app.command()
def show(incident_id: IncidentId, as_json: AsJson = False) -> None:
    """Explain one incident."""
    incident = pick(_read()[1], incident_id, "incident")
    if as_json:
        _print_json(incident)
        return
    print(explain(incident, services.incident_link(Home.current(), incident.id)))
    if incident.snapshot:
        print(f"  snapshot: {incident.snapshot}")


@app.command()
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
    folder = replaying.snapshot_of(home, incident_id, lambda: _read()[1])
    result = replaying.replay(home, folder, script, ask=not yes, pdb=pdb, refetch=refetch, scan=scan)
    _print_json(result) if as_json else print(replaying.describe(result))
    raise typer.Exit(1 if result.verdict == "could not reproduce" else 0)


@daemon.callback()
def serve(
    context: typer.Context,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1. By default, a free one.")] = 0,
    webhook: Webhook = None,
) -> None:
    """Run the daemon in the foreground. Watching starts one by itself, so this is rarely needed."""
    if context.invoked_subcommand is None:
        from stepwatch.daemon.server import Daemon

        Daemon(Home.current(), webhook and check_url(webhook, "--webhook")).serve(port)


@daemon.command()
def status() -> None:
    """Say whether the daemon is up. The exit status is 1 if it is not."""
    client = Client.find(Home.current())
    if client is None:
        print("the daemon is not running")
        raise typer.Exit(1)
    found = client.status()
    print(f"the daemon is running at {client.url} (process {found['pid']}, {found['alerts_waiting']} alerts waiting)")


@daemon.command()
def stop() -> None:
    """Stop this home's daemon."""
    address = services.find(Home.current(), "daemon")
    if address is None:
        say("the daemon is not running")
        return
    Client(address.url, address.token).stop()
    if not services.wait_for_exit(address):
        raise StepwatchError(f"the daemon (process {address.pid}) has not stopped")
    say("the daemon has stopped")


def _read() -> tuple[Sequence[RunSummary], Sequence[Incident]]:
    from stepwatch.offline import OfflineReader

    home = Home.current()
    reader = Client.find(home) or OfflineReader(home)
    return reader.runs(), reader.incidents()


def _print_json(value: object) -> None:
    # ASCII, so that it parses whatever the console's code page is.
    print(json.dumps(json.loads(to_json(value)), indent=2))
