"""Puts a guard in front of each guarded kernel, at no cost to any other op."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from stepwatch.probe.guards import catalogue
from stepwatch.probe.guards.catalogue import Conditions
from stepwatch.probe.guards.checks import Guards, has_own_memory
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.containment import contain, contained
from stepwatch.probe.runtime.torch_compat import AFTER_BACKEND_SELECT, Operator, is_tracing
from stepwatch.probe.runtime.trees import TENSORS


class _Here(threading.local):
    guards: Guards | None = None
    is_busy = False


class Kernels:
    """The process's one registration. Changing it while another thread is in one of its ops could crash that thread."""

    def __init__(self) -> None:
        self._library: torch.library.Library | None = None
        self._registered: set[str] = set()
        self._here = _Here()
        self._in_use: list[Guards] = []

    def install(self) -> None:
        if torch_compat.Feature.GUARDS not in torch_compat.missing:
            self._register(catalogue.FORWARD)

    def guard_backward_too(self) -> None:
        """Only a value that was repaired on the way forward can get as far as a backward kernel."""
        if not self._registered >= catalogue.BACKWARD.keys():
            self._register(catalogue.BACKWARD)

    def watch_loss(self, name: str) -> None:
        """For the value that it returns. Most of these ops have nothing to guard."""
        if self._library:
            self._register({name: None})

    def use_on_this_thread(self, guards: Guards) -> None:
        self._in_use = [*(other for other in self._in_use if other not in (guards, self._here.guards)), guards]
        self._here.guards = guards

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """On this thread, for code that we run ourselves. Its errors are not the script's."""
        here = self._here
        was_busy, here.is_busy = here.is_busy, True
        try:
            yield
        finally:
            here.is_busy = was_busy

    def use_nowhere(self) -> None:
        self._here, self._in_use = _Here(), []

    def remove(self) -> None:
        self.use_nowhere()
        if self._library and threading.active_count() == 1:
            torch_compat.remove_kernels(self._library)
            self._library = None
            self._registered.clear()

    def _register(self, guarded: Mapping[str, Conditions | None]) -> None:
        library = self._library = self._library or torch.library.Library("aten", "IMPL")
        for name, conditions in guarded.items():
            if name in self._registered:
                continue
            self._registered.add(name)
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
            if op is not None and name == "one_hot":
                # It splits into other ops above BackendSelect, and on the CPU it raises before it reaches them.
                for key in ("AutogradCPU", "CPU"):
                    library.impl(name, self._kernel(name, op, conditions, is_composite=True), key, with_keyset=True)
            elif op is not None:
                library.impl(name, self._kernel(name, op, conditions), "BackendSelect", with_keyset=True)

    def _kernel(
        self, name: str, op: Operator, conditions: Conditions | None, is_composite: bool = False
    ) -> Callable[..., Any]:
        decomposition = torch_compat.decomposition_of(op)
        run = (lambda _, *args: decomposition(*args)) if is_composite else op.redispatch
        is_class_loss = name in catalogue.CLASS_LOSSES
        is_loss = is_class_loss or name in catalogue.ELEMENTWISE_LOSSES

        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            here, onward, guards = self._here, keyset & AFTER_BACKEND_SELECT, None
            given: Any = args
            try:
                try:
                    # One guarded op often calls another, with the same values.
                    is_ordinary = type(args[0]) in TENSORS or has_own_memory(args[0])
                    if not here.is_busy and is_ordinary and not (args[0].is_meta or is_tracing()):
                        guards = here.guards or (None if args[0].is_cpu else self._of_backward_pass())
                    if guards:
                        here.is_busy = True
                        # On the host, a class loss's kernel checks its own targets.
                        needs_no_guard = is_class_loss and args[0].is_cpu
                        if conditions and (not needs_no_guard or guards.state.rerunning or guards.policy.intervenes):
                            given = guards.before(name, conditions, args)
                except Exception as error:
                    contain(error, "guarding an op")
                if isinstance(given, Exception):
                    raise given
                try:
                    result = run(onward, *given, **kwargs)
                except (IndexError, RuntimeError) as error:
                    with contained("explaining a rejected op"):
                        if guards and conditions:
                            guards.kernel_raised(name, conditions, given, error)
                    raise
                try:
                    if guards and is_loss and not guards.state.rerunning:
                        if is_class_loss and args[0].is_cpu:
                            guards.listener.saw_class_loss(args, result)
                        else:
                            guards.loss_returned(name, args, result)
                except Exception as error:
                    contain(error, "guarding an op")
                return result
            finally:
                # A refusal's traceback would otherwise hold the refusal, and with it the step's memory.
                del given
                if guards:
                    here.is_busy = False

        return torch_compat.hidden_from_compiler(kernel, with_callees=True)

    def _of_backward_pass(self) -> Guards | None:
        """An accelerator's backward pass runs on a thread of its own."""
        waiting = [guards for guards in self._in_use if guards.listener.awaits_a_backward_pass()]
        return waiting[0] if len(waiting) == 1 and torch_compat.in_backward() else None


KERNELS = Kernels()
