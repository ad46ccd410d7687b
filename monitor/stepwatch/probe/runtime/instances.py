"""Finds objects that the script has made and that no hook is shown, such as its tokenizer."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any


def instances(is_wanted: Callable[[set[str]], bool]) -> list[Any]:
    """Those of each class for whose attribute names `is_wanted` holds, and of its subclasses. It takes a moment."""
    wanted: dict[int, type] = {}
    waiting, seen = [(object, False)], set()
    while waiting:
        kind, is_inherited = waiting.pop()
        if (id(kind), is_inherited) not in seen:
            seen.add((id(kind), is_inherited))
            if is_inherited := is_inherited or is_wanted({*vars(kind)}):
                wanted[id(kind)] = kind
            waiting += [(subclass, is_inherited) for subclass in type.__subclasses__(kind)]
    # Not `get_objects`: holding a tuple that another thread is still building would make that thread fail.
    return [found for found in gc.get_referrers(*wanted.values()) if id(type(found)) in wanted] if wanted else []
