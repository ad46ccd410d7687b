"""Reads rows from the pages of a SQLite file, and passes over damaged ones. SQLite itself stops at the first.

The format is described at https://www.sqlite.org/fileformat2.html.
"""

from __future__ import annotations

import contextlib
import functools
import os
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import BinaryIO

SCHEMA_ROOT = 1
_MAGIC, _HEADER_BYTES = b"SQLite format 3\0", 100
_INDEX_INTERIOR, _TABLE_INTERIOR, _INDEX_LEAF, _TABLE_LEAF = 2, 5, 10, 13
_CHILD_PAGE = 5
"""The type of a pointer map's entry for a B-tree page that is not a root."""
_INTEGER_BYTES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8}
_CONSTANTS = {0: None, 8: 0, 9: 1}
_UNREADABLE = (OSError, ValueError, LookupError, struct.error)


class Pages:
    def __init__(self, file: BinaryIO, usual_size: int) -> None:
        self._file, self._size = file, usual_size
        with contextlib.suppress(*_UNREADABLE):
            magic, size = struct.unpack(">16sH", file.read(18))
            if magic == _MAGIC and size >= 512 and size.bit_count() == 1:
                self._size = size
        self._count = -(-file.seek(0, os.SEEK_END) // self._size)

    def rows(self, root: int) -> Iterator[tuple[int | None, list[object]]]:
        """Each row of a table with its rowid, if it has one. The values are in the order in which they are stored."""
        waiting, seen = [root], set()
        while waiting:
            if (number := waiting.pop()) in seen:
                continue
            seen.add(number)
            try:
                page, kind, cells, children = self._node(number)
            except _UNREADABLE:
                waiting += self._children.get(number, [])
                continue
            waiting += reversed(children)
            # A table without rowids is stored as an index, whose interior pages hold rows too.
            for cell in cells if kind != _TABLE_INTERIOR else ():
                with contextlib.suppress(*_UNREADABLE):
                    yield self._row(page, kind, cell + 4 if kind == _INDEX_INTERIOR else cell)

    def _page(self, number: int) -> bytes:
        if not 1 <= number <= self._count:
            raise ValueError("no such page")
        self._file.seek((number - 1) * self._size)
        return self._file.read(self._size)

    def _node(self, number: int) -> tuple[bytes, int, tuple[int, ...], list[int]]:
        """A B-tree page, its type, its cells' offsets and its children."""
        page, start = self._page(number), _HEADER_BYTES if number == SCHEMA_ROOT else 0
        kind, count, last_child = struct.unpack_from(">B2xH3xI", page, start)
        if kind in (_INDEX_LEAF, _TABLE_LEAF):
            return page, kind, struct.unpack_from(f">{count}H", page, start + 8), []
        if kind not in (_INDEX_INTERIOR, _TABLE_INTERIOR):
            raise ValueError("not a B-tree page")
        cells = struct.unpack_from(f">{count}H", page, start + 12)
        children = [*(struct.unpack_from(">I", page, cell)[0] for cell in cells), last_child]
        if not all(children):
            raise ValueError("a child's number is lost")
        return page, kind, cells, children

    @functools.cached_property
    def _children(self) -> dict[int, list[int]]:
        """Auto-vacuum keeps maps of each page's parent, which lead on from a damaged interior page."""
        children, entries = defaultdict(list), self._size // 5
        for place in range(2, self._count + 1, entries + 1):
            with contextlib.suppress(*_UNREADABLE):
                mapped = struct.iter_unpack(">BI", self._page(place)[: 5 * entries])
                for number, (kind, parent) in enumerate(mapped, place + 1):
                    if kind == _CHILD_PAGE:
                        children[parent].append(number)
        return children

    def _row(self, page: bytes, kind: int, at: int) -> tuple[int | None, list[object]]:
        length, at = _varint(page, at)
        rowid, at = _varint(page, at) if kind == _TABLE_LEAF else (None, at)
        # How much of a long row stays on its page is fixed by the format.
        most = self._size - 35 if kind == _TABLE_LEAF else (self._size - 12) * 64 // 255 - 23
        least = (self._size - 12) * 32 // 255 - 23
        local = length if length <= most else least + (length - least) % (self._size - 4)
        local = local if local <= most else least
        payload, link, seen = bytearray(page[at : at + local]), page[at + local : at + local + 4], set()
        while len(payload) < length:
            if link in seen:
                raise ValueError("the overflow pages form a loop")
            seen.add(link)
            overflow = self._page(int.from_bytes(link, "big"))
            link = overflow[:4]
            payload += overflow[4:]
        return rowid, _values(bytes(payload[:length]))


def _values(payload: bytes) -> list[object]:
    header_end, at = _varint(payload, 0)
    values: list[object] = []
    start = header_end
    while at < header_end:
        code, at = _varint(payload, at)
        length = (code - 12) // 2 if code >= 12 else 8 if code == 7 else _INTEGER_BYTES.get(code, 0)
        data, start = payload[start : start + length], start + length
        if code >= 12:
            values.append(data.decode() if code % 2 else data)
        elif code == 7:
            values.append(struct.unpack(">d", data)[0])
        else:
            values.append(int.from_bytes(data, "big", signed=True) if length else _CONSTANTS[code])
    if start != len(payload):
        raise ValueError("the values do not fill the row")
    return values


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = 0
    for at in range(start, start + 8):
        value = value << 7 | data[at] & 0x7F
        if data[at] < 0x80:
            return value, at + 1
    return value << 8 | data[start + 8], start + 9
