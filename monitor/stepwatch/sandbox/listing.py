"""Stands in for `os.scandir` in a folder that has mapped paths."""

from __future__ import annotations

import os
from typing import Any

from stepwatch.sandbox.path_map import Place


class Entry:
    """Like `os.DirEntry`, but it asks the patched functions."""

    def __init__(self, folder: Any, name: str) -> None:
        self.name = os.fsencode(name) if isinstance(folder, bytes) else name
        self.path = os.path.join(folder, self.name)

    def __fspath__(self) -> Any:
        return self.path

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino


class Listing:
    def __init__(self, place: Place, given: Any) -> None:
        mapped = place.mapped_entries()
        names = [name for name in os.listdir(place.location) if name not in mapped]
        names += [name for name, location in mapped.items() if os.path.lexists(location)]
        self._entries = iter([Entry(os.fspath(given), name) for name in names])

    def __iter__(self) -> Listing:
        return self

    def __next__(self) -> Entry:
        return next(self._entries)

    def __enter__(self) -> Listing:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
