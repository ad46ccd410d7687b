"""`stepwatch diff` and `stepwatch trials`: what differs between two runs, or between the trials of one."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec
import typer

from stepwatch.cli.shared import RUN_HELP, AsJson, RunOrLast, named, print_json, reader
from stepwatch.errors import StepwatchError
from stepwatch.report import wording
from stepwatch.report.final_values import final_values
from stepwatch.schema.records import RunSummary
from stepwatch.schema.summaries import Difference, Side
from stepwatch.text import differences
from stepwatch.text.explanation import number, printable


def diff(
    first: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help=f"{RUN_HELP} Add :N for its trial N.", show_default=False)
    ] = None,
    second: Annotated[str, typer.Argument(metavar="[RUN]", help="The run to compare it with.")] = "last",
    as_json: AsJson = False,
) -> None:
    """Show what differs between two runs. By default, the last two."""
    source = reader()
    runs = source.runs()
    if first is None and len(runs) < 2:
        raise StepwatchError(f"there must be two runs to compare, and there {'is one' if runs else 'are none'}")
    (old, old_trial), (new, new_trial) = _chosen(runs, runs[-2].id if first is None else first), _chosen(runs, second)
    if (old, old_trial) == (new, new_trial):
        raise StepwatchError(f"both runs are {new[:8]}; name two different runs, or none for the last two")
    found = source.difference(old, new, old_trial, new_trial)
    finals = [final_values(source, side.run.id, side.trial) for side in (found.first, found.second)]
    if as_json:
        print_json(msgspec.structs.asdict(found) | {"final": dict(zip(("first", "second"), finals, strict=True))})
    else:
        print(printable("\n".join(_lines(found, finals))))


def trials(run: RunOrLast = "last", as_json: AsJson = False) -> None:
    """List the trials of a sweep that ran in one process. Each has its final values and settings."""
    from stepwatch.cli.tables import print_trials

    source = reader()
    chosen = named(source.runs(), run, "run").id
    found = source.trials(chosen)
    finals = [final_values(source, chosen, trial) for trial in found]
    if as_json:
        print_json([msgspec.structs.asdict(t) | {"final": final} for t, final in zip(found, finals, strict=True)])
    else:
        print_trials(found, finals)


def _chosen(runs: Sequence[RunSummary], text: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(.*):([0-9]{1,9})", text)
    return named(runs, match[1] if match else text, "run").id, int(match[2]) if match else None


def _lines(found: Difference, finals: Sequence[dict[str, float]]) -> Iterator[str]:
    yield f"--- {_heading(found.first)}"
    yield f"+++ {_heading(found.second)}"
    if unknown := [side.run.id[:8] for side in (found.first, found.second) if not side.run.config]:
        yield f"\nsettings and source: none are recorded for {' or '.join(unknown)}"
    else:
        yield "\nsettings:" + " no recorded setting differs" * (not found.settings)
        yield from (f"  {differences.setting_text(change)}" for change in found.settings)
        yield "\nsource:" + " no recorded file differs" * (not found.sources)
    for change in found.sources:
        yield f"  {differences.source_text(change)}"
        yield from (f"    {line}".rstrip() for line in change.lines)
    yield f"\n{wording.parting(found)}"
    if names := [*dict.fromkeys([*finals[0], *finals[1]])]:
        yield "\nfinal values:"
    for name in names:
        old, new = (number(final[name]) if name in final else "not recorded" for final in finals)
        yield f"  {name} was {old}, now {new}" if old != new else f"  {name} is {new} in both"


def _heading(side: Side) -> str:
    run, trial = side.run, side.trial
    if trial:
        return f"{run.id[:8]}:{trial.number}  {run.name}, steps {trial.first_step:,} to {trial.last_step:,}"
    which = f"; the settings are those of the last of its {run.trials} trials" if run.trials > 1 else ""
    return f"{run.id[:8]}  {run.name}, {run.status} at step {run.step:,}{which}"
