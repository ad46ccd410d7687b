"""A second device, "sim", whose memory is the host's. It counts what a GPU would make the host wait for.

It also has CUDA's worst habit: a kernel that meets a bad index returns as if all were well, and every later call
fails. Registering a backend cannot be undone, so only a process of its own may import this.
"""

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
SIM = "sim:0"
ON_THE_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
BAD_VALUE_PHRASES = (
    "out of bounds",
    "out of range",
    "between 0 and 1",
    "probability",
    "p_in",
    "Poisson",
    "idx <",
    "invalid",
    "Number of elements",
)
DATA_DEPENDENT = ("nonzero", "masked_select", "unique", "bincount", "equal", "_local_scalar_dense")


class counters:
    waits = 0
    kernels = 0
    dead = False


def _alive():
    if counters.dead:
        raise RuntimeError("CUDA error: device-side assert triggered")


def to_sim(host):
    """A sim tensor over the same memory. Its storage object, which torch keeps alive, owns the host's."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(SIM), memory.nbytes())
    storage.host = memory
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    _point(tensor, storage, host)
    return tensor


def _point(tensor, storage, like):
    aten.set_.source_Storage_storage_offset.redispatch(
        ON_THE_HOST, tensor, storage, like.storage_offset(), like.shape, like.stride()
    )


def to_host(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(
        tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _is_sim(value):
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def _run(op, *args, **kwargs):
    _alive()
    counters.kernels += 1
    is_masked = "index" in op.name() and any(
        _is_sim(i) and i.dtype == torch.bool for a in args if isinstance(a, list) for i in a
    )
    counters.waits += is_masked or any(word in op.name() for word in DATA_DEPENDENT)
    pairs = []

    def unwrap(value):
        if _is_sim(value):
            pairs.append((to_host(value), value))
            return pairs[-1][0]
        if isinstance(value, torch.Tensor) and value.dim() and "index" not in op.name() and "ctc" not in op.name():
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def wrap(value):
        if not isinstance(value, torch.Tensor):
            return value
        given = [sim for host, sim in pairs if host is value]
        return given[0] if given else to_sim(value)

    host_args, host_kwargs = tree_map(unwrap, (args, kwargs))
    try:
        result = op(*host_args, **host_kwargs)
    except (IndexError, RuntimeError) as error:
        if not any(phrase in str(error) for phrase in BAD_VALUE_PHRASES):
            raise
        result = _garbage(op, host_args, host_kwargs)
    for host, sim in pairs:
        if host.shape != sim.shape:
            _point(sim, to_sim(host).untyped_storage(), host)
    return tree_map(wrap, result)


def _garbage(op, args, kwargs):
    def harmless(value):
        if not isinstance(value, torch.Tensor):
            return value
        return torch.full_like(value, 0.5) if value.is_floating_point() else torch.zeros_like(value)

    counters.dead = True
    return op(*tree_map(harmless, args), **kwargs)


def _copy(destination, source, non_blocking=False):
    _alive()
    counters.waits += _is_sim(source) and not _is_sim(destination)
    counters.kernels += 1
    (to_host(destination) if _is_sim(destination) else destination).copy_(
        to_host(source) if _is_sim(source) else source
    )
    return destination


def _empty(size, stride=None, *, dtype=None, memory_format=None, **_):
    _alive()
    if stride is not None:
        return to_sim(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))
    return to_sim(torch.empty(size, dtype=dtype, memory_format=memory_format, device="cpu"))


def _to_copy(source, **options):
    """Torch would ask this backend for pinned memory, which it cannot give."""
    if options.get("non_blocking") and _is_sim(source) and options.get("device") == torch.device("cpu"):
        _alive()
        return to_host(source).to(options.get("dtype"), copy=True)
    return aten._to_copy.default._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, source, **options)


class Event:
    """The device runs a few steps behind the host."""

    def record(self):
        self._polls_left = 5

    def query(self):
        self._polls_left -= 1
        return self._polls_left <= 0

    def synchronize(self):
        counters.waits += 1


def _metadata_only(op):
    return lambda *args, **kwargs: op.redispatch(ON_THE_HOST, *args, **kwargs)


_setup_privateuseone_for_python_backend("sim")
torch.sim.Event = Event
_library = torch.library.Library("aten", "IMPL")
_special = {"empty.memory_format": _empty, "empty_strided": _empty, "copy_": _copy, "_to_copy": _to_copy}
_special |= {
    name: _metadata_only(getattr(aten, name).default) for name in ("view", "as_strided", "_reshape_alias", "unfold")
}
for _name, _kernel in _special.items():
    _library.impl(_name, _kernel, "PrivateUse1")


def _kernel_for(op):
    return lambda *args, **kwargs: _run(op, *args, **kwargs)


# Every op that has a CPU kernel of its own, and the fused ones, which would otherwise fall apart into many kernels.
for _qualified in torch._C._dispatch_get_all_op_names():
    _namespace, _, _name = _qualified.partition("::")
    _has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(_qualified, "CPU")
    if (
        _namespace == "aten"
        and _name not in _special
        and (_has_kernel or _name in ("_foreach_norm.Scalar", "convolution", "convolution_backward"))
    ):
        _packet, _, _overload = _name.partition(".")
        _op = getattr(getattr(aten, _packet), _overload or "default")
        if not _op.is_view and _name != "one_hot" and not _name.startswith("set_"):
            _library.impl(_name, _kernel_for(_op), "PrivateUse1")
