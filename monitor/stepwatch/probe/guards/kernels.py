"""Puts a check in front of each guarded kernel, at no cost to any other op.

On the host a kernel checks its own input, so the guard only explains its error. On an accelerator the guard
repairs the input and leaves a note on the device, to be read at the step's one wait.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from stepwatch.probe import internals, sites
from stepwatch.probe.containment import contained, device
from stepwatch.probe.guards import catalogue
from stepwatch.probe.guards.catalogue import Conditions, Place
from stepwatch.probe.guards.conditions import Condition, Indices
from stepwatch.probe.guards.violations import Violation, fill_in, outline

LARGEST_KEPT_BYTES = 8 * 2**20
_ORDINARY = (Tensor, torch.nn.Parameter)


@dataclass
class Note:
    """A check whose result is still on the device."""

    violation: Violation
    any_broken: Tensor
    evidence: tuple[Tensor, Tensor] | None
    repaired: bool = True

    def read(self) -> Violation:
        return fill_in(self.violation, *self.evidence) if self.evidence else self.violation


class Listener(Protocol):
    def may_repair(self, on_host: bool) -> bool: ...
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


class Guards:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._library: torch.library.Library | None = None
        self._thread = _ThreadState()
        self.strict = self._guards_backward = False

    def install(self) -> None:
        if internals.Feature.GUARDS in internals.missing:
            return
        self._library, self._guards_backward = torch.library.Library("aten", "IMPL"), False
        self._register(catalogue.FORWARD)

    def _register(self, guarded: Mapping[str, Conditions]) -> None:
        for name, conditions in guarded.items():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
            if op is None or self._library is None:
                continue
            if name == "one_hot":
                # It splits into other ops above BackendSelect, and on the CPU it raises before it reaches them.
                for key in ("AutogradCPU", "CPU"):
                    self._library.impl(name, self._composite_kernel(name, op, conditions), key)
            else:
                self._library.impl(name, self._kernel(name, op, conditions), "BackendSelect", with_keyset=True)

    def remove(self) -> None:
        if self._library:
            internals.remove_kernels(self._library)
            self._library = None

    def _kernel(self, name: str, op: internals.Operator, conditions: Conditions) -> Callable[..., Any]:
        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            onward = keyset & internals.AFTER_BACKEND_SELECT
            return self._guard(name, conditions, args, lambda given: op.redispatch(onward, *given, **kwargs))

        return internals.hidden_from_compiler(kernel, with_callees=True)

    def _composite_kernel(self, name: str, op: internals.Operator, conditions: Conditions) -> Callable[..., Any]:
        def kernel(*args: Any) -> Any:
            return self._guard(name, conditions, args, lambda given: internals.run_decomposed(op, given))

        return internals.hidden_from_compiler(kernel, with_callees=True)

    def _guard(
        self, name: str, conditions: Conditions, args: Sequence[Any], run: Callable[[Sequence[Any]], Any]
    ) -> Any:
        # One guarded op often calls another, with the same values.
        if self._thread.busy or type(args[0]) not in _ORDINARY or args[0].is_meta or internals.is_tracing():
            return run(args)
        self._thread.busy = True
        try:
            if self.strict:
                reject_if_broken(name, conditions, args)
            elif args[0].is_cpu:
                return self._run_on_host(name, conditions, args, run)
            elif not device.lost and self._listener.may_repair(on_host=False):
                with contained("guarding an op"), internals.without_function_modes():
                    self._show_arguments(name, args)
                    args = self._repaired(name, conditions, args)
            return run(args)
        finally:
            self._thread.busy = False

    def _run_on_host(self, name: str, conditions: Conditions, args: Sequence[Any], run: Callable[..., Any]) -> Any:
        with contained("guarding an op"):
            self._show_arguments(name, args)
            if self._listener.may_repair(on_host=True):
                args = self._repaired(name, conditions, args)
            elif name in catalogue.UNCHECKED_ON_THE_HOST and (found := _first_broken(conditions, args)):
                condition, broken = found
                self._listener.noted(_note(name, condition, broken, repaired=False))
        try:
            return run(args)
        except (IndexError, RuntimeError) as error:
            with contained("explaining a rejected op"), internals.without_function_modes():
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
        if not self._guards_backward:
            # Only a value that was repaired on the way forward can get as far as a backward kernel.
            self._guards_backward = True
            self._register(catalogue.BACKWARD)
        args = list(given)
        for place, condition in _applicable(conditions, args):
            broken = condition.broken()
            if condition.tensor.is_cpu and not broken.any():
                continue
            if not internals.in_backward():
                self._listener.noted(_note(name, condition, broken))
            if isinstance(place, int):
                args[place] = condition.repaired(broken)
            else:
                args[place[0]] = list(args[place[0]])
                args[place[0]][place[1]] = condition.repaired(broken)
        return args


def reject_if_broken(name: str, conditions: Conditions, args: Sequence[Any]) -> None:
    with internals.without_dispatch_modes():
        if found := _first_broken(conditions, args):
            condition, broken = found
            raise Rejected(fill_in(outline(name, condition, sites.here()), condition.tensor, broken), condition)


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
    small = tensor.is_cpu or tensor.numel() * tensor.element_size() <= LARGEST_KEPT_BYTES
    evidence = (tensor.detach(), broken) if small else None
    return Note(outline(name, condition, sites.here()), broken.any(), evidence, repaired)
