"""Writes the tape. Module calls are told to it; the loose code between them it sees as a torch function mode.

The mode is off inside modules, compiled code and evaluation, where it would cost time or change what torch runs.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from stepwatch.probe.capture.budget import Budget
from stepwatch.probe.capture.host_reads import takes_to_the_host
from stepwatch.probe.capture.loaders import Origins
from stepwatch.probe.capture.tape import Call, Tape
from stepwatch.probe.runtime import randomness, sites, torch_compat, trees
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.runtime.sites import Site
from stepwatch.probe.step.training_thread import TrainingThread

_RANDOM_WORDS = ("rand", "normal", "bernoulli", "multinomial", "dropout", "uniform", "poisson", "gamma", "gumbel")
_RANDOM_NAMES = ("exponential_", "cauchy_", "geometric_", "binomial", "_sample_dirichlet", "rrelu")
_IN_PLACE_OPERATORS = {
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "pow", "and", "or")
}
# These make no tensor from the step's values, or have effects that must not happen twice.
_UNRECORDED = {
    *("item", "size", "dim", "numel", "tolist", "numpy", "stride", "data_ptr", "untyped_storage", "element_size"),
    *(
        "is_floating_point",
        "is_contiguous",
        "register_hook",
        "retain_grad",
        "backward",
        "share_memory_",
        "record_stream",
    ),
    *("__len__", "__bool__", "__float__", "__int__", "__index__", "__format__", "__repr__", "__array__", "__hash__"),
    *(
        "__deepcopy__",
        "__reduce_ex__",
        "__setstate__",
        "__delete__",
        "_set_grad_enabled",
        "_has_compatible_shallow_copy_type",
    ),
}
# These are frequent, and never give a warning that would have to name the caller's line.
_QUIET = {"item", "size", "dim", "numel", "__len__", "__hash__", "__bool__", "__get__", "_set_grad_enabled"}
_TENSOR_PROPERTIES = {"T", "mT", "H", "mH", "data", "real", "imag"}
_LOSS_NAMES = ("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div")


class Observer(Protocol):
    def module_called(self, module: nn.Module) -> None: ...
    def module_returned(self, module: nn.Module, output: object) -> None: ...


class Listener(Protocol):
    def before_loose_call(self, tensors: list[Tensor]) -> None: ...
    def used_parameter(self, tensors: list[Tensor]) -> None: ...
    def saw_loss(self, output: object, target: Tensor) -> None: ...
    def saw_difference(self, tensors: list[Tensor]) -> None: ...
    def loose_call_failed(self, error: Exception) -> None: ...
    def before_host_read(self) -> None: ...


class _Nature(NamedTuple):
    recorded: bool
    in_place: bool
    random: bool
    is_loss: bool
    subtracts: bool
    exports: bool
    may_warn: bool


@functools.lru_cache(maxsize=4096)
def _nature(function: Callable[..., Any]) -> _Nature:
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
    attribute = getattr(getattr(function, "__self__", None), "__name__", "")
    unrecorded = (
        name in _UNRECORDED
        or module.startswith(("torch.distributed", "torch._ops", "torch.nn.init"))
        or (name == "__get__" and attribute not in _TENSOR_PROPERTIES)
        or (name == "__set__" and attribute != "requires_grad")
    )
    return _Nature(
        recorded=not unrecorded,
        in_place=name in _IN_PLACE_OPERATORS or name in ("__setitem__", "__set__") or name[-1:] == "_" != name[-2:-1],
        random=name in _RANDOM_NAMES or any(word in name for word in _RANDOM_WORDS),
        is_loss=name in _LOSS_NAMES or name.endswith("1_loss") or name in ("mse_loss", "huber_loss"),
        subtracts=name in ("sub", "__sub__", "__rsub__"),
        exports=name in ("numpy", "tolist", "__array__"),
        may_warn=name not in _QUIET or attribute == "grad",
    )


class Recorder(torch_compat.TorchFunctionMode):
    def __init__(self, origins: Origins, listener: Listener, budget: Budget, thread: TrainingThread) -> None:
        super().__init__()
        self._origins, self._listener, self._budget, self._thread = origins, listener, budget, thread
        self.tape = Tape()
        self.inside = False
        """True during a call that is recorded as a whole, and during our own work."""
        self.wanted = False
        self.has_unread_repairs = False
        """A guard may have replaced a value, so the mode must be on to see the script read from the device."""
        self.observer: Observer | None = None
        """Hears of the calls to inner modules, on the rare steps when someone wants to see them."""
        self.rerunning = False
        self.writes: dict[int, Site | None] = {}
        """Where loose code last wrote into a trainable tensor, by the tensor's id."""

    def enter(self) -> None:
        self.inside = True
        torch_compat.remove_function_mode(self)

    def leave(self) -> None:
        self.inside = False
        if (self.wanted and not self.tape.is_full) or self.has_unread_repairs:
            torch_compat.add_function_mode(self)

    @property
    def at_top_level(self) -> bool:
        return not self.inside and get_ident() == self._thread.ident

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        nature = _nature(func) if func.__hash__ else None
        if nature is None or self.inside or get_ident() != self._thread.ident:
            return func(*args, **kwargs)
        if self.has_unread_repairs and takes_to_the_host(func, args, kwargs):
            self.inside = True
            try:
                self._listener.before_host_read()
            finally:
                self.inside = False
        if not (nature.recorded or nature.may_warn):
            return func(*args, **kwargs)
        if nature.exports:
            for batch in self._origins.of(args[:1]):
                batch.was_exported = True
        if not nature.recorded:
            return sites.caller_at(sites.here(beyond=2))(func, args, kwargs)
        self.inside = True
        try:
            call = None
            with contained("recording the loss code"):
                call, tensors = self._begin_loose(func, nature, args, kwargs)
            try:
                result = sites.caller_at(call.site if call else sites.here(beyond=2))(func, args, kwargs)
            except Exception as error:
                self._listener.loose_call_failed(error)
                raise
            with contained("recording the loss code"):
                if call:
                    self._after_loose(tensors, self.finish(call, result))
                if call and nature.is_loss and len(args) > 1 and isinstance(args[1], Tensor):
                    self._listener.saw_loss(args[0], args[1])
                elif call and nature.subtracts and len(tensors) == 2:
                    self._listener.saw_difference(tensors)
            return result
        finally:
            self.inside = False

    def begin(
        self,
        callee: Callable[..., Any],
        arguments: Any,
        tensors: list[Tensor],
        site: Site | None,
        *,
        random: bool = True,
        weakly: bool = False,
    ) -> Call:
        tape = self.tape
        call = Call(
            weakref.ref(callee) if weakly else lambda: callee,
            arguments,
            [tape.operand(tensor, self._budget) for tensor in tensors],
            site,
            torch.is_grad_enabled(),
            torch_compat.autocast_state() if torch_compat.any_autocast_enabled() else {},
            randomness.torch_state() if random else None,
            torch_compat.next_node_number(),
        )
        tape.add(call)
        return call

    def finish(self, call: Call, result: object) -> list[Tensor]:
        results = trees.tensors_in(result)
        self.tape.returned(call, results)
        return results

    def _begin_loose(
        self, func: Any, nature: _Nature, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Call | None, list[Tensor]]:
        # Such as `torch.tensor(array)`. Its result is held in place of the array.
        if self.tape.is_full or torch_compat.is_tracing() or (args and isinstance(args[0], np.ndarray)):
            return None, []
        arguments, tensors = trees.split_call(args, kwargs)
        in_place = nature.in_place or "out" in kwargs or bool(kwargs.get("inplace"))
        if not torch.is_grad_enabled() and any(tensor.requires_grad and tensor.is_leaf for tensor in tensors):
            # An update, an average of weights or the loading of a checkpoint, and no part of the loss.
            if in_place:
                self._note_write(tensors[0])
            return None, []
        if kwargs.get("generator") is not None:
            # A second draw would differ, and would disturb the user's generator. The result is held instead.
            if in_place and tensors:
                self.tape.forget(tensors[0])
            return None, []
        self._listener.before_loose_call(tensors)
        call = self.begin(func, arguments, tensors, sites.here(beyond=3), random=nature.random)
        call.in_place = in_place
        return call, tensors

    def _note_write(self, tensor: Tensor) -> None:
        if len(self.writes) > 10_000:
            self.writes.clear()
        self.writes[id(tensor)] = sites.here()

    def _after_loose(self, inputs: list[Tensor], results: list[Tensor]) -> None:
        if results and results[0].grad_fn is not None:
            for tensor in inputs:
                if tensor.is_leaf and tensor.requires_grad:
                    self._listener.used_parameter(inputs)
                    break
        if len(results) != 1 or not results[0].requires_grad:
            self.follow_batch(inputs, results)

    def follow_batch(self, inputs: list[Tensor], results: list[Tensor]) -> None:
        batches = self._origins.of(inputs)
        if len(batches) == 1:
            for tensor in results:
                # A scalar may be a total over several batches.
                if tensor.dim() and not tensor.requires_grad:
                    self._origins.mark(tensor, batches[0])
