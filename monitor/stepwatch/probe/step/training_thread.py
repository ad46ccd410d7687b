"""Which thread is watched. The tensors of any other are left alone: it may free them at any moment."""

from __future__ import annotations

import enum
import threading


class Claim(enum.IntEnum):
    """How strongly a thread has shown that it trains."""

    NONE = 0
    BEGINS = 1
    """It has started a trainer, or called a model that learns."""
    TRAINS = 2


class TrainingThread:
    def __init__(self) -> None:
        self._thread = threading.current_thread()
        self._claim = Claim.NONE if self._thread is threading.main_thread() else Claim.BEGINS
        self.ident = threading.get_ident()
        self.lock = threading.Lock()

    @property
    def is_busy_elsewhere(self) -> bool:
        return self.ident != threading.get_ident() and self._thread.is_alive()

    def may_pass_on(self, claim: Claim) -> bool:
        return self.ident != 0 and (claim > self._claim or not self._thread.is_alive())

    def take(self, claim: Claim) -> None:
        self._thread, self._claim, self.ident = threading.current_thread(), claim, threading.get_ident()

    def confirm(self, claim: Claim) -> None:
        # A new thread may get the identifier of one that has ended.
        if claim > self._claim or self._thread is not threading.current_thread():
            self.take(claim)

    def give_up(self) -> None:
        self.ident = 0
