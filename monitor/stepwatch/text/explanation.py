"""An incident as text. The terminal, `stepwatch show` and the note on an exception share it."""

from __future__ import annotations

import contextlib
import math
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from stepwatch.schema.records import Action, Incident, RunSummary, SourceLine

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LISTED = 8


def explain(incident: Incident, link: str | None = None, *, is_shown: bool = False) -> str:
    """`is_shown` is for `stepwatch show`, which need not suggest itself."""
    lines = [f"{incident.severity}[{incident.rule}] {moment(incident)}: {incident.summary}"]
    if incident.file:
        lines.append(f"  at {short_path(incident.file)}:{incident.line}  {incident.source or ''}".rstrip())
    if inside := op_and_module(incident):
        lines.append(f"  in {inside}")
    if culprit := samples_text(incident):
        lines.append(f"  {culprit}")
    lines += [f"  {fact}" for fact in facts(incident)]
    lines.append("  fix: " + incident.fix.replace("\n", "\n       "))
    command = next_command(incident)
    offered = [] if is_shown and command.startswith("stepwatch show") else [command]
    lines.append(f"  next: {'    '.join([*offered, link or 'stepwatch dashboard'])}")
    return printable("\n".join(lines))


def next_command(incident: Incident) -> str:
    if incident.snapshot and (incident.severity == "fault" or incident.replayable):
        if incident.interactive:
            return f'stepwatch.load_snapshot("{incident.id[:8]}")'
        if incident.replayable is not False:
            return f"stepwatch replay {incident.id[:8]}"
    return f"stepwatch show {incident.id[:8]}"


def moment(incident: Incident) -> str:
    step = f"step {incident.step}" if incident.phase == "train" else f"evaluation after step {incident.step}"
    if incident.update not in (None, incident.step):
        step += f" (update {incident.update})"
    epoch = "" if incident.epoch is None else f"epoch {incident.epoch}, "
    return (f"rank {incident.rank}, " if incident.rank or incident.ranks else "") + epoch + step


def progress(run: RunSummary) -> str:
    update = "" if run.update in (None, run.step) else f" (update {run.update:,})"
    return ("" if run.epoch is None else f"epoch {run.epoch}, ") + f"step {run.step:,}{update}"


def op_and_module(incident: Incident) -> str:
    return ", ".join(f"{what} {name}" for what, name in (("op", incident.op), ("module", incident.module)) if name)


def samples_text(incident: Incident) -> str | None:
    if incident.suspects:
        return f"a guess at the cause, likeliest first: {listed('sample', incident.suspects)}"
    if not incident.rows and incident.sample_names and not incident.samples:
        return f"it was reading {_some(incident.sample_names)}"
    if not incident.rows:
        return f"in flight: {listed('sample', incident.samples)}" if incident.samples else None
    place = f"{listed('row', incident.rows)} of the batch" + (f", field {incident.field}" if incident.field else "")
    if incident.occurrences > 1 and len(incident.samples) > len(incident.rows):
        place = f"the first time, {place}"
    text = f"{listed('sample', incident.samples)} ({place})" if incident.samples else place
    return text + (f": {_some(incident.sample_names)}" if incident.sample_names else "")


def other_origin(incident: Incident) -> SourceLine | None:
    """Unless it is the script's own line. A library's file is named from its package on."""
    if (origin := incident.origin) is None or (origin.file, origin.line) == (incident.file, incident.line):
        return None
    return SourceLine(re.split(r"-packages[\\/]", origin.file)[-1], origin.line, origin.source)


def facts(incident: Incident) -> list[str]:
    """The evidence, followed by what the incident's other fields add to it."""
    lines = list(incident.evidence)
    if origin := other_origin(incident):
        lines.insert(0, f"it arose at {origin.file}:{origin.line}  {origin.source}".rstrip())
    if incident.presumed and incident.resolved_at is None:
        lines.insert(0, "this is presumed from the missing heartbeats, and not confirmed")
    if incident.symptom:
        lines.append(f"it showed as {incident.symptom}")
    if incident.caused_by:
        lines.append(f"an earlier fault may have caused this: stepwatch show {incident.caused_by[:8]}")
    if others := [rank for rank in incident.ranks if rank != incident.rank]:
        lines.append(f"it also reached {listed('rank', others)}")
    if incident.warned_by:
        lines.append(f"it came after {listed('warning', [warning[:8] for warning in incident.warned_by])}")
    if incident.superseded:
        lines.append("this is withdrawn, because it is now known how the run ended")
    elif incident.resolved_at is not None:
        lines.append(f"the condition ended at step {incident.resolved_at}")
    if incident.occurrences > 1:
        lines.append(f"it has happened {incident.occurrences:,} times")
    if incident.skipped_samples:
        lines.append(f"updates were skipped for {listed('sample', incident.skipped_samples)}")
    lines += _saved_weights(incident)
    if incident.epochs_from == 1 and incident.epoch and 0 < incident.epochs_before < incident.epoch:
        own = incident.epoch - incident.epochs_before
        lines.append(f"epochs count on through the run; this is the latest model's epoch {own}, counted from 1")
    elif incident.epochs_from == 1 and incident.epoch and incident.epoch > 1:
        lines.append(f"epochs count from 1; a script that counts from 0 calls this epoch {incident.epoch - 1}")
    if clean := incident.compared_with:
        changes = "; ".join(incident.changes) or "no recorded setting or source file has changed"
        lines.append(f"since the last run with no incident: {changes} (stepwatch diff {clean[:8]} {incident.run[:8]})")
    if (earlier := len(incident.actions) - _LISTED) > 0:
        lines.append(f"recover acted {earlier:,} times before the following")
    return lines + [action_text(action) for action in incident.actions[-_LISTED:]]


def action_text(action: Action) -> str:
    return f"at step {action.step}, recover {action.text}"


def _saved_weights(incident: Incident) -> Iterator[str]:
    if (weights := incident.weights) is None:
        return
    if weights.in_snapshot:
        yield f"the snapshot has the last weights without NaN; to save them: stepwatch weights {incident.id[:8]}"
    if path := weights.last_checkpoint:
        yield f"the last checkpoint without NaN is {short_path(path)}, saved at step {weights.last_checkpoint_step}"
    if ruined := [*map(short_path, weights.ruined_checkpoints)]:
        yield f"{listed('checkpoint', ruined)} {'was' if len(ruined) == 1 else 'were'} saved with NaN or Inf weights"


def in_one_line(advice: str) -> str:
    """An indented line is code that belongs to the line before it."""
    return re.sub(r"\n +", " ", advice).replace("\n", "; ")


def listed(noun: str, items: Sequence[object]) -> str:
    return f"{noun}{'' if len(items) == 1 else 's'} {_some(items)}"


def number(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    if math.isfinite(value) and value == int(value) and abs(value) < 1e7:
        return str(int(value))
    text = f"{value:.4g}"
    # Rounding 1.00001 to 1 would hide the very thing that is wrong with it.
    return next((t for t in (text, f"{value:.9g}") if t not in ("1", "-1")), repr(float(value)))


def rounded(value: float) -> str:
    """Three significant digits, but every digit of the whole part rather than an exponent."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


def percent(share: float) -> str:
    """Only none is 0%, and only all is 100%."""
    text = f"{share:.0%}"
    return "under 1%" if text == "0%" and share > 0 else "over 99%" if text == "100%" and share < 1 else text


def size_text(size: float) -> str:
    for unit in ("bytes", "KB", "MB", "GB", "TB"):
        # From here on it would be rounded to 1000.
        if abs(size) < 999.5:
            return f"{rounded(size)} {unit}"
        size /= 1000
    return f"{rounded(size)} PB"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def printable(text: str) -> str:
    """Users' text must not steer the terminal."""
    return _CONTROL.sub(lambda match: repr(match.group())[1:-1], text)


def say(text: str) -> None:
    """Write to stderr, whatever state it is in."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        # A progress bar leaves the cursor at the end of its line.
        if getattr(getattr(sys.modules.get("tqdm.std"), "tqdm", None), "_instances", None):
            text = f"\n{text}"
        encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
        sys.stderr.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        sys.stderr.flush()


def _some(items: Sequence[object]) -> str:
    more = f" and {len(items) - _LISTED:,} more" if len(items) > _LISTED else ""
    return ", ".join(map(str, items[:_LISTED])) + more


def short_path(file: str) -> str:
    try:
        return str(Path(file).relative_to(Path.cwd()))
    except (ValueError, OSError):
        return file
