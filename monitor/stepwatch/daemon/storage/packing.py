"""Works out what a stream's loose blocks become."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from stepwatch.daemon.storage import rollups
from stepwatch.daemon.storage.rollups import Folded, Stream
from stepwatch.schema.records import Step

Row = tuple[str, bytes]
"""A loose block's process and record."""

STEPS = msgspec.msgpack.Decoder(list[Step])
_RAW_STEPS = msgspec.msgpack.Decoder(list[msgspec.Raw])


class StepRange(NamedTuple):
    first: int
    last: int
    last_sequence: int

    @classmethod
    def of(cls, steps: Sequence[Step]) -> StepRange:
        numbers = [step.step for step in steps]
        return cls(min(numbers), max(numbers), max([step.sequence for step in steps]))


class Packed(NamedTuple):
    blocks: list[tuple[str, StepRange, bytes]]
    folded: Folded


def packed(stream: Stream, rows: Sequence[Row]) -> Packed:
    steps: defaultdict[str, list[Step]] = defaultdict(list)
    encoded: defaultdict[str, list[msgspec.Raw]] = defaultdict(list)
    for process, record in rows:
        steps[process] += STEPS.decode(record)
        encoded[process] += _RAW_STEPS.decode(record)
    blocks = [
        (key, StepRange.of(own), zlib.compress(msgspec.msgpack.encode(encoded[key]), 1)) for key, own in steps.items()
    ]
    every = [step for own in steps.values() for step in own]
    return Packed(blocks, rollups.fold(stream.phase, every))
