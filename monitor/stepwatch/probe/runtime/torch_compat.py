"""Every private name of torch's that the probe uses, and the public ones that old releases lack.

Where one is missing there is a stand-in, or the feature that needs it is off and `notice` says so.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import BatchSampler, default_collate

from stepwatch.probe.runtime.accelerators import other_kinds
from stepwatch.probe.runtime.containment import device
from stepwatch.probe.runtime.patches import Patches

Operator = Any


class Feature(enum.Enum):
    GUARDS = "catching a bad index before a GPU's kernel does"
    RERUNS = "finding the op and line of a fault"
    LOSS_CODE = "following the code between the model and the loss"
    BACKWARD_LINES = "finding the line of a NaN gradient"
    LOADERS = "dataset indices and epochs"
    RANKS = "coordinating ranks"


missing: set[Feature] = set()
looked_up: dict[str, Feature | None] = {}


def _find(path: str, needed_for: Feature | None = None, otherwise: Any = None) -> Any:
    looked_up[path] = needed_for
    found, names = torch, path.split(".")
    try:
        for depth, name in enumerate(names, 1):
            found = getattr(found, name, None) or importlib.import_module(".".join(["torch", *names[:depth]]))
    except ImportError:
        missing.update(filter(None, [needed_for]))
        return otherwise
    return found


def notice() -> str | None:
    off = "; ".join(feature.value for feature in Feature if feature in missing)
    return f"stepwatch: torch {torch.__version__} lacks what these need, so they are off: {off}" if off else None


# Tensors


def _attribute(name: str, otherwise: Callable[[Tensor], bool]) -> Callable[[Tensor], bool]:
    return operator.attrgetter(name) if _find(f"Tensor.{name}") else otherwise


is_cpu = _attribute("is_cpu", lambda tensor: tensor.device.type == "cpu")
is_nested = _attribute("is_nested", lambda tensor: False)
# Mapped over many tensors, these make no Python call.
dtype_of, gradient_of, requires_grad = map(operator.attrgetter, ("dtype", "grad", "requires_grad"))
storage_of: Callable[[Tensor], Any] = _find("Tensor.untyped_storage", otherwise=Tensor.storage)
is_resizable: Callable[[Any], bool] = _find("UntypedStorage.resizable", otherwise=lambda storage: False)
"""False of memory that torch did not allocate."""
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
foreach_norm: Callable[..., Sequence[Tensor]] = _find(
    "_foreach_norm", otherwise=lambda tensors: [torch.linalg.vector_norm(tensor) for tensor in tensors]
)
_flatten = _find("_C._nn.flatten_dense_tensors", otherwise=lambda tensors: torch.cat([t.flatten() for t in tensors]))
_SUMS_IN_FLOAT32 = "dtype" in str(_find("ops.aten._foreach_norm.Scalar._schema"))


def storage_bytes(tensor: Tensor) -> int:
    size: int = storage_of(tensor).nbytes()
    return size


def storage_key(tensor: Tensor) -> int:
    """Equal for a tensor and all its views."""
    return int(storage_of(tensor)._cdata)


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def flattened(tensors: list[Tensor]) -> Tensor:
    """A copy of them all, end to end."""
    flat: Tensor = _flatten(tensors)
    return flat.detach().clone() if len(tensors) == 1 else flat.detach() if flat.requires_grad else flat


def half_norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Summed in float32, in which they do not overflow."""
    if _SUMS_IN_FLOAT32:
        return foreach_norm(tensors, 2, dtype=torch.float32)
    return [torch.linalg.vector_norm(tensor, dtype=torch.float32) for tensor in tensors]


def is_jagged(tensor: Tensor) -> bool:
    return tensor.layout is getattr(torch, "jagged", None)


def dense_part(tensor: Tensor) -> Tensor:
    """The values that this process holds: a sparse or jagged tensor's stored ones, or a sharded tensor's own shard."""
    if is_jagged(tensor):
        return tensor._values.detach()  # type: ignore[attr-defined, no-any-return]
    if tensor.is_sparse:
        return tensor._values()
    shard: Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard


def is_wrapper(tensor: Tensor) -> bool:
    """True of a subclass that runs ops in its own way, such as a sharded or a quantised tensor."""
    return getattr(type(tensor), "__torch_dispatch__", None) is not getattr(Tensor, "__torch_dispatch__", None)


def gradient_hooks(parameter: Tensor) -> dict[int, Any] | None:
    return parameter._backward_hooks


# Modules and optimizers

IS_BETTER = "_is_better" if hasattr(torch.optim.lr_scheduler.ReduceLROnPlateau, "_is_better") else "is_better"
Loss: type[nn.Module] = _find("nn.modules.loss._Loss", otherwise=nn.CrossEntropyLoss)
Dropout: type[nn.Module] = _find("nn.modules.dropout._DropoutNd", otherwise=nn.Dropout)
BatchNorm: type[nn.Module] = _find("nn.modules.batchnorm._BatchNorm", otherwise=nn.BatchNorm2d)
DEPEND_ON_THE_MODE: tuple[type[nn.Module], ...] = (
    Dropout,
    BatchNorm,
)
GradScaler: Any = _find("amp.GradScaler") or torch.cuda.amp.GradScaler
FORWARD_HOOKS = "_forward_hooks"
BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
BUFFERS, CALL_IMPL, COMPILED_MODULE = "_buffers", "_call_impl", "_orig_mod"
children_of: Callable[[nn.Module], Any] = operator.attrgetter("_modules")
buffers_of: Callable[[nn.Module], Any] = operator.attrgetter(BUFFERS)
_CALLS_DIRECTLY = _find("nn.Module._wrapped_call_impl") is nn.Module.__call__
_register_before_step = _find("optim.optimizer.register_optimizer_step_pre_hook")
_register_after_step = _find("optim.optimizer.register_optimizer_step_post_hook")


def persistent_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """What a state dict would hold, found without running its hooks."""
    for prefix, member in module.named_modules(remove_duplicate=False):
        for name, tensor in (*member._parameters.items(), *member._buffers.items()):
            if tensor is not None and name not in member._non_persistent_buffers_set:
                yield f"{prefix}.{name}".removeprefix("."), tensor


def forward_hooks_of(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def inner_calls(call_module: Callable[..., Any]) -> tuple[Callable[[nn.Module], Any], Callable[[nn.Module], Any]]:
    """What `call_module` would call for a module: the first if it is not None, else the second.

    A wrapper that calls that instead adds no frame to the stack.
    """
    if _CALLS_DIRECTLY and call_module is nn.Module._wrapped_call_impl:
        return operator.attrgetter("_compiled_call_impl"), operator.attrgetter(CALL_IMPL)
    return (lambda module: None), lambda module: functools.partial(call_module, module)


def loss_scale(scaler: object) -> Tensor | None:
    """GradScaler.get_scale() would make the host wait."""
    return getattr(scaler, "_scale", None)


def hook_every_update(patches: Patches, before: Callable[..., Any], after: Callable[..., None]) -> None:
    if _register_before_step and _register_after_step:
        patches.on_removal(_register_before_step(before).remove)
        patches.on_removal(_register_after_step(after).remove)
        return
    hooked: set[type] = set()

    def step(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = before(args[0], args, kwargs) or (args, kwargs)
        result = original(*args, **kwargs)
        after(args[0], args, kwargs)
        return result

    def hook(kind: type) -> None:
        if kind not in hooked and "step" in vars(kind):
            hooked.add(kind)
            patches.around(kind, "step", step)

    for kind in Optimizer.__subclasses__():
        hook(kind)
    patches.after(Optimizer, "__init__", lambda _, optimizer, /, *args, **kwargs: hook(type(optimizer)))


def checkpointed_without_a_graph(frame: FrameType) -> nn.Module | None:
    """The module, if this is the frame in which a reentrant checkpoint warns that no input requires a gradient."""
    if frame.f_code.co_name != "check_backward_validity" or frame.f_back is None:
        return None
    function = frame.f_back.f_locals.get("run_function")
    function = function.func if isinstance(function, functools.partial) else function
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, nn.Module) else None


def has_torchs_step(optimizer: Optimizer) -> bool:
    return type(optimizer).step.__module__.startswith("torch.")


def steps_plainly(optimizer: Optimizer) -> bool:
    """It applies the gradients as they are. A subclass or a hook may mend them, or keep them elsewhere."""
    return has_torchs_step(optimizer) and not getattr(optimizer, "_optimizer_step_pre_hooks", ())


def leave_out_own_step(optimizer: Optimizer) -> None:
    """Its next step does nothing if there is no gradient. Torch gives a hook no way to cancel a step."""
    step = type(optimizer).step
    cells = dict(zip(step.__code__.co_freevars, step.__closure__ or (), strict=True)) if hasattr(step, "hooked") else {}
    if (cell := cells.get("func")) is None:
        return
    own_step = cell.cell_contents

    def once(stepped: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        cell.cell_contents = own_step
        has_gradients = any(p.grad is not None for group in stepped.param_groups for p in group["params"])
        return own_step(stepped, *args, **kwargs) if has_gradients else None

    cell.cell_contents = once


# Loaders

LoaderIterator: Any = _find("utils.data.dataloader._BaseDataLoaderIter", Feature.LOADERS)
WorkersIterator: Any = _find("utils.data.dataloader._MultiProcessingDataLoaderIter", Feature.LOADERS)
DatasetKind: Any = _find("utils.data.dataloader._DatasetKind", Feature.LOADERS)
WorkerError: Any = _find("_utils.ExceptionWrapper")
_find("utils.data.dataloader._BaseDataLoaderIter._next_index", Feature.LOADERS)
_find("utils.data.dataloader._MultiProcessingDataLoaderIter._reset", Feature.LOADERS)
_find("utils.data.dataloader._DatasetKind.create_fetcher", Feature.LOADERS)
MapFetcher: Any = _find("utils.data._utils.fetch._MapDatasetFetcher")
NEXT_INDEX, RESET = "_next_index", "_reset"
batches_given: Callable[[Any], int] = operator.attrgetter("_num_yielded")
next_task: Callable[[Any], int] = operator.attrgetter("_send_idx")
awaited_task: Callable[[Any], int] = operator.attrgetter("_rcvd_idx")
outstanding_tasks: Callable[[Any], Any] = operator.attrgetter("_task_info")


def batches_plainly(iterator: Any) -> bool:
    """False where the script's own batch sampler decides which samples go together."""
    return plain_batching(iterator) is not None or not iterator._auto_collation


def goes_in_order(iterator: Any) -> bool:
    sampler = iterator._index_sampler
    return type(sampler.sampler if type(sampler) is BatchSampler else sampler) is torch.utils.data.SequentialSampler


def plain_batching(iterator: Any) -> tuple[int, bool] | None:
    """The batch size and `drop_last`, where torch's own batch sampler makes the batches."""
    sampler = iterator._index_sampler
    return (sampler.batch_size, sampler.drop_last) if type(sampler) is BatchSampler else None


def sampler_of(iterator: Any) -> Any:
    """The one that gives single keys, if there is one."""
    return iterator._index_sampler.sampler if plain_batching(iterator) else iterator._index_sampler


def restart_sampler(iterator: Any) -> None:
    iterator._sampler_iter = iter(iterator._index_sampler)


def count_batch(iterator: Any) -> None:
    """One that we have made in its place."""
    iterator._num_yielded += 1


def keep_in_order(iterator: Any) -> None:
    iterator._in_order = True


def set_collate(iterator: Any, collate: Callable[[Any], Any]) -> None:
    """For one pass. The loader keeps its own."""
    iterator._collate_fn = collate


class LoaderParts(NamedTuple):
    """What a loader and its iterator both know. A script may keep either and let the other go."""

    dataset: Any
    keys: Any
    """The batch sampler, or without batching the sampler."""
    is_batched: bool
    workers: int
    collate: object

    @classmethod
    def of(cls, owner: Any) -> LoaderParts:
        prefix = "_" if isinstance(owner, LoaderIterator) else ""
        dataset, workers, collate = (getattr(owner, prefix + name) for name in ("dataset", "num_workers", "collate_fn"))
        return cls(dataset, owner._index_sampler, owner._auto_collation, workers, collate)


def has_persistent_workers(iterator: Any) -> bool:
    return bool(getattr(iterator, "_persistent_workers", False))


class Loading(NamedTuple):
    """How a loader's iterator makes its batches."""

    dataset: Any
    has_indices: bool
    workers: int
    is_batched: bool
    collate: Callable[[Any], Any]
    custom_collate: Callable[[list[Any]], Any] | None
    batch_size: int | None

    @classmethod
    def of(cls, iterator: Any) -> Loading:
        dataset, is_batched, collate = iterator._dataset, iterator._auto_collation, iterator._collate_fn
        custom = collate if is_batched and collate is not default_collate else None
        # Not the dataset's class: a library may hand torch's iterator a stream of its own making.
        has_indices = iterator._dataset_kind == DatasetKind.Map
        size = batching[0] if (batching := plain_batching(iterator)) else None
        return cls(dataset, has_indices, iterator._num_workers, is_batched, collate, custom, size)

    def load(self, keys: list[int]) -> Any:
        return self.fetch(keys if self.is_batched or len(keys) != 1 else keys[0])

    def fetch(self, keys: object) -> Any:
        """`keys` are as the sampler would give them."""
        fetcher = DatasetKind.create_fetcher(DatasetKind.Map, self.dataset, self.is_batched, self.collate, False)
        return fetcher.fetch(keys)


# Modes

if TYPE_CHECKING:
    from torch.overrides import TorchFunctionMode as TorchFunctionMode
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    TorchFunctionMode = _find("overrides.TorchFunctionMode", Feature.LOSS_CODE, object)
    TorchDispatchMode = _find("utils._python_dispatch.TorchDispatchMode", Feature.RERUNS, object)

Context = Callable[[], contextlib.AbstractContextManager[Any]]
without_function_modes: Context = _find("_C.DisableTorchFunction", Feature.LOSS_CODE, contextlib.nullcontext)
without_dispatch_modes: Context = _find(
    "utils._python_dispatch._disable_current_modes", Feature.RERUNS, contextlib.nullcontext
)
POINTWISE = _find("Tag.pointwise", Feature.RERUNS)
push_function_mode = _find("_C._push_on_torch_function_stack", Feature.LOSS_CODE)
pop_function_mode = _find("_C._pop_torch_function_stack", Feature.LOSS_CODE)
count_function_modes = _find("_C._len_torch_function_stack", Feature.LOSS_CODE)
_DeviceContext = _find("utils._device.DeviceContext")
_KEEPS_TO_THE_BOTTOM = (
    _DeviceContext if _DeviceContext and "_push_mode" in _DeviceContext.__enter__.__code__.co_names else ()
)
if Feature.LOSS_CODE in missing:
    count_function_modes, push_function_mode = int, id


_HigherOrderOperator = _find("_ops.HigherOrderOperator", otherwise=())


class _WholeOperator:
    """Shows `flex_attention` or `torch.cond`, which take functions, as one op that writes to no argument."""

    is_view, tags, _schema = False, (), SimpleNamespace(arguments=())

    def __init__(self, op: Any) -> None:
        self.overloadpacket, self.name, self.namespace = op, op.name, op.namespace

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.overloadpacket(*args, **kwargs)


@functools.cache
def as_an_op(function: Any) -> Operator:
    """Of what a mode with `supports_higher_order_operators` is given."""
    return _WholeOperator(function) if isinstance(function, _HigherOrderOperator) else function


def add_function_mode(mode: TorchFunctionMode) -> None:
    """Put `mode` beneath the user's own modes, so that their `with` blocks still pop what they pushed."""
    others = [other for other in _take_function_modes() if other is not mode]
    # set_default_device may need its mode at the bottom. `with torch.device(...)` pushes and pops like any other.
    is_default_device = (
        bool(others) and isinstance(others[0], _KEEPS_TO_THE_BOTTOM) and hasattr(others[0], "old_device")
    )
    others.insert(int(is_default_device), mode)
    for other in others:
        push_function_mode(other)


def remove_function_mode(mode: TorchFunctionMode) -> None:
    if count_function_modes():
        top = pop_function_mode()
        if count_function_modes():
            remove_function_mode(mode)
        if top is not mode:
            push_function_mode(top)


def _take_function_modes() -> list[TorchFunctionMode]:
    return [pop_function_mode() for _ in range(count_function_modes())][::-1]


_tracing_state = _find("_C._get_tracing_state", otherwise=bool)
_in_a_transform = _find("_C._are_functorch_transforms_active", otherwise=bool)
is_of_a_transform: Callable[[Tensor], bool] = _find(
    "_C._functorch.is_functorch_wrapped_tensor", otherwise=lambda _: False
)
"""Whether `vmap` or `grad` has wrapped it. One that is stored on a module outlives its use."""
_dispatch_mode, _FAKE = _find("_C._get_dispatch_mode"), _find("_C._TorchDispatchModeKey.FAKE")
_count_dispatch_modes = _find("_C._len_torch_dispatch_stack", otherwise=int) if _dispatch_mode and _FAKE else int
_is_capturing = _find("cuda.is_current_stream_capturing", otherwise=bool)
cuda_has_started: Callable[[], object] = functools.partial(vars(torch.cuda).get, "_initialized")
any_autocast_enabled: Callable[[], bool] = _find("_C._is_any_autocast_enabled", otherwise=lambda: True)
_autocast_dtype = _find("get_autocast_dtype")
_has_autocast = _find("amp.is_autocast_available", otherwise=lambda kind: False)
_mps_generator = _find("mps._get_default_mps_generator")
if _find("backends.mps.is_built", otherwise=bool)():
    # Torch's own answer leaves MPS out.
    any_autocast_enabled = functools.partial(bool, True)


def generators_of(kind: str) -> Sequence[torch.Generator]:
    """The default one of each device of a kind that has been started."""
    if kind == "mps":
        return [_mps_generator()] if _mps_generator else []
    return getattr(getattr(torch, kind), "default_generators", ())


def is_tracing() -> bool:
    """True where tensors stand for values to come: in jit.trace, export, torch.func and CUDA graph capture."""
    if _tracing_state() or _in_a_transform() or (_count_dispatch_modes() and _dispatch_mode(_FAKE)):
        return True
    return bool(cuda_has_started() and not device.lost and _is_capturing())


def autocast_state() -> dict[str, torch.dtype]:
    if _autocast_dtype:
        kinds = ("cpu", "cuda", "xpu", *filter(_has_autocast, [*other_kinds]))
        return {kind: _autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
    on_host = {"cpu": torch.get_autocast_cpu_dtype()} if torch.is_autocast_cpu_enabled() else {}
    return on_host | ({"cuda": torch.get_autocast_gpu_dtype()} if torch.is_autocast_enabled() else {})


# Kernels

_keys_after = _find("_C._dispatch_keyset_full_after", Feature.GUARDS)
_BACKEND_SELECT = _find("_C.DispatchKey.BackendSelect", Feature.GUARDS)
_COMPOSITE = _find("_C.DispatchKey.CompositeImplicitAutograd", Feature.GUARDS)
_find("_ops.OpOverload.redispatch", Feature.GUARDS)
remove_kernels: Callable[[Any], None] = _find("library.Library._destroy", Feature.GUARDS)
_graph_task: Callable[[], int] = _find("_C._current_graph_task_id", Feature.GUARDS)
AFTER_BACKEND_SELECT = None if Feature.GUARDS in missing else _keys_after(_BACKEND_SELECT)


def decomposition_of(op: Operator) -> Callable[..., Any]:
    return functools.partial(op._op_dk, _COMPOSITE)


def in_backward() -> bool:
    return _graph_task() != -1


def arguments_of(op: Operator) -> list[Any]:
    return list(op._schema.arguments)


# Autograd

current_backward_node: Callable[[], Any] = _find("_C._current_autograd_node", Feature.RERUNS, lambda: None)
next_node_number: Callable[[], int] = _find("_C._autograd._get_sequence_nr", Feature.BACKWARD_LINES, int)
SHOWS_UNPACK_HOOKS = bool(_find("_C._autograd.SavedTensor.unpack_hook"))
may_have_unpack_hooks = False
"""Where they do not show: whether the script has used any."""


def note_unpack_hooks() -> None:
    global may_have_unpack_hooks
    may_have_unpack_hooks = True


node_number: Callable[[Any], int] = (
    (lambda node: -2) if Feature.BACKWARD_LINES in missing else operator.methodcaller("_sequence_nr")
)


def result_shape(node: Any, position: int) -> tuple[int, ...]:
    """Of what the node's forward op returned. It is empty where torch does not tell."""
    try:
        return tuple(node._input_metadata[position].shape)
    except (AttributeError, RuntimeError):
        return ()


def saved_tensor(node: Any, name: str) -> Tensor | None:
    """What a node saved for backward. None behind a hook, because unpacking a checkpoint runs its forward pass."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    if raw is None or (raw.unpack_hook if SHOWS_UNPACK_HOOKS else may_have_unpack_hooks):
        return None
    try:
        saved = getattr(node, f"_saved_{name}")
    except RuntimeError:
        # Freed, or changed in place; backward will say so.
        return None
    return saved if isinstance(saved, Tensor) else None


def errors_of_unpacking(node: Any) -> list[str]:
    """What backward will say about the tensors that a node saved."""
    errors = []
    for name in (name.removeprefix("_raw") for name in dir(node) if name.startswith("_raw_saved_")):
        try:
            raw = getattr(node, f"_raw{name}")
            if not (getattr(raw, "unpack_hook", True) if SHOWS_UNPACK_HOOKS else may_have_unpack_hooks):
                getattr(node, name)
        except RuntimeError as error:
            errors.append(str(error))
    return errors


def saved_exponent(node: Any) -> float:
    exponent = getattr(node, "_saved_exponent", 0)
    return exponent if isinstance(exponent, int | float) else 0


def saved_reduction(node: Any) -> int:
    return int(node._saved_reduction)


def saved_dimension(node: Any) -> int:
    dimension = int(node._saved_dim)
    return dimension - 2**64 if dimension >= 2**63 else dimension


# The compiler

COMPILER_MODULE = "torch._dynamo.eval_frame"
COMPILER_SWITCHES = ("_maybe_set_eval_frame", "set_eval_frame")
COMPILED_CALLERS = ("compile_wrapper", "_fn")
is_compiling: Callable[[], bool] = _find("compiler.is_dynamo_compiling") or _find("_utils.is_compiling", otherwise=bool)
_frames = _find("_C._dynamo.eval_frame")
_set_stance = _find("compiler.set_stance")


class _CompiledCall(threading.local):
    is_running = False

    def note(self, is_running: bool) -> None:
        self.is_running = is_running


compiled_call = _CompiledCall()
"""The hook on Dynamo keeps it, also on threads that do not train, such as a device's own for backward passes."""


def in_compiled_backward() -> bool:
    """In the backward pass of a compiled region, or in a compiled call that a backward pass makes."""
    return compiled_call.is_running or type(current_backward_node()).__name__ == "CompiledFunctionBackward"


def may_have_compiled(eval_frame: Any) -> bool:
    """Dynamo patches torch once, when the first function is handed to it."""
    count = getattr(getattr(getattr(eval_frame, "TorchPatcher", None), "patch", None), "cache_info", None)
    return not (count and hasattr(eval_frame, "OptimizeContext")) or count().currsize > 0


def hidden_from_compiler(function: Callable[..., Any], *, with_callees: bool) -> Callable[..., Any]:
    """Inside a compiled region, Dynamo compiles each Python frame that runs. Ours must not be among them."""
    if hasattr(_frames, "set_code_exec_strategy"):
        action = _frames._FrameAction
        strategy = _frames._FrameExecStrategy(action.SKIP, action.SKIP if with_callees else action.DEFAULT)
        _frames.set_code_exec_strategy(function.__code__, strategy)
        return function
    if not hasattr(_frames, "skip_code"):
        return function

    def without_compiler(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return function(*args, **kwargs)
        before = _frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            _frames.set_eval_frame(before)

    _frames.skip_code(function.__code__)
    _frames.skip_code(without_compiler.__code__)
    return without_compiler if with_callees else function


@contextlib.contextmanager
def running_eagerly() -> Iterator[None]:
    with _set_stance("force_eager") if _set_stance and COMPILER_MODULE in sys.modules else contextlib.nullcontext():
        yield


# Ranks

_has_ranks = Feature.RANKS if torch.distributed.is_available() else None
default_store: Callable[[], Any] = _find("distributed.distributed_c10d._get_default_store", _has_ranks)
ranks_of: Callable[[Any], list[int]] = _find("distributed.get_process_group_ranks", otherwise=lambda group: [])
SETS_THE_DEFAULT_GROUP = "_update_default_pg"


def lets_replicas_differ(wrapper: Any) -> bool:
    """True of a DistributedDataParallel with uneven inputs, or with a hook that averages only now and then."""
    hooks = (getattr(hook, "__name__", "") for hook, _ in getattr(wrapper, "_comm_hooks", ()))
    return bool(wrapper._join_config.enable) or any("local" in name.lower() for name in hooks)
