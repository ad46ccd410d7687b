"""Puts a check in front of each guarded kernel, at no cost to any other op.

On the host a kernel checks its own input, so the guard only explains its error. On an accelerator the guard
repairs the input and leaves a note on the device, to be read at the step's one wait. Where that could come too late, it
checks at once.
"""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from stepwatch.probe.guards import catalogue
from stepwatch.probe.guards.catalogue import Conditions, Place
from stepwatch.probe.guards.conditions import Condition, Indices, unexpanded
from stepwatch.probe.guards.violations import Violation, fill_in, outline
from stepwatch.probe.runtime import sites, torch_compat
from stepwatch.probe.runtime.containment import contained, device

LARGEST_KEPT_BYTES = 8 * 2**20
REFUSAL = "stepwatch caught a bad value before the kernel ran"
_MEAN = 1
_ORDINARY = (Tensor, torch.nn.Parameter)


@dataclass
class Note:
    """A check whose result is still on the device."""

    violation: Violation
    any_broken: Tensor
    evidence: tuple[Tensor, Tensor] | None
    repaired: bool = True
    in_backward: bool = False

    def read(self) -> Violation:
        return fill_in(self.violation, *self.evidence) if self.evidence else self.violation


class Timing(enum.Enum):
    """When the host learns whether an accelerator's op was given a bad value."""

    NOW = enum.auto()
    LATER = enum.auto()
    """The kernel gets a repaired value meanwhile."""
    NEVER = enum.auto()


class Listener(Protocol):
    def may_repair_on_host(self) -> bool: ...
    def timing_on_device(self) -> Timing: ...
    def is_set(self, flag: Tensor) -> bool: ...
    def saw_target_weight(self, total: Tensor) -> None: ...
    def saw_class_targets(self, target: Tensor, classes: int, ignore: int) -> None: ...
    def saw_lookup(self, table: Tensor, indices: Tensor) -> None: ...
    def noted(self, note: Note) -> None: ...
    def rejected(self, violation: Violation, error: Exception) -> None: ...


class Rejected(Exception):
    """Raised in place of running the kernel, while a step is being run again."""

    def __init__(self, violation: Violation, condition: Condition) -> None:
        super().__init__(str(violation))
        self.violation, self.condition = violation, condition


class _ThreadState(threading.local):
    busy = False


class _Kernels:
    """The process's one registration. Changing it while another thread is in one of its ops could crash that thread."""

    def __init__(self) -> None:
        self.guards: Guards | None = None
        self._library: torch.library.Library | None = None
        self._registered: set[int] = set()

    def register(self, guarded: Mapping[str, Conditions]) -> None:
        if id(guarded) in self._registered:
            return
        self._registered.add(id(guarded))
        library = self._library = self._library or torch.library.Library("aten", "IMPL")
        for name, conditions in guarded.items():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
            if op is not None and name == "one_hot":
                # It splits into other ops above BackendSelect, and on the CPU it raises before it reaches them.
                for key in ("AutogradCPU", "CPU"):
                    library.impl(name, self._composite_kernel(name, op, conditions), key)
            elif op is not None:
                library.impl(name, self._kernel(name, op, conditions), "BackendSelect", with_keyset=True)

    def remove(self) -> None:
        self.guards = None
        if self._library and threading.active_count() == 1:
            torch_compat.remove_kernels(self._library)
            self._library = None
            self._registered.clear()

    def _kernel(self, name: str, op: torch_compat.Operator, conditions: Conditions) -> Callable[..., Any]:
        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            onward = keyset & torch_compat.AFTER_BACKEND_SELECT
            if (guards := self.guards) is None:
                return op.redispatch(onward, *args, **kwargs)
            return guards.run(name, conditions, args, lambda given: op.redispatch(onward, *given, **kwargs))

        return torch_compat.hidden_from_compiler(kernel, with_callees=True)

    def _composite_kernel(self, name: str, op: torch_compat.Operator, conditions: Conditions) -> Callable[..., Any]:
        def kernel(*args: Any) -> Any:
            if (guards := self.guards) is None:
                return torch_compat.run_decomposed(op, args)
            return guards.run(name, conditions, args, lambda given: torch_compat.run_decomposed(op, given))

        return torch_compat.hidden_from_compiler(kernel, with_callees=True)


_KERNELS = _Kernels()


class Guards:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._thread = _ThreadState()
        self.rerunning_on: int | None = None
        """The thread on which a bad value raises `Rejected`."""

    def install(self) -> None:
        if torch_compat.Feature.GUARDS not in torch_compat.missing:
            _KERNELS.guards = self
            _KERNELS.register(catalogue.FORWARD)

    def remove(self) -> None:
        if _KERNELS.guards is self:
            _KERNELS.remove()

    def run(self, name: str, conditions: Conditions, args: Sequence[Any], run: Callable[[Sequence[Any]], Any]) -> Any:
        # One guarded op often calls another, with the same values.
        if self._thread.busy or type(args[0]) not in _ORDINARY or args[0].is_meta or torch_compat.is_tracing():
            return run(args)
        self._thread.busy = True
        try:
            if self.rerunning_on == threading.get_ident() or (self.rerunning_on and _in_backward_of(args[0])):
                reject_if_broken(name, conditions, args)
                return run(args)
            if args[0].is_cpu:
                result = self._run_on_host(name, conditions, args, run)
            else:
                result = run(args if device.lost else self._safe_on_device(name, conditions, args))
            if name in catalogue.CLASS_LOSSES and args[3] == _MEAN:
                self._listener.saw_target_weight(result[1])
            return result
        finally:
            self._thread.busy = False

    def _safe_on_device(self, name: str, conditions: Conditions, args: Sequence[Any]) -> Sequence[Any]:
        refusal = None
        with contained("guarding an op"), torch_compat.without_function_modes():
            if (timing := self._listener.timing_on_device()) is not Timing.NEVER:
                self._show_arguments(name, args)
            if timing is Timing.LATER:
                args = self._repaired(name, conditions, args)
            elif timing is Timing.NOW:
                refusal = self._refusal(name, conditions, args)
        if refusal:
            try:
                raise refusal
            finally:
                # The traceback would otherwise hold itself, and with it the step's memory.
                del refusal
        return args

    def _refusal(self, name: str, conditions: Conditions, args: Sequence[Any]) -> RuntimeError | None:
        flags = [
            unexpanded(condition.broken()).any().to(args[0].device) for _, condition in _applicable(conditions, args)
        ]
        is_bad = bool(flags) and self._listener.is_set(torch.stack(flags).any() if len(flags) > 1 else flags[0])
        if not is_bad or not (found := _first_broken(conditions, args)):
            return None
        condition, broken = found
        violation = fill_in(outline(name, condition, sites.here()), condition.tensor, broken)
        error = RuntimeError(f"{REFUSAL}: {violation}")
        self._listener.rejected(violation, error)
        return error

    def _run_on_host(self, name: str, conditions: Conditions, args: Sequence[Any], run: Callable[..., Any]) -> Any:
        with contained("guarding an op"):
            self._show_arguments(name, args)
            if self._listener.may_repair_on_host():
                args = self._repaired(name, conditions, args)
            elif name in catalogue.UNCHECKED_ON_THE_HOST and (found := _first_broken(conditions, args)):
                condition, broken = found
                self._listener.noted(_note(name, condition, broken, repaired=False))
        try:
            return run(args)
        except (IndexError, RuntimeError) as error:
            with contained("explaining a rejected op"), torch_compat.without_function_modes():
                if name in catalogue.FORWARD and (found := _first_broken(conditions, args)):
                    condition, broken = found
                    self._listener.rejected(
                        fill_in(outline(name, condition, sites.here()), condition.tensor, broken), error
                    )
            raise

    def _show_arguments(self, name: str, args: Sequence[Any]) -> None:
        if name == "embedding":
            self._listener.saw_lookup(args[0], args[1])
        elif name in catalogue.CLASS_LOSSES and args[0].dim():
            self._listener.saw_class_targets(args[1], args[0].size(min(1, args[0].dim() - 1)), int(args[4]))

    def _repaired(self, name: str, conditions: Conditions, given: Sequence[Any]) -> list[Any]:
        # Only a value that was repaired on the way forward can get as far as a backward kernel.
        _KERNELS.register(catalogue.BACKWARD)
        args = list(given)
        for place, condition in _applicable(conditions, args):
            broken = condition.broken()
            if condition.tensor.is_cpu and not broken.any():
                continue
            self._listener.noted(_note(name, condition, broken))
            if isinstance(place, int):
                args[place] = condition.repaired(broken)
            else:
                args[place[0]] = list(args[place[0]])
                args[place[0]][place[1]] = condition.repaired(broken)
        return args


def reject_if_broken(name: str, conditions: Conditions, args: Sequence[Any]) -> None:
    with torch_compat.without_dispatch_modes():
        if found := _first_broken(conditions, args):
            condition, broken = found
            raise Rejected(fill_in(outline(name, condition, sites.here()), condition.tensor, broken), condition)


def _in_backward_of(tensor: Tensor) -> bool:
    """An accelerator's backward pass runs on a thread of its own."""
    return not tensor.is_cpu and torch_compat.in_backward()


def _applicable(conditions: Conditions, args: Sequence[Any]) -> Iterator[tuple[Place, Condition]]:
    """A call that is malformed in some other way is left for the kernel to refuse."""
    try:
        for place, condition in conditions(args):
            tensor = condition.tensor
            if (
                type(tensor) not in _ORDINARY
                or tensor.is_nested
                or tensor.layout is not torch.strided
                or not tensor.numel()
            ):
                continue
            if not isinstance(condition, Indices) or (condition.size > 0 and not tensor.is_floating_point()):
                yield place, condition
    except (IndexError, RuntimeError):
        return


def _first_broken(conditions: Conditions, args: Sequence[Any]) -> tuple[Condition, Tensor] | None:
    tested = ((condition, condition.broken()) for _, condition in _applicable(conditions, args))
    return next(((condition, broken) for condition, broken in tested if broken.any()), None)


def _note(name: str, condition: Condition, broken: Tensor, repaired: bool = True) -> Note:
    tensor = condition.tensor
    small = (
        tensor.is_cpu or torch_compat.storage_bytes(tensor) + torch_compat.storage_bytes(broken) <= LARGEST_KEPT_BYTES
    )
    evidence = (tensor.detach(), broken) if small else None
    return Note(
        outline(name, condition, sites.here()), unexpanded(broken).any(), evidence, repaired, torch_compat.in_backward()
    )
