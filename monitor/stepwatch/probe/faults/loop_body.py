"""Whether an error of the script's own arose while it had a batch in hand, before any op had touched that batch."""

from __future__ import annotations

import ast

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.pipeline.call_search import nodes_around
from stepwatch.probe.runtime import sites


def arose_in_the_loop_over(batch: Batch, error: BaseException) -> bool:
    """The error has freed the loop's iterator on its way out, just as a `break` would have."""
    site = batch.origin.place.site if batch.origin.place else None
    if site is None:
        return False
    lines = [line for frame, line in sites.frames_of(error) if frame.f_code.co_filename == site.filename]
    loops = (node for node in nodes_around(site) if isinstance(node, ast.For) and site.line < node.body[0].lineno)
    return any(loop.body[0].lineno <= line <= (loop.body[-1].end_lineno or 0) for loop in loops for line in lines)
