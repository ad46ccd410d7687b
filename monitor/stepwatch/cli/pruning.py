"""`stepwatch prune`: deletes runs, and applies the home's limits at once."""

from __future__ import annotations

import dataclasses
import time

from stepwatch.cleanup import tidying
from stepwatch.cli.shared import named
from stepwatch.client import Client
from stepwatch.errors import StepwatchError
from stepwatch.home.paths import Home, daemon_url
from stepwatch.schema.records import RunSummary
from stepwatch.settings import load_limits
from stepwatch.text.explanation import printable, size_text

ANSWER_SECONDS = 3600


def prune(wanted: list[str], days: float | None, dry_run: bool, force: bool) -> None:
    if wanted and days is not None:
        raise StepwatchError("name runs or give --older-than, not both")
    if dry_run and not wanted and days is None:
        raise StepwatchError("--dry-run lists the runs that would be deleted; name runs or give --older-than")
    home = Home.current()
    limits, client = load_limits(home), dataclasses.replace(Client.start(home), timeout=ANSWER_SECONDS)
    chosen = _chosen(client.runs(), wanted, days, force)
    incidents = client.incidents() if chosen else []
    for run in chosen:
        if not dry_run:
            client.remove_run(run.id)
            # A daemon elsewhere has deleted only its own copies.
            tidying.remove_run_files(home, run.id, [incident.id for incident in incidents if incident.run == run.id])
        print(printable(f"{'would delete' if dry_run else 'deleted'} {run.id[:8]} {run.name}"))
    if days is not None and not chosen:
        print(f"no run ended more than {days:g} days ago")
    if not dry_run:
        if daemon_url():
            tidying.tidy_files(home, limits)
        sizes = client.tidy()
        print(f"history takes {size_text(sizes['history_bytes'])}, and snapshots {size_text(sizes['snapshot_bytes'])}")


def _chosen(runs: list[RunSummary], wanted: list[str], days: float | None, force: bool) -> list[RunSummary]:
    if days is not None:
        before = time.time() - days * tidying.DAY
        return [run for run in runs if (force or run.status != "running") and (run.ended or run.started) < before]
    chosen = {run.id: run for run in (named(runs, name, "run") for name in wanted)}
    for run in chosen.values():
        if run.status == "running" and not force:
            raise StepwatchError(f"run {run.id[:8]} has not ended; add --force to delete it all the same")
    return list(chosen.values())
