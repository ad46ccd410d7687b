"""torch.distributions raises on a NaN. Where its update can be skipped, the step goes on as it would with any other."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, VonMises

from stepwatch.probe.faults.own_handling import would_catch_a_value_error
from stepwatch.probe.hooks.threads import Threads
from stepwatch.probe.hooks.wrapping import Function, install
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.runtime.patches import Patches
from stepwatch.probe.stats.transfers import has_nonfinite

_INVALID = "found invalid values"


def hook_distributions(patches: Patches, threads: Threads) -> None:
    for name in ("__init__", torch_compat.VALIDATE_SAMPLE):
        install(patches, Distribution, name, _tolerating(vars(Distribution)[name], threads), with_callees=False)


def _tolerating(validate: Function, threads: Threads) -> Function:
    def wrapper(distribution: Distribution, /, *args: Any, **kwargs: Any) -> None:
        try:
            validate(distribution, *args, **kwargs)
        except ValueError as error:
            if not (_INVALID in str(error) and _may_go_on(threads, distribution, [*args, *kwargs.values()])):
                raise

    return wrapper


def _may_go_on(threads: Threads, distribution: Distribution, arguments: Iterable[object]) -> bool:
    # Sampling by rejection would never end.
    is_safe = type(distribution).__module__.startswith("torch.") and not isinstance(distribution, VonMises)
    if not (is_safe and torch.is_grad_enabled() and (probe := threads.here.probe) and probe.policy.skips_any_nan):
        return False
    with contained("looking at a distribution"), torch_compat.without_function_modes():
        checked = [each for each in arguments if isinstance(each, Tensor)] or vars(distribution).values()
        trains = probe.state.rerunning or probe.guards.listener.may_repair_on_host()
        has_a_nan = any(isinstance(each, Tensor) and has_nonfinite(each) for each in checked)
        return trains and has_a_nan and not would_catch_a_value_error()
    return False
