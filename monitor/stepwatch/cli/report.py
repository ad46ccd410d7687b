"""`stepwatch report`: one incident as one file."""

from __future__ import annotations

from pathlib import Path

from stepwatch.cli.output import opened
from stepwatch.cli.shared import named, reader
from stepwatch.errors import StepwatchError
from stepwatch.report import story
from stepwatch.report.html import as_html
from stepwatch.report.markdown import as_markdown

_FORMATS = {".html": as_html, ".htm": as_html, ".md": as_markdown}


def write_report(wanted: str, output: Path | None) -> None:
    render = _FORMATS.get(output.suffix.lower()) if output else as_markdown
    if render is None:
        raise StepwatchError(f"--output must end in .html or .md, and {output} does not")
    source = reader()
    detail = source.incident(named(source.incidents(), wanted, "incident").id)
    text = render(detail, story.lead_up(source, detail), story.saved_batch(source, detail))
    if output is None:
        print(text, end="")
        return
    with opened(output) as file:
        file.write(text.encode(errors="backslashreplace"))
