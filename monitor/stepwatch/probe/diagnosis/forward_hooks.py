"""Which forward hooks a second run calls. One that only watches may send what it sees to a tracker."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from types import CodeType

from stepwatch.probe.runtime import sites


def own_code(hook: object) -> CodeType | None:
    """None for a library's hook."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    code = getattr(function if inspect.isroutine(function) else type(function).__call__, "__code__", None)
    return code if code and sites.is_users(code.co_filename) else None


def is_called_again(hook: object, *, even_if_it_only_watches: bool) -> bool:
    code = own_code(hook)
    return code is not None and (even_if_it_only_watches or _may_return_a_value(code))


def _may_return_a_value(code: CodeType) -> bool:
    """It would take the place of the module's output."""
    return any(
        then.opname == "RETURN_VALUE" and not (first.opname.startswith("LOAD_CO") and first.argval is None)
        for first, then in itertools.pairwise(dis.get_instructions(code))
    )
