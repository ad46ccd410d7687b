"""The accelerators that the script has started, through the functions that torch's device modules have in common."""

from __future__ import annotations

from typing import Any

import torch

other_kinds: set[str] = set()
"""Those besides "cuda" on which a tensor has been seen, such as "mps". Asking must not be what starts a device."""


def note(place: torch.device) -> None:
    if place.type != "cuda" and hasattr(torch, place.type):
        other_kinds.add(place.type)


def started() -> dict[str, Any]:
    """The module of each kind, such as `torch.cuda`."""
    kinds = [*other_kinds, "cuda"] if torch.cuda.is_initialized() else [*other_kinds]
    return {kind: getattr(torch, kind) for kind in kinds}


def current_index(module: Any) -> int:
    return int(module.current_device()) if hasattr(module, "current_device") else 0


def current_stream(place: torch.device) -> Any:
    """None on a device that runs everything in order."""
    current = getattr(getattr(torch, place.type, None), "current_stream", None)
    return current(place) if current else None


def new_event(place: torch.device) -> Any:
    """None on a device that has no events."""
    kind = getattr(getattr(torch, place.type, None), "Event", None)
    return kind() if kind else None


def all_answer() -> bool:
    """Waits for them. A fatal error on one GPU ruins the process's context on the others too."""
    try:
        for module in started().values():
            if hasattr(module, "synchronize"):
                module.synchronize()
    except RuntimeError:
        return False
    return True
