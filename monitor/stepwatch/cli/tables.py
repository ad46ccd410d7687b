"""Runs and incidents as tables for the terminal."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from stepwatch.report.wording import latest_loss
from stepwatch.schema.records import Config, Incident, RunSummary
from stepwatch.schema.summaries import Trial
from stepwatch.text import differences
from stepwatch.text.explanation import number, printable

MOST_SETTINGS = 3
NO_RUNS = "no runs yet; start one with: stepwatch run train.py"


def print_runs(runs: Sequence[RunSummary]) -> None:
    varied = differences.telling_apart(runs)
    is_varied = any(varied.values())
    rows = [
        (
            r.id[:8],
            _when(r.started),
            r.status,
            r.epoch,
            r.step,
            latest_loss(r) or None,
            r.faults,
            r.warnings,
            r.name + (f" ({r.trials} trials)" if r.trials > 1 else ""),
            *[_settings(r.config, varied[r.id])] * is_varied,
        )
        for r in runs
    ]
    headers = (
        "id",
        "started",
        "status",
        "epoch",
        "step",
        "loss",
        "faults",
        "warnings",
        "name",
        *["settings"] * is_varied,
    )
    _print(headers, rows, NO_RUNS)
    for run in runs:
        if run.dropped_steps:
            print(f"{run.id[:8]}: {run.dropped_steps:,} step records were dropped on their way to the daemon")


def print_trials(trials: Sequence[Trial], finals: Sequence[dict[str, float]]) -> None:
    names, values = (
        differences.distinguishing([trial.config for trial in trials]),
        [*dict.fromkeys(name for f in finals for name in f)][:4],
    )
    rows = [
        (
            trial.number,
            f"{trial.first_step}-{trial.last_step}",
            *(number(final[name]) if name in final else None for name in values),
            _settings(trial.config, names),
        )
        for trial, final in zip(trials, finals, strict=True)
    ]
    _print(("trial", "steps", *map(printable, values), "settings"), rows, "this run has recorded no settings")


def print_incidents(incidents: Sequence[Incident]) -> None:
    rows = [(i.id[:8], i.run_name, f"{i.severity}[{i.rule}]", i.step, i.summary) for i in incidents]
    _print(("id", "run", "rule", "step", "summary"), rows, "no incidents")


def _settings(config: Config, names: Sequence[str]) -> str:
    return " ".join(differences.pairs(config, names)[:MOST_SETTINGS])


def _print(headers: Sequence[str], rows: Sequence[Sequence[object]], if_empty: str) -> None:
    if not rows:
        print(if_empty)
        return
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, no_wrap=header not in ("name", "summary", "run", "settings"), overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if cell is None else printable(str(cell))) for cell in row))
    show(table)


def show(content: RenderableType) -> None:
    if sys.stdout.isatty():
        Console().print(content)
        return
    # In a pipe, one record is one line, and nothing pads it.
    for line in Console(width=10_000).render_lines(content, pad=False):
        print("".join(segment.text for segment in line).rstrip())


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))
