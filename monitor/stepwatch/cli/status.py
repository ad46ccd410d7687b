"""`stepwatch status`: the verdicts on the runs in progress, in a terminal."""

from __future__ import annotations

import contextlib
import time

from rich.console import Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.text import Text

from stepwatch.cli.shared import damage_notice, quiet_reader, reader
from stepwatch.cli.tables import NO_RUNS, show
from stepwatch.client import DaemonUnavailable
from stepwatch.report.wording import latest_loss, pace, silence, time_left
from stepwatch.schema.summaries import State, Verdict
from stepwatch.text.explanation import moment, printable, progress

REFRESH_SECONDS = 1
_STYLES: dict[State, str] = {
    "healthy": "green",
    "warned": "yellow",
    "stalled": "yellow",
    "faulted": "red",
    "killed": "red",
    "finished": "default",
    "interrupted": "default",
    "preempted": "default",
}


def current_verdicts() -> list[Verdict]:
    return _current(reader().verdicts())


def _current(verdicts: list[Verdict]) -> list[Verdict]:
    """Those on the runs in progress; with none in progress, that on the latest run."""
    return [verdict for verdict in verdicts if verdict.run.status == "running"] or verdicts[-1:]


def print_status() -> None:
    show(_screen(current_verdicts()))


def watch_status() -> None:
    with contextlib.suppress(KeyboardInterrupt), Live(auto_refresh=False) as live:
        while True:
            try:
                source = quiet_reader()
                notices = [Text(notice)] if (notice := damage_notice(source)) else []
                live.update(Group(*notices, _screen(_current(source.verdicts()))), refresh=True)
            except DaemonUnavailable as error:
                live.update(Text(f"{error}; trying again"), refresh=True)
            time.sleep(REFRESH_SECONDS)


def _screen(verdicts: list[Verdict]) -> RenderableType:
    lines: list[RenderableType] = [] if verdicts else [Text(NO_RUNS)]
    indent = max(map(len, ["finished", *(verdict.label for verdict in verdicts)])) + 2
    for verdict in verdicts:
        run, finding = verdict.run, verdict.finding
        facts = [
            progress(run),
            None if run.loss is None else f"loss {latest_loss(run)}",
            _activity(verdict),
            time_left(verdict),
        ]
        state = (verdict.label.ljust(indent), f"bold {_STYLES[verdict.state]}")
        lines.append(Text.assemble(state, (printable(run.name), "bold"), "  ", ", ".join(filter(None, facts))))
        if finding:
            text = f"{finding.severity}[{finding.rule}] {moment(finding)}: {finding.summary}"
            if finding.resolved_at is not None:
                text += f" ({'withdrawn' if finding.presumed else 'ended'} at step {finding.resolved_at:,})"
            text += f"\nnext: stepwatch show {finding.id[:8]}"
            lines.append(Padding(Text(printable(text)), (0, 0, 0, indent), expand=False))
    return Group(*lines)


def _activity(verdict: Verdict) -> str:
    if verdict.run.status == "running":
        return silence(verdict) or pace(verdict.steps_per_second)
    return f"ended ({verdict.run.status})" if verdict.label == verdict.state else "no longer heard from"
