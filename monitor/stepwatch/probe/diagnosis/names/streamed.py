"""Names the record that a dataset was working on when it raised, from the variables of the error's frames."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
import tarfile
import zipfile
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from stepwatch.probe.capture.sample_names import is_file, name_of_record
from stepwatch.probe.runtime import sites, torch_compat
from stepwatch.probe.runtime.patches import Patches

_ATTRIBUTE = "stepwatch_record"
_BODIES = ("body", "orelse", "finalbody", "handlers", "cases")


@functools.cache
def name_records_in_workers() -> None:
    """A loader's worker is not watched, and sends its frames only as text. So the name travels with the error."""

    def note(_: None, wrapper: object, *args: object, **kwargs: object) -> None:
        if (error := sys.exc_info()[1]) is not None:
            vars(wrapper)[_ATTRIBUTE] = record_in(error)

    if torch_compat.WorkerError:
        Patches().after(torch_compat.WorkerError, "__init__", note)


def record_in(error: BaseException) -> str | None:
    """For an error that has come out of a loader."""
    files: list[str] = []
    for frame, line in sites.frames_of(error):
        if type(wrapper := frame.f_locals.get("self")) is torch_compat.WorkerError:
            return vars(wrapper).get(_ATTRIBUTE)
        if frame.f_globals.get("__name__", "").startswith("torch.utils.data."):
            break
        for value in _inputs(frame, line):
            if issubclass(type(value), Mapping) and (name := name_of_record(value)):
                return name
            if sites.is_users(frame.f_code.co_filename) and (file := _file(value)) and file not in files:
                files.append(file)
    return " in ".join(files[:2]) or None


def _file(value: Any) -> str | None:
    if type(value) in (tarfile.TarInfo, zipfile.ZipInfo):
        return str(value.name if type(value) is tarfile.TarInfo else value.filename)
    return str(value) if is_file(value) else None


def _inputs(frame: FrameType, line: int) -> Iterator[Any]:
    """The variables that lead to this line, nearest first. Any other may still hold the record before this one."""
    code, wanted = frame.f_code, list[str]()
    statements = [each for each in _statements(code.co_filename) if code.co_firstlineno <= each[0] <= line]
    for position, (_, read, assigned) in enumerate(reversed(statements)):
        if not position or not assigned.isdisjoint(wanted):
            # What a `for` or an assignment that has failed was to assign is left from the turn before.
            wanted += [name for name in read if name not in wanted]
    variables = frame.f_locals
    return (variables[name] for name in wanted if name in variables)


@functools.lru_cache(maxsize=32)
def _statements(filename: str) -> list[tuple[int, list[str], set[str]]]:
    """Each statement's line, and the names that it reads and assigns. Those in its body are their own."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return []
    found = []
    for statement in (node for node in ast.walk(tree) if isinstance(node, ast.stmt)):
        fields = (value for name, value in ast.iter_fields(statement) if name not in _BODIES)
        parts = [part for value in fields for part in (value if isinstance(value, list) else [value])]
        names = [n for part in parts if isinstance(part, ast.AST) for n in ast.walk(part) if isinstance(n, ast.Name)]
        assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        found.append((statement.lineno, [name.id for name in names if isinstance(name.ctx, ast.Load)], assigned))
    return sorted(found, key=lambda each: each[0])
