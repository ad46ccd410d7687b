"""The state of the global random generators."""

from __future__ import annotations

import contextlib
import ctypes
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from stepwatch.probe.runtime.containment import device

RandomState = dict[str, Any]
_NUMPY: Any = vars(np.random.mtrand)["_rand"]
_TWISTER_BYTES = 624 * 4 + 4
"""A Mersenne Twister's words and its position."""


def torch_state() -> RandomState:
    if torch.cuda.is_initialized() and not device.lost:
        return {"torch": torch.default_generator.get_state(), "cuda": torch.cuda.get_rng_state()}
    return {"torch": torch.default_generator.get_state()}


def whole_state() -> RandomState:
    return torch_state() | _other_states()


class StateOfEachStep:
    """Python's and NumPy's states are slow to ask for. Their bytes show whether they have moved since last time."""

    def __init__(self) -> None:
        # The generators are kept, so that the memory that is looked at stays theirs.
        self._python, self._numpy = vars(random)["_inst"], _NUMPY._bit_generator
        self._views: list[Any] = []
        if sys.implementation.name == "cpython" and isinstance(self._numpy, np.random.MT19937):
            header, whole = object.__basicsize__, random.Random.__mro__[1].__basicsize__
            self._views = [
                (ctypes.c_char * (whole - header)).from_address(id(self._python) + header),
                (ctypes.c_char * _TWISTER_BYTES).from_address(self._numpy.ctypes.state_address),
            ]
        self._seen = b""
        self._others: RandomState = {}

    def take(self) -> RandomState:
        seen = b"".join(self._views)
        if not seen or seen != self._seen or _NUMPY._bit_generator is not self._numpy:
            self._others = _other_states()
            # A spare normal number is handed out with no change in those bytes.
            has_spare = self._others["numpy"].get("has_gauss") or self._others["python"][2] is not None
            self._seen = b"" if has_spare else seen
        return torch_state() | self._others


def _other_states() -> RandomState:
    return {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}


def restore(state: RandomState) -> None:
    if "torch" in state:
        torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available() and not device.lost:
        torch.cuda.set_rng_state(state["cuda"])
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    state = whole_state()
    try:
        yield
    finally:
        restore(state)
