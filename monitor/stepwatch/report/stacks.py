"""The threads of a process that stalled or died, with those that stand in the same place told once."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from stepwatch.schema.records import Incident
from stepwatch.schema.vitals import Frame, Stack
from stepwatch.text.explanation import listed

_LIBRARY = re.compile(r".*[\\/](?:(?:site|dist)-packages|lib[\\/]python\d\.\d+t?|Lib)[\\/]")


class ShownFrame(NamedTuple):
    function: str
    place: str
    in_library: bool
    is_blamed: bool


class Threads(NamedTuple):
    title: str
    calls: list[ShownFrame]
    """Innermost first."""


def grouped(incident: Incident) -> list[Threads]:
    """In the incident's own order, which begins with the thread that matters."""
    alike: defaultdict[tuple[Frame, ...], list[Stack]] = defaultdict(list)
    for stack in incident.stacks:
        alike[tuple(stack.frames)].append(stack)
    has_ranks = bool(incident.ranks) or any(stack.rank for stack in incident.stacks)
    return [Threads(_title(stacks, has_ranks), _calls(frames, incident)) for frames, stacks in alike.items()]


def _title(stacks: Sequence[Stack], has_ranks: bool) -> str:
    threads = listed("thread", list(dict.fromkeys(stack.thread for stack in stacks)))
    return f"{listed('rank', sorted({stack.rank for stack in stacks}))}: {threads}" if has_ranks else threads


def _calls(frames: Sequence[Frame], incident: Incident) -> list[ShownFrame]:
    blamed = next((frame for frame in frames if (frame.file, frame.line) == (incident.file, incident.line)), None)
    calls = []
    for frame in frames:
        library = _LIBRARY.match(frame.file)
        place = f"{frame.file[library.end() if library else 0 :]}:{frame.line}"
        calls.append(ShownFrame(frame.function, place, bool(library) or frame.file.startswith("<"), frame is blamed))
    return calls
