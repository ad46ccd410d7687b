"""A bounded queue of requests, which one thread works through in order."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from stepwatch.errors import StepwatchError

MOST_WAITING_BYTES = 32 * 2**20
T = TypeVar("T")


class IngestQueue:
    def __init__(self, name: str) -> None:
        self._thread, self._waiting_bytes = ThreadPoolExecutor(1, name), 0

    async def take(self, size: int, work: Callable[[], T]) -> T:
        """Senders that tire of waiting send again, so without a bound a daemon that is behind would only grow."""
        if self._waiting_bytes + size > MOST_WAITING_BYTES:
            raise StepwatchError("steps are arriving faster than they can be stored")
        self._waiting_bytes += size
        try:
            return await asyncio.wrap_future(self._thread.submit(work))
        finally:
            self._waiting_bytes -= size
