"""Finds what the `id` in an address names: a whole id, a unique prefix of one, or `last`."""

from __future__ import annotations

import contextlib
import re

from stepwatch.client import Client, NotFound, pick
from stepwatch.schema.summaries import IncidentDetail, RunDetail

# Pages refresh each second, and a lab's daemon has too much to list that often.
_WHOLE_ID = re.compile("[0-9a-f]{12,32}")


def run(client: Client, wanted: str) -> RunDetail:
    if _WHOLE_ID.fullmatch(wanted):
        with contextlib.suppress(NotFound):
            return client.run(wanted)
    return client.run(pick(client.runs(), wanted, "run").id)


def incident(client: Client, wanted: str) -> IncidentDetail:
    if _WHOLE_ID.fullmatch(wanted):
        with contextlib.suppress(NotFound):
            return client.incident(wanted)
    return client.incident(pick(client.incidents(), wanted, "incident").id)
