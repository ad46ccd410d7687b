"""Which forward hooks a second run calls. One that only watches may send what it sees to a tracker."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections.abc import Collection
from types import CodeType

from torch import nn

from stepwatch.probe.runtime import sites

_METHOD_LOADS = ("LOAD_METHOD", "LOAD_ATTR")


def own_code(hook: object) -> CodeType | None:
    """None for a library's hook."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    code = getattr(function if inspect.isroutine(function) else type(function).__call__, "__code__", None)
    return code if code and sites.is_users(code.co_filename) else None


def package_of(thing: object) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def is_called_again(hook: object, *, even_if_it_only_watches: bool, packages: Collection[str]) -> bool:
    """`packages` are those of the model's layers. Transformers collects hidden states with hooks of its own."""
    if (code := own_code(hook)) is None:
        # A method keeps state in its object, as Opacus counts forward passes.
        return inspect.isfunction(hook) and package_of(hook) in packages
    is_of_a_module = isinstance(getattr(hook, "__self__", None), nn.Module)
    return even_if_it_only_watches or _may_return_a_value(code) or (is_of_a_module and _only_stores(code))


def _only_stores(code: CodeType) -> bool:
    """It calls nothing that could send anything, and `forward` may read what it stores."""
    instructions = [*dis.get_instructions(code)]
    calls = sum(each.opname.startswith("CALL") for each in instructions)
    return calls <= sum(each.argval in ("detach", "clone") for each in instructions if each.opname in _METHOD_LOADS)


def _may_return_a_value(code: CodeType) -> bool:
    """It would take the place of the module's output."""
    return any(
        then.opname == "RETURN_VALUE" and not (first.opname.startswith("LOAD_CO") and first.argval is None)
        for first, then in itertools.pairwise(dis.get_instructions(code))
    )
