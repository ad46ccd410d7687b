"""Whether the script's source shows that it deals with a NaN by itself. A skip must then stay out of its way."""

from __future__ import annotations

import ast
import functools
import re
import sys
import traceback

from stepwatch.probe.pipeline.call_search import nodes_around
from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.sites import Site

_REPAIRS_OR_NORMALISES = re.compile(r"nan_to_num|isnan|isinf|isfinite|/[^,\n]*norm")
_CATCH_A_VALUE_ERROR = {"ValueError", "Exception", "BaseException"}


@functools.lru_cache(maxsize=64)
def reworks_its_gradients(backward: Site) -> bool:
    """After that line, in the same loop or function. A gradient of zero that is divided by its norm is NaN again."""
    blocks = [node for node in nodes_around(backward) if isinstance(node, ast.For | ast.While | ast.FunctionDef)]
    later = (each for block in blocks[-1:] for each in block.body if (each.end_lineno or 0) > backward.line)
    return any("grad" in text and _REPAIRS_OR_NORMALISES.search(text) for text in map(ast.unparse, later))


def would_catch_a_value_error() -> bool:
    """If it were raised here."""
    own = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if sites.is_users(frame.f_code.co_filename))
    return any(map(_catches_a_value_error, map(Site.of, own)))


@functools.lru_cache(maxsize=64)
def _catches_a_value_error(site: Site) -> bool:
    tries = (node for node in nodes_around(site) if isinstance(node, ast.Try))
    handlers = (each for node in tries if site.line <= (node.body[-1].end_lineno or 0) for each in node.handlers)
    final = (each for each in handlers if not isinstance(each.body[-1], ast.Raise))
    caught = (ast.unparse(each.type) if each.type else "BaseException" for each in final)
    return any(not _CATCH_A_VALUE_ERROR.isdisjoint(re.findall(r"\w+", text)) for text in caught)
