"""The state of the global random generators."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from stepwatch.probe.containment import device

RandomState = dict[str, Any]


def torch_state() -> RandomState:
    state: RandomState = {"torch": torch.get_rng_state()}
    if torch.cuda.is_initialized() and not device.lost:
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def whole_state() -> RandomState:
    return torch_state() | {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}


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
