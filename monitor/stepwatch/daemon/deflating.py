"""Writes an ordinary zlib stream that is quick to read, by leaving the noise in a large record as it is."""

from __future__ import annotations

import zlib

PIECE_BYTES = 16 * 2**10
LARGEST_DEFLATED_WHOLE = 8 * PIECE_BYTES
_HEADER, _LAST_BLOCK = b"\x78\x01", b"\x03\x00"


def compress(data: bytes) -> bytes:
    if len(data) <= LARGEST_DEFLATED_WHOLE:
        return zlib.compress(data, 1)
    pieces = [_HEADER]
    for start in range(0, len(data), PIECE_BYTES):
        piece = data[start : start + PIECE_BYTES]
        # Measured numbers hardly shrink, and inflating them takes ten times as long as copying them.
        pieces.append(small if len(small := _blocks(piece, 1)) < len(piece) / 4 else _blocks(piece, 0))
    return b"".join([*pieces, _LAST_BLOCK, zlib.adler32(data).to_bytes(4, "big")])


def _blocks(piece: bytes, level: int) -> bytes:
    """They end on a byte and refer to nothing before them, so any others may follow."""
    deflater = zlib.compressobj(level, wbits=-zlib.MAX_WBITS)
    return deflater.compress(piece) + deflater.flush(zlib.Z_SYNC_FLUSH)
