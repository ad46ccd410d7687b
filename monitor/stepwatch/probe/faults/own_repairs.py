"""Whether a loop with no optimizer deals with bad gradients by itself. A skip must then leave them as they are."""

from __future__ import annotations

import ast
import functools
import re

from stepwatch.probe.pipeline.call_search import nodes_around
from stepwatch.probe.runtime.sites import Site

_TESTS_OR_NORMALISES = re.compile(r"nan_to_num|isnan|isinf|isfinite|/[^,\n]*norm")


@functools.lru_cache(maxsize=64)
def reworks_its_gradients(backward: Site) -> bool:
    """After that line, in the same loop or function. A gradient of zero that is divided by its norm is NaN again."""
    blocks = [node for node in nodes_around(backward) if isinstance(node, ast.For | ast.While | ast.FunctionDef)]
    later = (each for block in blocks[-1:] for each in block.body if (each.end_lineno or 0) > backward.line)
    return any(map(_TESTS_OR_NORMALISES.search, map(ast.unparse, later)))
