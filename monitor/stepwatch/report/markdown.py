"""An incident as Markdown for a bug report. Users' text appears only in code blocks, and no sample's values do."""

from __future__ import annotations

import re

from stepwatch.explanation import explain, number, printable
from stepwatch.report.batch import BatchView
from stepwatch.report.story import LeadUp
from stepwatch.summaries import IncidentDetail, Spread

LEAD_UP_ROWS = 12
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
    if detail.earlier:
        lines = [f"step {other.step}: {other.severity}[{other.rule}] {other.summary}" for other in detail.earlier]
        sections += ["## Earlier in this run", _code("\n".join(lines))]
    if stretches := [stretch for stretch in lead_up.curves.stretches if stretch.first <= incident.step]:
        rows = [["step", *_COLUMNS.values()], ["---:"] * (len(_COLUMNS) + 1)]
        # Ever longer strides back in time: the last steps in detail, and the earlier ones for comparison.
        distances = [round(1.6**n) - 1 for n in range(LEAD_UP_ROWS)]
        for stretch in [stretches[-1 - d] for d in sorted(set(distances), reverse=True) if d < len(stretches)]:
            rows.append([str(stretch.last), *(_cell(stretch.values.get(name)) for name in _COLUMNS)])
        sections += ["## Lead-up", "\n".join(f"| {' | '.join(row)} |" for row in rows)]
    described = batch if isinstance(batch, str) else "\n".join(f"field {n}: {t}, {s}" for n, t, s in batch.fields)
    return "\n\n".join([*sections, "## Batch", _code(described)]) + "\n"


def _cell(spread: Spread | None) -> str:
    if spread is None:
        return ""
    return "NaN" if spread.nan else "Inf" if spread.inf else number(spread.max)


def _code(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{printable(text)}\n{fence}"
