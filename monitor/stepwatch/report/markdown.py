"""An incident as Markdown for a bug report. Users' text appears only in code blocks, and the samples are left out."""

from __future__ import annotations

import itertools
import re

from stepwatch.report import stacks
from stepwatch.report.story import LeadUp
from stepwatch.report.view import BatchView
from stepwatch.schema.summaries import IncidentDetail, Spread, Stretch
from stepwatch.text.explanation import explain, moment, number, other_origin, printable

# Back from the incident: the last steps one by one, and ever more of the earlier ones together.
_DISTANCES = (256, 128, 64, 32, 16, 8, 4, 3, 2, 1, 0)
_COLUMNS = {"loss": "loss", "gradient_norm": "gradient norm", "learning_rate": "learning rate"}


def as_markdown(detail: IncidentDetail, lead_up: LeadUp, batch: BatchView | str) -> str:
    incident = detail.incident
    sections = [f"# stepwatch incident {incident.id[:8]}", _code(f"run: {incident.run_name}\n{explain(incident)}")]
    if incident.context and incident.context_start is not None:
        lines = [
            f"{'>' if line == incident.line else ' '} {line:>4}  {text}".rstrip()
            for line, text in enumerate(incident.context, incident.context_start)
        ]
        sections += ["## Source", _code("\n".join(lines))]
    if origin := other_origin(incident):
        sections += ["## Where it arose", _code(f"{origin.file}\n> {origin.line:>4}  {origin.source}")]
    if incident.stacks:
        threads = (
            "\n".join([group.title, *(f"  {call.place} in {call.function}" for call in group.calls)])
            for group in stacks.grouped(incident)
        )
        sections += ["## Stacks", "The innermost call comes first.", _code("\n\n".join(threads))]
    if detail.earlier:
        lines = [f"{moment(other)}: {other.severity}[{other.rule}] {other.summary}" for other in detail.earlier]
        sections += ["## Earlier in this run", _code("\n".join(lines))]
    if stretches := [stretch for stretch in lead_up.curves.stretches if stretch.first <= incident.step]:
        sections += ["## Steps before it", "The highest values in each range of steps.", _table(stretches)]
    described = batch if isinstance(batch, str) else "\n".join(f"field {n}: {t}, {s}" for n, t, s in batch.fields)
    return "\n\n".join([*sections, "## Batch", _code(described)]) + "\n"


def _table(stretches: list[Stretch]) -> str:
    rows = [["steps", *_COLUMNS.values()], ["---:"] * (len(_COLUMNS) + 1)]
    for further, nearer in itertools.pairwise(_DISTANCES):
        if some := stretches[-further : -nearer or None]:
            first, last = some[0].first, some[-1].last
            cells = [
                _highest([stretch.values[name] for stretch in some if name in stretch.values]) for name in _COLUMNS
            ]
            rows.append([str(last) if first == last else f"{first}-{last}", *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _highest(spreads: list[Spread]) -> str:
    if any(spread.nan or spread.inf for spread in spreads):
        return "NaN" if any(spread.nan for spread in spreads) else "Inf"
    return number(max(spread.max for spread in spreads)) if spreads else ""


def _code(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{printable(text)}\n{fence}"
