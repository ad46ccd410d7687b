"""What takes the place of a file, an iterator or a queue while the user's code is run again."""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
import queue
import threading
from collections.abc import Iterable
from typing import Any, NoReturn


class Abort(Exception):
    """The user's code cannot be run again here. The message says why."""


def refuse_to_write(*_: object, **__: object) -> NoReturn:
    raise Abort("it changes files")


class _Spent:
    """Stands for an iterator that cannot be copied."""

    def __iter__(self) -> _Spent:
        return self

    def __next__(self) -> Any:
        raise Abort("it draws from an iterator, which could not be wound back")


class Sink(io.RawIOBase):
    """Stands for a file that is open for writing."""

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return len(data)


class Unwritable:
    """Stands for a file that is open for both. Text is taken for a log, but other data may be read back."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def write(self, data: Any) -> int:
        return len(data) if isinstance(data, str) else refuse_to_write()

    def writelines(self, lines: Iterable[Any]) -> None:
        for line in lines:
            self.write(line)

    truncate = refuse_to_write

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return next(self._file)

    def __enter__(self) -> Unwritable:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()


class OwnQueue:
    """Stands for a queue. This thread gets a copy that never waits, and other threads go on using the original."""

    def __init__(self, original: queue.Queue[Any]) -> None:
        self._original, self._thread = original, threading.get_ident()
        self._copy = own = type(original)(original.maxsize)
        with original.mutex:
            own.queue, own.unfinished_tasks = copy.copy(original.queue), original.unfinished_tasks
        put, get = own.put, own.get

        def put_if_there_is_room(item: object, *_: object, **__: object) -> None:
            with contextlib.suppress(queue.Full):
                put(item, False)

        vars(own).update(put=put_if_there_is_room, get=lambda *_, **__: get(False), join=lambda: None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._copy if threading.get_ident() == self._thread else self._original, name)


def copy_of_iterator(iterator: Any) -> object:
    if isinstance(iterator, itertools.count):
        # Its text is all that it tells without moving, in every version of Python.
        numbers = repr(iterator).partition("(")[2].rstrip(")").split(",")
        with contextlib.suppress(ValueError):
            return itertools.count(*(float(n) if "." in n or "e" in n else int(n) for n in numbers))
    return copy.copy(iterator) if type(iterator).__name__.endswith("_iterator") else _Spent()
