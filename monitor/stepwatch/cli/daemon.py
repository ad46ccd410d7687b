"""`stepwatch daemon` and its subcommands."""

from __future__ import annotations

from typing import Annotated

import typer

from stepwatch import services
from stepwatch.cli.shared import Webhook
from stepwatch.client import Client
from stepwatch.errors import StepwatchError
from stepwatch.explanation import say
from stepwatch.home import Home
from stepwatch.settings import check_url

daemon = typer.Typer(invoke_without_command=True, rich_markup_mode=None)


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


@daemon.command("status")
def daemon_status() -> None:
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
