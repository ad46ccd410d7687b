"""The options, the reading and the JSON output that several commands have in common."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from stepwatch.client import PAST_DAMAGE, Client, Identified, NotFound, pick
from stepwatch.home.paths import Home
from stepwatch.schema.records import Incident, RunSummary, to_json
from stepwatch.text.explanation import printable, say

if TYPE_CHECKING:
    from stepwatch.daemon.offline import OfflineReader

RUN_HELP = "A run's id, the first characters of its id, or `last`."
RunOrLast = Annotated[str, typer.Argument(metavar="[RUN]", help=RUN_HELP)]
AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout, for use in scripts.")]
Webhook = Annotated[str | None, typer.Option(metavar="URL", help="Send each incident to this webhook URL.")]


def reader() -> Client | OfflineReader:
    """It warns on stderr if records may be missing."""
    source = quiet_reader()
    if notice := damage_notice(source):
        say(f"stepwatch: {notice}")
    return source


def quiet_reader() -> Client | OfflineReader:
    home = Home.current()
    if client := Client.find(home):
        return client
    from stepwatch.daemon.offline import OfflineReader

    return OfflineReader(home)


def damage_notice(source: Client | OfflineReader) -> str | None:
    if isinstance(source, Client):
        return source.damage_notice()
    if source.damage:
        return printable(
            f"the database {Home.current().database} is damaged ({source.damage}), so records may be missing; "
            "the next daemon salvages what it can"
        )
    return PAST_DAMAGE if source.damaged_copies() else None


def read_records() -> tuple[Sequence[RunSummary], Sequence[Incident]]:
    source = reader()
    return source.runs(), source.incidents()


def named(records: Sequence[Identified], wanted: str, noun: str) -> Identified:
    """People try a run's name, or a run's id for an incident's."""
    try:
        return pick(records, wanted, noun)
    except NotFound as error:
        raise NotFound(f"{error}; `stepwatch {noun}s` lists their ids" if records else str(error)) from None


def print_json(value: object) -> None:
    # ASCII, so that it parses whatever the console's code page is.
    print(json.dumps(json.loads(to_json(value)), indent=2))
