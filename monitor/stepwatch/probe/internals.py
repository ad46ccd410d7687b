"""The private torch names that the probe calls. Those that it patches are in hooks.py and loaders.py."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

_C: Any = torch._C
Operator = Any

without_function_modes: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunction
without_dispatch_modes: Callable[[], contextlib.AbstractContextManager[Any]] = _disable_current_modes
any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
current_backward_node: Callable[[], Any] = _C._current_autograd_node
foreach_norm: Callable[..., Sequence[Tensor]] = torch._foreach_norm
AFTER_BACKEND_SELECT = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
_FAKE = _C._TorchDispatchModeKey.FAKE


_tracing_state, _in_a_transform = _C._get_tracing_state, _C._are_functorch_transforms_active
_count_dispatch_modes, _count_function_modes = _C._len_torch_dispatch_stack, _C._len_torch_function_stack
_push_function_mode, _pop_function_mode = _C._push_on_torch_function_stack, _C._pop_torch_function_stack
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
"""The number that the next autograd node will get."""


def is_tracing() -> bool:
    """True where tensors stand for values to come: in jit.trace, export, torch.func and CUDA graph capture."""
    if _tracing_state() or _in_a_transform() or (_count_dispatch_modes() and _C._get_dispatch_mode(_FAKE)):
        return True
    return torch.cuda._initialized and torch.cuda.is_current_stream_capturing()


def flattened(tensors: list[Tensor]) -> Tensor:
    """A copy of them all, end to end."""
    flat: Tensor = _C._nn.flatten_dense_tensors(tensors)
    return flat.detach().clone() if len(tensors) == 1 else flat.detach() if flat.requires_grad else flat


def half_norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Summed in float32, in which they do not overflow."""
    return foreach_norm(tensors, 2, dtype=torch.float32)


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def storage_key(tensor: Tensor) -> int:
    """Equal for a tensor and all its views."""
    return int(tensor.untyped_storage()._cdata)


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def saved_tensor(node: Any, name: str) -> Tensor | None:
    """What a node saved for backward. None behind a hook, because unpacking a checkpoint runs its forward pass."""
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", True) is not None:
        return None
    try:
        saved = getattr(node, f"_saved_{name}")
    except RuntimeError:
        # Freed, or changed in place; backward will say so.
        return None
    return saved if isinstance(saved, Tensor) else None


def saved_dimension(node: Any) -> int:
    dimension = int(node._saved_dim)
    return dimension - 2**64 if dimension >= 2**63 else dimension


def dense_part(tensor: Tensor) -> Tensor:
    """The values that this process holds: a sparse tensor's stored ones, or a sharded tensor's own shard."""
    if tensor.is_sparse:
        return tensor._values()
    shard: Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard


def loss_scale(scaler: object) -> Tensor | None:
    """GradScaler.get_scale() would make the host wait."""
    return getattr(scaler, "_scale", None)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def lets_replicas_differ(wrapper: Any) -> bool:
    """True of a DistributedDataParallel with uneven inputs, or with a hook that averages only now and then."""
    hooks = (getattr(hook, "__name__", "") for hook, _ in getattr(wrapper, "_comm_hooks", ()))
    return bool(wrapper._join_config.enable) or any("local" in name.lower() for name in hooks)


def add_function_mode(mode: TorchFunctionMode) -> None:
    """Put `mode` beneath the user's own modes, so that their `with` blocks still pop what they pushed."""
    if not _count_function_modes():
        _push_function_mode(mode)
        return
    others = [other for other in _take_function_modes() if other is not mode]
    # set_default_device needs its mode at the very bottom. `with torch.device(...)` pushes and pops like any other.
    is_default_device = bool(others) and isinstance(others[0], DeviceContext) and hasattr(others[0], "old_device")
    others.insert(int(is_default_device), mode)
    for other in others:
        _push_function_mode(other)


def remove_function_mode(mode: TorchFunctionMode) -> None:
    if _count_function_modes():
        top = _pop_function_mode()
        if _count_function_modes():
            remove_function_mode(mode)
        if top is not mode:
            _push_function_mode(top)


def _take_function_modes() -> list[TorchFunctionMode]:
    return [_pop_function_mode() for _ in range(_count_function_modes())][::-1]


def hide_from_compiler(function: Callable[..., Any], *, with_callees: bool) -> None:
    """Inside a compiled region, Dynamo compiles each Python frame that runs. Ours must not be among them."""
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        action = frames._FrameAction
        strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if with_callees else action.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        frames.skip_code(function.__code__)


@contextlib.contextmanager
def running_eagerly() -> Iterator[None]:
    compiler_in_use = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    with torch.compiler.set_stance("force_eager") if compiler_in_use else contextlib.nullcontext():
        yield
