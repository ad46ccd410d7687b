"""Follows a short stretch of the script as a profiler, which unlike a function mode changes no result."""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.containment import contain
from stepwatch.probe.runtime.sites import Site

MOST_EVENTS = 200_000


def follow(is_over: Callable[[], object], on_builtin: Callable[[FrameType, Any, bool], None]) -> None:
    """`on_builtin` gets each call of a built-in function, and whether it has returned."""
    events = 0

    def on_event(frame: FrameType, event: str, function: Any) -> None:
        nonlocal events
        events += 1
        try:
            if events > MOST_EVENTS or is_over():
                sys.setprofile(None)
            elif event[:2] == "c_":
                on_builtin(frame, function, event != "c_call")
        except Exception as error:
            sys.setprofile(None)
            contain(error, "following a model's calls")

    compiler = sys.modules.get(torch_compat.COMPILER_MODULE)
    if sys.getprofile() is None and not (compiler and torch_compat.may_have_compiled(compiler)):
        sys.setprofile(on_event)


def is_torch_or_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("torch.", "stepwatch."))


def nodes_around(site: Site) -> Iterator[ast.AST]:
    """The statements and expressions that cover the line. There are none where the source cannot be read."""
    try:
        tree = ast.parse("".join(linecache.getlines(site.file)))
    except SyntaxError:
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt | ast.expr) and node.lineno <= site.line <= (node.end_lineno or 0):
            yield node
