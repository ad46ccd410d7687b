"""What an alert says, whichever service carries it."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec

from stepwatch.schema.records import Action, ActionKind, Incident, Run
from stepwatch.text.explanation import (
    action_text,
    duration,
    facts,
    in_one_line,
    moment,
    op_and_module,
    printable,
    samples_text,
)

Event = Literal["incident.opened", "incident.resolved", "incident.rolled_back", "incident.gave_up", "test"]
ACTION_EVENTS: dict[ActionKind, Event] = {"rolled back": "incident.rolled_back", "gave up": "incident.gave_up"}
"""A dropped update is told in the incident's own alert."""
LATE_SECONDS = 300

_BRIEF_FIELDS = ("id", "run", "run_name", "rule", "severity", "step", "summary")
_DIRECTION_MARKS = re.compile("[\u202a-\u202e\u2066-\u2069]")


class Room(NamedTuple):
    characters: int
    """For each piece of text."""
    extras: int
    """Lines beyond the cause, the line, the sample and the fix."""


# Every piece shrinks, so that a long cause cannot push the fix or the link out of a message.
_ROOMS = (Room(1000, 16), Room(400, 10), Room(300, 6), Room(240, 3), Room(160, 2), Room(80, 1), Room(32, 0))


@dataclass(frozen=True)
class Alert:
    event: Event
    incident: Incident
    run: Run
    link: str | None
    late_seconds: int | None = None


class Message(NamedTuple):
    """Plain text that has still to be escaped."""

    title: str
    lines: list[str]
    link: str | None


def message_id(alerts: Sequence[Alert]) -> str:
    members = " ".join(f"{alert.incident.id} {alert.event}" for alert in alerts)
    return f"msg_{hashlib.sha256(members.encode()).hexdigest()[:24]}"


def messages(alerts: Sequence[Alert]) -> Iterator[Message]:
    """The first alert in full and the others in brief, in ever shorter versions."""
    first, *others = alerts
    for room in _ROOMS:
        title = f"stepwatch: {_headline(first, room)}" + (f" (and {len(others):,} more)" if others else "")
        evidence = room.extras // 4 if others else room.extras
        lines = _lines(first, room._replace(extras=evidence)) + _digest(others, room)
        yield Message(title, lines, first.link)


def documents(alerts: Sequence[Alert]) -> Iterator[dict[str, Any]]:
    """The same for a program to read."""
    first, *others = alerts
    incident = msgspec.to_builtins(first.incident)
    about = {"host": first.run.host, "owner": first.run.owner, "project": first.run.project}
    briefs = [{name: getattr(other.incident, name) for name in _BRIEF_FIELDS} for other in others]
    for room in (None, *_ROOMS):
        yield {
            **_shortened(incident | about, room),
            **_circumstances(first),
            "truncated": room is not None,
            "others": [_shortened(brief, room) | _circumstances(o) for brief, o in zip(briefs, others, strict=True)],
        }


def _circumstances(alert: Alert) -> dict[str, object]:
    return {
        "type": alert.event,
        "link": alert.link,
        "open_with": _opening_command(alert),
        "late_seconds": alert.late_seconds,
    }


def _opening_command(alert: Alert) -> str:
    return f"stepwatch dashboard {alert.incident.id[:8]}"


def _shortened(value: Any, room: Room | None) -> Any:
    if room is None:
        return value
    if isinstance(value, dict):
        return {name: _shortened(item, room) for name, item in value.items()}
    if isinstance(value, list):
        return [_shortened(item, room) for item in value[: max(2, room.extras * 4)]]
    return _clipped(value, room.characters) if isinstance(value, str) else value


def _headline(alert: Alert, room: Room) -> str:
    incident = alert.incident
    name = _one_line(incident.run_name, min(80, room.characters))
    if alert.event == "test":
        return "test message"
    if alert.event == "incident.resolved":
        return f"all clear, {name} is running again"
    if action := _action(alert):
        return f"recover {action.kind} in {name}"
    doubt = " (presumed, not confirmed)" if incident.presumed else ""
    return f"{incident.severity}[{_one_line(incident.rule, 32)}] in {name}{doubt}"


def _lines(alert: Alert, room: Room) -> list[str]:
    incident, run = alert.incident, alert.run

    def fitted(text: str) -> str:
        return _one_line(text, room.characters)

    if alert.event == "test":
        return [fitted(incident.summary)]
    lines = [f"late: this happened {duration(alert.late_seconds)} ago"] if alert.late_seconds else []
    if alert.event == "incident.resolved":
        over = "the silence is over, and that alert is withdrawn" if incident.presumed else "that is over"
        lines.append(f"{fitted(incident.rule)} at {moment(incident)}; {over}")
    elif action := _action(alert):
        lines += [fitted(action_text(action)), f"because of {moment(incident)}: {fitted(incident.summary)}"]
    else:
        lines.append(f"{moment(incident)}: {fitted(incident.summary)}")
        if incident.file:
            # The run's machine may have the other kind of path.
            file = "/".join(re.split(r"[\\/]", incident.file)[-2:])
            lines.append(f"at {fitted(file)}:{incident.line}  {fitted(incident.source or '')}".rstrip())
        if room.extras and (inside := op_and_module(incident)):
            lines.append(f"in {fitted(inside)}")
        if culprit := samples_text(incident):
            lines.append(fitted(culprit))
        lines += [fitted(fact) for fact in facts(incident)[: room.extras]]
        lines.append(f"fix: {fitted(in_one_line(incident.fix))}")
    labels = (("host", run.host), ("owner", run.owner), ("project", run.project))
    lines.append(fitted(", ".join(f"{what} {name}" for what, name in labels if name)))
    lines.append(f"next: stepwatch show {incident.id[:8]}")
    if not alert.link:
        lines.append(f"in a browser: {_opening_command(alert)}")
    return [line for line in lines if line]


def _action(alert: Alert) -> Action | None:
    return next((each for each in alert.incident.actions if ACTION_EVENTS.get(each.kind) == alert.event), None)


def _digest(others: Sequence[Alert], room: Room) -> list[str]:
    if not others:
        return []
    kinds = Counter("all clear" if other.event == "incident.resolved" else other.incident.rule for other in others)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
    lines = [f"also: {_one_line(counts, room.characters)}"]
    lines += [f"{other.incident.id[:8]}  {_headline(other, room)}" for other in others[: room.extras]]
    if len(others) > room.extras:
        lines.append("the whole list: stepwatch incidents")
    return lines


def _one_line(text: str, most: int) -> str:
    """Users' text must not pass for a line of ours, or turn the rest of a line around."""
    return _clipped(printable(_DIRECTION_MARKS.sub("", " ".join(text[: most * 20].split()))), most)


def _clipped(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"
