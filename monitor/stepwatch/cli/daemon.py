"""`stepwatch daemon` and its subcommands."""

from __future__ import annotations

import time
from typing import Annotated

import typer

from stepwatch.cli.shared import Webhook
from stepwatch.client import PAST_DAMAGE, Client
from stepwatch.errors import StepwatchError
from stepwatch.home import lease
from stepwatch.home.paths import Home
from stepwatch.settings import check_url
from stepwatch.text.explanation import printable, say
from stepwatch.transport import services

STOP_SECONDS = 90
"""NFS may hide a new file for a minute."""

daemon = typer.Typer(invoke_without_command=True, rich_markup_mode=None)


@daemon.callback()
def serve(
    context: typer.Context,
    host: Annotated[
        str,
        typer.Option(metavar="ADDRESS", help="The address to listen on. Set STEPWATCH_TOKEN unless it is localhost."),
    ] = services.LOOPBACK,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on. 0 chooses a free port.")] = 0,
    webhook: Webhook = None,
) -> None:
    """Run the daemon, which stores runs and sends alerts.

    It stays in the foreground. You rarely need this command: a watched script starts a temporary daemon by itself.
    """
    if context.invoked_subcommand is None:
        from stepwatch.daemon.server import Daemon

        Daemon(Home.current(), webhook and check_url(webhook, "--webhook")).serve(port, host)


@daemon.command("status")
def daemon_status() -> None:
    """Show whether the daemon is running. The exit status is 1 if it is not."""
    client = Client.find(Home.current())
    if client is None and (holder := lease.holder_elsewhere(Home.current())):
        print(printable(f"the daemon is running on {holder.host}, and reads this data directory's spool"))
        from stepwatch.daemon.storage import database

        if database.damaged_copies(Home.current().database):
            print(PAST_DAMAGE)
        return
    if client is None:
        print("the daemon is not running")
        raise typer.Exit(1)
    found = client.status()
    print(f"the daemon is running at {client.url} (process {found['pid']}, {found['alerts_waiting']} alerts waiting)")
    if dropped := found["dropped_deliveries"]:
        print(f"dropped deliveries: {dropped:,}; see *.refused and *.expired in its spool")
    if found.get("damaged_databases"):
        print(PAST_DAMAGE)


@daemon.command()
def stop() -> None:
    """Stop the daemon of this data directory (STEPWATCH_HOME)."""
    home = Home.current()
    if address := services.find(home, "daemon"):
        Client(address.url, address.token).stop()
        if not services.wait_for_exit(address):
            raise StepwatchError(f"the daemon (process {address.pid}) has not stopped")
    elif holder := lease.holder_elsewhere(home):
        lease.ask_to_stop(home)
        deadline = time.monotonic() + STOP_SECONDS
        while lease.holder_elsewhere(home):
            if time.monotonic() > deadline:
                raise StepwatchError(f"the daemon on {holder.host} has not stopped")
            time.sleep(0.2)
    else:
        say("the daemon is not running")
        return
    say("the daemon has stopped")
