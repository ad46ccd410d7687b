"""Where each path that the script has changed really is. All Pythons in a sandbox share this through a journal.

A deleted path is mapped to a place in the scratch folder where nothing is yet. Reading it then fails, and creating it
works, just as they should.
"""

from __future__ import annotations

import json
import os
import threading
from pathlib import PurePath
from typing import Any, NamedTuple

_MOST_LINKS = 40


class _Node:
    def __init__(self) -> None:
        self.name, self.location = "", ""
        """Both are empty for a folder that only leads to a mapped path."""
        self.children: dict[str, _Node] = {}


class Place(NamedTuple):
    path: str
    """As the script sees it: absolute, and without links."""
    location: str
    is_mapped: bool
    node: _Node | None

    @property
    def has_mapped_contents(self) -> bool:
        return bool(self.node and self.node.children)

    def mapped_entries(self) -> dict[str, str]:
        children = list(self.node.children.values()) if self.node else []
        return {child.name: child.location for child in children if child.location}


class PathMap:
    def __init__(self, scratch: str) -> None:
        self._files, self._journal = os.path.join(scratch, "files"), os.path.join(scratch, "paths.jsonl")
        self._root, self._bytes_read = _Node(), 0
        self._paths: dict[str, str] = {}
        self._make_lock()
        if hasattr(os, "register_at_fork"):
            # Another thread may hold it as a loader forks its workers.
            os.register_at_fork(after_in_child=self._make_lock)
        os.makedirs(self._files, exist_ok=True)
        self._append(b"")

    def is_empty(self) -> bool:
        self._catch_up()
        return not self._bytes_read

    def working_directory(self) -> str:
        self._catch_up()
        real = PurePath(os.getcwd())
        for folder in (real, *real.parents):
            if path := self._paths.get(str(folder)):
                return str(path / real.relative_to(folder))
        return str(real)

    def find(self, given: Any, follow: bool = True) -> Place:
        """Resolves links itself, since either end of one may be mapped."""
        self._catch_up()
        path = os.fsdecode(given)
        pending = list(reversed(PurePath("" if os.path.isabs(path) else self.working_directory(), path).parts))
        trail, is_mapped, links = [Place("", "", False, self._root)], False, 0
        while pending:
            part = pending.pop()
            if part == os.pardir:
                del trail[max(2, len(trail) - 1) :]
                continue
            if part.endswith(os.sep):
                del trail[1:]
            parent = trail[-1]
            node = parent.node.children.get(os.path.normcase(part)) if parent.node else None
            location = (node and node.location) or os.path.join(parent.location, part)
            is_mapped = is_mapped or bool(node and node.location)
            if (pending or follow) and links < _MOST_LINKS and os.path.islink(location):
                links += 1
                pending += reversed(PurePath(os.readlink(location)).parts)
            else:
                trail.append(Place(os.path.join(parent.path, part), location, is_mapped, node))
        return trail[-1]._replace(is_mapped=is_mapped)

    def vacate(self, path: str) -> str:
        """Makes the path free, and returns its new location."""
        location = os.path.join(self._files, f"{os.urandom(6).hex()}-{os.path.basename(path)[-50:]}")
        self._record(path, location, "")
        return location

    def move(self, source: Place, target: Place) -> None:
        self._record(target.path, source.location, source.path)
        self.vacate(source.path)

    def _record(self, path: str, location: str, moved_from: str) -> None:
        self._append(json.dumps([path, location, moved_from]).encode() + b"\n")

    def _append(self, line: bytes) -> None:
        with open(self._journal, "ab", buffering=0) as journal:
            journal.write(line)

    def _catch_up(self) -> None:
        if os.stat(self._journal).st_size == self._bytes_read:
            return
        with self._lock, open(self._journal, "rb") as journal:
            journal.seek(self._bytes_read)
            for line in journal:
                if line.endswith(b"\n"):
                    self._apply(*json.loads(line))
                    self._bytes_read += len(line)

    def _apply(self, path: str, location: str, moved_from: str) -> None:
        node = self._node(path)
        node.children = self._node(moved_from).children if moved_from else {}
        node.name, node.location = os.path.basename(path), location
        self._paths[location] = path

    def _node(self, path: str) -> _Node:
        node = self._root
        for part in PurePath(path).parts:
            node = node.children.setdefault(os.path.normcase(part), _Node())
        return node

    def _make_lock(self) -> None:
        self._lock = threading.RLock()
