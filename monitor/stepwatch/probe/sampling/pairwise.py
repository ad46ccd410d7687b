"""Tells a table of differences that is made on purpose, as for Balanced MSE, from a slip in the shapes."""

from __future__ import annotations

from collections.abc import Sequence

from stepwatch.probe.capture.functions import nature_of
from stepwatch.probe.capture.tape import Call, Operand
from stepwatch.probe.runtime.sites import Site

_READS_A_TABLE = ("softmax", "crossentropy", "logsumexp", "diag", "triu", "tril", "sort", "topk")


def is_read_as_a_table(site: Site, calls: Sequence[Call]) -> bool:
    """Whether a difference that is taken at this line reaches an op that makes no sense for a vector of errors."""
    reached: set[Operand] = set()
    for call in calls:
        if not reached.isdisjoint(call.operands):
            name = (call.name or type(call.callee()).__name__).lower().replace("_", "")
            if any(word in name for word in _READS_A_TABLE):
                return True
            reached.update(call.results or ())
        elif call.site == site and call.training is None and nature_of(call.callee()).subtracts:
            reached.update(call.results or ())
    return False
