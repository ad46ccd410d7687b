"""What a guard does before its kernel runs.

On the host a kernel checks its own input, so the guard only explains its error. On an accelerator the guard
repairs the input and leaves a note on the device, to be read at the step's one wait. Where that could come too late, it
checks at once.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from stepwatch.probe.guards import catalogue
from stepwatch.probe.guards.catalogue import Conditions, Place
from stepwatch.probe.guards.conditions import Condition, EnoughSource, Indices
from stepwatch.probe.guards.violations import Violation, fill_in, outline
from stepwatch.probe.runtime import sites, torch_compat
from stepwatch.probe.runtime.call_state import CallState
from stepwatch.probe.runtime.containment import device

REFUSAL = "stepwatch caught a bad value before the kernel ran"
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Note(NamedTuple):
    """A check whose result is still on the device."""

    violation: Violation
    flags: Tensor
    """A mask with a true element if the check has failed."""
    evidence: Condition | None
    repaired: bool = True
    in_backward: bool = False

    def read(self) -> Violation:
        evidence = self.evidence
        return fill_in(self.violation, evidence.tensor, evidence.broken(self.flags)) if evidence else self.violation


class Timing(enum.Enum):
    """When the host learns whether an accelerator's op was given a bad value."""

    NOW = enum.auto()
    LATER = enum.auto()
    """The kernel gets a repaired value meanwhile."""
    NEVER = enum.auto()


class Policy(Protocol):
    intervenes: bool


class GuardListener(Protocol):
    @property
    def policy(self) -> Policy: ...
    def awaits_a_backward_pass(self) -> bool: ...
    def may_repair_on_host(self) -> bool: ...
    def timing_on_device(self) -> Timing: ...
    def saw_class_loss(self, args: Sequence[Any], result: Sequence[Tensor] | None) -> None: ...
    def saw_elementwise_loss(self, name: str, args: Sequence[Any], result: Tensor) -> None: ...
    def any_set(self, masks: Sequence[Tensor]) -> bool: ...
    def saw_lookup(self, table: Tensor, indices: Tensor) -> None: ...
    def noted(self, note: Note) -> None: ...
    def rejected(self, violation: Violation, error: Exception) -> None: ...


class Rejected(Exception):
    """Raised in place of running the kernel, while a step is being run again."""

    def __init__(self, violation: Violation, condition: Condition) -> None:
        super().__init__(str(violation))
        self.violation, self.condition = violation, condition


class Guards:
    """One training thread's."""

    def __init__(self, listener: GuardListener, state: CallState, on_repair: Callable[[], None]) -> None:
        self.listener, self.state, self._on_repair = listener, state, on_repair
        self.policy = listener.policy

    def before(self, name: str, conditions: Conditions, args: Sequence[Any]) -> Sequence[Any] | Exception:
        """What the kernel is to be given, or what to raise in its place."""
        listener = self.listener
        if self.state.rerunning:
            return rejection_of(name, conditions, args) or args
        if args[0].is_cpu:
            if name in catalogue.LOOKUPS:
                listener.saw_lookup(args[0], args[1])
            if self.policy.intervenes and listener.may_repair_on_host():
                with torch_compat.without_function_modes():
                    return self._repaired(name, conditions, args)
            if name in catalogue.UNCHECKED_ON_THE_HOST and (found := _first_broken(conditions, args)):
                listener.noted(_note(name, *found, repaired=False))
            return args
        with torch_compat.without_function_modes():
            if device.lost or (timing := listener.timing_on_device()) is Timing.NEVER:
                return args
            if name in catalogue.LOOKUPS:
                listener.saw_lookup(args[0], args[1])
            elif name in catalogue.CLASS_LOSSES:
                # Before any wait, which then takes the labels along.
                listener.saw_class_loss(args, None)
            if timing is Timing.LATER:
                return self._repaired(name, conditions, args)
            return self._refusal(name, conditions, args) or args

    def kernel_raised(self, name: str, conditions: Conditions, args: Sequence[Any], error: Exception) -> None:
        if args[0].is_cpu and name in catalogue.FORWARD and not self.state.rerunning:
            with torch_compat.without_function_modes():
                if found := _first_broken(conditions, args):
                    self._reject(name, args, _violation(name, *found), error)

    def loss_returned(self, name: str, args: Sequence[Any], result: Any) -> None:
        with torch_compat.without_function_modes():
            # Nothing may be allocated in a compiled region.
            if not args[0].is_cpu and (device.lost or self.listener.timing_on_device() is Timing.NEVER):
                return
            if name in catalogue.CLASS_LOSSES:
                self.listener.saw_class_loss(args, result)
            else:
                self.listener.saw_elementwise_loss(name, args, result)

    def _refusal(self, name: str, conditions: Conditions, args: Sequence[Any]) -> RuntimeError | None:
        masks = [condition.check()[1] for _, condition in _applicable(conditions, args)]
        if not (masks and self.listener.any_set(masks) and (found := _first_broken(conditions, args))):
            return None
        violation = _violation(name, *found)
        error = RuntimeError(f"{REFUSAL}: {violation}")
        self._reject(name, args, violation, error)
        return error

    def _reject(self, name: str, args: Sequence[Any], violation: Violation, error: Exception) -> None:
        if name in catalogue.CLASS_LOSSES:
            self.listener.saw_class_loss(args, None)
        self.listener.rejected(violation, error)

    def _repaired(self, name: str, conditions: Conditions, given: Sequence[Any]) -> list[Any]:
        self._on_repair()
        args = list(given)
        for place, condition in _applicable(conditions, args):
            safe, flags = condition.check()
            if condition.tensor.is_cpu and not flags.any():
                continue
            self.listener.noted(_note(name, condition, flags))
            if isinstance(place, int):
                args[place] = safe
            else:
                args[place[0]] = list(args[place[0]])
                args[place[0]][place[1]] = safe
        return args


def rejection_of(name: str, conditions: Conditions, args: Sequence[Any]) -> Rejected | None:
    with torch_compat.without_dispatch_modes(), torch_compat.without_function_modes():
        found = _first_broken(conditions, args)
        return Rejected(_violation(name, *found), found[0]) if found else None


def has_own_memory(value: object) -> bool:
    """False of a subclass that runs ops in its own way. Their parts reach the guards later."""
    return isinstance(value, Tensor) and not torch_compat.is_wrapper(value)


def _violation(name: str, condition: Condition, flags: Tensor) -> Violation:
    return fill_in(outline(name, condition, sites.here()), condition.tensor, condition.broken(flags))


def _applicable(conditions: Conditions, args: Sequence[Any]) -> Iterator[tuple[Place, Condition]]:
    """A call that is malformed in some other way is left for the kernel to refuse."""
    try:
        for place, condition in conditions(args):
            tensor = condition.tensor
            if (
                not has_own_memory(tensor)
                or tensor.is_nested
                or tensor.layout is not torch.strided
                or not tensor.numel()
            ):
                continue
            if isinstance(condition, Indices):
                is_well_formed = condition.size > 0 and tensor.dtype in _INTEGERS
            else:
                is_well_formed = tensor.is_floating_point() != isinstance(condition, EnoughSource)
            if is_well_formed:
                yield place, condition
    except (IndexError, RuntimeError):
        return


def _first_broken(conditions: Conditions, args: Sequence[Any]) -> tuple[Condition, Tensor] | None:
    tested = ((condition, condition.check()[1]) for _, condition in _applicable(conditions, args))
    return next(((condition, flags) for condition, flags in tested if flags.any()), None)


def _note(name: str, condition: Condition, flags: Tensor, repaired: bool = True) -> Note:
    # What is indexed may be a large activation, which must stay free to go.
    left_out: dict[str, Any] = {"indexed": None, "considered": None} if isinstance(condition, Indices) else {}
    evidence = dataclasses.replace(condition, tensor=condition.tensor.detach(), **left_out)
    return Note(outline(name, condition, sites.here()), flags, evidence, repaired, torch_compat.in_backward())
