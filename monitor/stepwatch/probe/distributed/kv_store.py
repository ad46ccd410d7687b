"""Notes that ranks leave for each other in the process group's key-value store.

Unlike a collective, a note cannot be mismatched with the script's own, and a rank that never answers costs only a
bounded wait. The store is looked up for each use: holding it would keep its port bound after the script has let go.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from stepwatch.probe.runtime import torch_compat

PATIENCE_SECONDS = 5.0
PATIENCE_AFTER_AN_ABSENCE = 0.25
LONGEST_WAIT_SECONDS = 180
_YES = 2**32
has_group = (
    dist.is_initialized if dist.is_available() and torch_compat.Feature.RANKS not in torch_compat.missing else bool
)
_watches = itertools.count()


class Tally(NamedTuple):
    answers: int
    yes: int


class Board:
    def __init__(self) -> None:
        self._prefix = ""
        self._is_broken = self._met_an_absence = False

    @property
    def size(self) -> int:
        """The number of ranks; 1 where there is no one to talk to."""
        if not has_group() or self._is_broken:
            return 1
        if not self._prefix:
            # The store outlives an elastic restart, and a scoped watch.
            self._prefix = f"stepwatch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_watches)}/"
            self.add("watched", 1)
        return dist.get_world_size()

    @property
    def has_company(self) -> bool:
        """Also true before the group is made, and after it has gone."""
        return self.size > 1 or bool(self._prefix) or os.environ.get("WORLD_SIZE", "1") not in ("", "1")

    def add(self, key: str, amount: int = 0) -> int:
        return int(self._ask(lambda store, name: store.add(name, amount), key) or 0)

    def put(self, key: str, value: bytes) -> None:
        self._ask(lambda store, name: store.set(name, value), key)
        self.add(f"{key}/writes", 1)

    def get(self, key: str) -> bytes | None:
        # The store's own `get` blocks until the key exists.
        return self._ask(lambda store, name: store.get(name), key) if self.add(f"{key}/writes") else None

    def all_are_watched(self) -> bool:
        return self.add("watched") >= self.size

    def decide(self, key: str, proposal: bool) -> bool:
        """The first rank's proposal, whichever rank that is."""
        self._met_an_absence = False
        return self.first_proposal(key, str(proposal)) == b"True"

    def first_proposal(self, key: str, proposal: str) -> bytes | None:
        first: bytes | None = self._ask(lambda store, name: store.compare_set(name, "", proposal), key)
        return first

    def answer(self, question: str, yes: bool) -> None:
        self.add(question, 1 + _YES * yes)

    def tally(self, question: str) -> Tally:
        yes, answers = divmod(self.add(question), _YES)
        return Tally(answers, yes)

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Asks the others to wait for as long as it takes to diagnose or save something."""
        self.add("busy", 1)
        try:
            yield
        finally:
            self.add("busy", -1)

    def wait(self, is_done: Callable[[], object]) -> bool:
        started = active_at = time.monotonic()
        patience = PATIENCE_AFTER_AN_ABSENCE if self._met_an_absence else PATIENCE_SECONDS
        while not is_done():
            now = time.monotonic()
            active_at = now if self.add("busy") else active_at
            if self.size == 1 or now - active_at > patience or now - started > LONGEST_WAIT_SECONDS:
                self._met_an_absence = True
                return False
            time.sleep(min(0.001 + (now - started) / 10, 0.1))
        self._met_an_absence = False
        return True

    def _ask(self, request: Callable[[Any, str], Any], key: str) -> Any:
        if self.size == 1:
            return None
        try:
            return request(torch_compat.default_store(), self._prefix + key)
        except (RuntimeError, OSError):
            # The process that served it has gone.
            self._is_broken = True
            return None
