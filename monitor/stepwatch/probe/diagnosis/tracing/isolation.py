"""What keeps a second run of a step from having any effect on the script."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from stepwatch.probe.diagnosis.scene import Scene
from stepwatch.probe.diagnosis.side_effects import reachable
from stepwatch.probe.diagnosis.side_effects.file_changes import without_saving
from stepwatch.probe.diagnosis.side_effects.forward_hooks import is_called_again, package_of
from stepwatch.probe.diagnosis.side_effects.muting import muted
from stepwatch.probe.diagnosis.side_effects.stand_ins import Abort
from stepwatch.probe.diagnosis.side_effects.swapping import swapped
from stepwatch.probe.guards import catalogue
from stepwatch.probe.guards.checks import rejection_of
from stepwatch.probe.runtime import randomness, torch_compat, trees
from stepwatch.probe.stats.transfers import readable

LARGEST_COPIED_BYTES = 16 * 2**20
ONE_AT_A_TIME = threading.RLock()
"""What is swapped here is global, and two threads would put it back in the wrong order."""


def key_of(tensor: Tensor) -> int | None:
    # Reading a conjugate view would copy it.
    values = readable(tensor.conj() if tensor.is_conj() else tensor)
    return None if values is None else torch_compat.storage_key(values)


@functools.cache
def written_arguments(op: torch_compat.Operator) -> tuple[tuple[int, str], ...]:
    # Batch norm writes its running statistics without declaring it, and cuDNN's RNN its random state.
    return tuple(
        (position, argument.name)
        for position, argument in enumerate(torch_compat.arguments_of(op))
        if (argument.alias_info and argument.alias_info.is_write)
        or (argument.name in ("running_mean", "running_var", "dropout_state") and "backward" not in op.name())
    )


class Sandbox(torch_compat.TorchDispatchMode):
    """Lets ops write only into memory that was made during the re-run."""

    supports_higher_order_operators = True

    def __init__(self, deadline: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.deadline = deadline
        self._own: set[int | None] = {None}

    def adopt(self, tensor: Tensor) -> Tensor:
        self._own.add(key_of(tensor))
        return tensor

    def owns(self, key: int | None) -> bool:
        return key in self._own

    def needs_guard(self, args: Any) -> bool:
        """Whether the op would otherwise reach its kernel unchecked."""
        return torch_compat.Feature.GUARDS in torch_compat.missing

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if time.monotonic() > self.deadline:
            raise Abort("it reached its time limit (the setting diagnosis_seconds)")
        func = torch_compat.as_an_op(func)
        if "c10d" in func.namespace:
            raise Abort("the step talks to other ranks")
        if self.needs_guard(args):
            name = func.name().removeprefix("aten::")
            if (conditions := catalogue.FORWARD.get(name)) and (rejection := rejection_of(name, conditions, args)):
                raise rejection
        return self.run(func, list(args), dict(kwargs or {}))

    def run(self, op: torch_compat.Operator, args: list[Any], kwargs: dict[str, Any]) -> Any:
        originals: dict[int, Tensor] = {}

        def scratch(value: Any) -> Any:
            # The first run has made this write already, so the original is left as it is.
            if isinstance(value, list):
                return [scratch(item) for item in value]
            if not isinstance(value, Tensor) or self.owns(key_of(value)):
                return value
            originals[id(copy := value.clone())] = value
            return copy

        for position, name in written_arguments(op):
            if position < len(args):
                args[position] = scratch(args[position])
            elif name in kwargs:
                kwargs[name] = scratch(kwargs[name])
        if generator := kwargs.get("generator"):
            kwargs["generator"] = torch.Generator(generator.device).set_state(generator.get_state())
        inputs = set() if "lift_fresh" in op.name() else {key_of(t) for t in trees.tensors_in((args, kwargs))}
        result = op(*args, **kwargs)
        self._own.update(key for tensor in trees.tensors_in(result) if (key := key_of(tensor)) not in inputs)
        return originals.get(id(result), result)


@contextlib.contextmanager
def isolated(
    scene: Scene, modules: list[nn.Module], used: list[object], needed_hooks: list[object], sandbox: Sandbox
) -> Iterator[None]:
    """`used` is whatever else the step calls or passes."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(ONE_AT_A_TIME)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(randomness.preserved())
        stack.enter_context(torch_compat.running_eagerly())
        stack.enter_context(muted())
        stack.enter_context(without_saving())
        # A reentrant checkpoint differentiates with backward(), which would add to the real gradients.
        stack.enter_context(swapped(CheckpointFunction, "apply", staticmethod(lambda run, _, *args: run(*args))))
        members = {id(member): member for module in modules for member in module.modules()}
        packages = {package_of(type(member)) for member in members.values()}

        def is_wanted(hook: object) -> bool:
            is_needed = scene.calls_own_hooks or any(hook is each for each in needed_hooks)
            return is_called_again(hook, even_if_it_only_watches=is_needed, packages=packages)

        for member in members.values():
            stack.enter_context(_disposable_state(member, sandbox, is_wanted))
        for model in scene.models:
            _rewind_buffers(model.buffers(), scene.step.saved_buffers(model), sandbox)
        parameters = [p for member in members.values() for p in member.parameters(recurse=False)]
        for parameter in parameters:
            if hooks := torch_compat.gradient_hooks(parameter):
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        # A library's closures are otherwise left alone.
        hooks_left = (hook for member in members.values() for hook in torch_compat.forward_hooks_of(member))
        cells = [cell for hook in hooks_left if inspect.isfunction(hook) for cell in hook.__closure__ or ()]
        stack.enter_context(reachable.preserved([*modules, *used, *cells]))
        yield


@contextlib.contextmanager
def _disposable_state(module: nn.Module, sandbox: Sandbox, is_wanted: Callable[[object], bool]) -> Iterator[None]:
    """Whatever a forward pass stores on its module goes into copies."""
    attributes, owned = vars(module), torch_compat.buffers_of(module)
    before, buffers = dict(attributes), dict(owned.items())
    try:
        for name, value in before.items():
            if name == torch_compat.FORWARD_HOOKS:
                attributes[name] = type(value)((key, hook) for key, hook in value.items() if is_wanted(hook))
            elif name in torch_compat.BACKWARD_HOOKS:
                attributes[name] = type(value)()
            elif name == torch_compat.BUFFERS and isinstance(value, dict):
                value.update({key: _stand_in(buffer, sandbox) for key, buffer in value.items()})
            elif isinstance(value, Tensor) and not value.requires_grad:
                attributes[name] = _stand_in(value, sandbox)
            elif type(value) in (list, dict, set, deque):
                attributes[name] = value.copy()
        yield
    finally:
        attributes.clear()
        attributes.update(before)
        if isinstance(owned, dict):
            owned.clear()
            owned.update(buffers)


def _stand_in(tensor: Tensor | None, sandbox: Sandbox) -> Tensor | None:
    if tensor is None or readable(tensor) is None:
        return tensor
    if tensor.numel() * tensor.element_size() <= LARGEST_COPIED_BYTES:
        return sandbox.adopt(tensor.detach().clone())
    # `.data` has a version counter of its own, so a graph that saved the original stays valid.
    return tensor.data


def _rewind_buffers(buffers: dict[str, Tensor], before: dict[str, Tensor], sandbox: Sandbox) -> None:
    for path, buffer in buffers.items():
        if path in before and before[path].shape == buffer.shape and sandbox.owns(key_of(buffer)):
            buffer.copy_(before[path])


def rewind_attributes(scene: Scene, modules: list[nn.Module], sandbox: Sandbox) -> None:
    """Within `isolated`: those that the step has spoilt, and those that it found spoilt and has replaced."""
    members = {id(member) for module in modules for member in module.modules()}
    for saved in scene.step.saved_attributes():
        if id(owner := saved.owner()) in members and saved.differs_in_soundness():
            vars(owner)[saved.name] = saved.value(lambda copy: sandbox.adopt(copy.clone()))
