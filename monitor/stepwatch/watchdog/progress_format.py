"""A position as the training thread writes it: packed, because that happens on every step."""

from __future__ import annotations

import struct
from array import array
from typing import get_args

from stepwatch.schema.vitals import MOST_SAMPLES, Position, Stage

LOADING, COMPUTING, BETWEEN_PASSES = range(3)
NO_EPOCH = -1
HEADER = struct.Struct("=dIIqQB??H")
"""Time, step, update or 0, epoch, memory, stage, evaluating, mid-pass, and the size of the 64-bit indices after it."""


def unpack(mark: bytes) -> Position | None:
    try:
        time, step, update, epoch, memory, stage, evaluating, mid_pass, length = HEADER.unpack_from(mark)
        stages: tuple[Stage, ...] = get_args(Stage)
        return Position(
            time=time,
            stage=stages[stage],
            step=step,
            update=update or None,
            epoch=None if epoch < 0 else epoch,
            evaluating=evaluating,
            mid_pass=mid_pass,
            samples=array("q", mark[HEADER.size : HEADER.size + length]).tolist()[:MOST_SAMPLES],
            memory=memory or None,
        )
    except (struct.error, IndexError, ValueError):
        return None
