"""A step's dataset indices as bytes.

The first byte is the size of one index. The indices follow, little-endian and unsigned, or signed if they take 8 bytes.
A first byte of 0 stands for evenly spaced indices, and is followed by the first one, their distance and their number.
"""

from __future__ import annotations

import struct

MOST_INDICES = 2**19
"""In one step, so that a step always fits into an envelope."""
EVENLY_SPACED = struct.Struct("<xqqI")


def unpack(data: bytes) -> tuple[int, ...]:
    """Bytes that are not in this format hold no index."""
    if len(data) == EVENLY_SPACED.size and not data[0]:
        first, distance, count = EVENLY_SPACED.unpack(data)
        return tuple(first + distance * position for position in range(min(count, MOST_INDICES)))
    if not data or not 1 <= (size := data[0]) <= 8 or (len(data) - 1) % size:
        return ()
    return tuple(int.from_bytes(data[at : at + size], "little", signed=size == 8) for at in range(1, len(data), size))
