"""Keeps tensors for a later diagnosis, within one budget in bytes for the host and one for each device.

A view keeps its whole storage alive, so storages are what is counted. A tensor that does not fit is referred to weakly,
and can be had for as long as the script itself holds its memory.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict

import torch
from torch import Tensor

from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.torch_compat import is_cpu, is_nested

TINY_BYTES = 2**16
"""A storage of up to this size costs less to hold than to count."""
_SLACK_BYTES = 2**20
_MOST_REMEMBERED = 4096


class _Pin:
    """Our one strong reference to a storage. It goes with the last `Kept` that uses it, or when the budget says so."""

    __slots__ = ("__weakref__", "is_shared", "nbytes", "step", "tensor")

    def __init__(self, tensor: Tensor, nbytes: int, is_shared: bool, step: int) -> None:
        self.tensor: Tensor | None = tensor
        self.nbytes, self.is_shared, self.step = nbytes, is_shared, step


class Kept:
    """A tensor's values, for as long as the budget or the script holds them."""

    __slots__ = ("_base", "_built", "_geometry", "_pin", "_version", "is_copy", "is_on_host", "original")

    def __init__(self, tensor: Tensor) -> None:
        self.original = self._base = weakref.ref(tensor)
        self.is_copy, self.is_on_host = False, is_cpu(tensor)
        self._geometry = None
        self._pin: _Pin | None = None
        self._built: weakref.ref[Tensor] | None = None
        self._version = torch_compat.version(tensor)
        if _is_plain(tensor):
            self._base = weakref.ref(_base_of(tensor))
            self._geometry = (tensor.shape, tensor.stride(), tensor.storage_offset())

    def get(self) -> Tensor | None:
        """Detached, and the same object for as long as the caller holds it."""
        if self._built and (built := self._built()) is not None:
            return built
        if (memory := self._memory()) is None:
            return None
        try:
            with torch.no_grad():
                view = memory.detach()
                if self._geometry and not self.is_copy:
                    view = view.as_strided(*self._geometry)
        except RuntimeError:
            # The script has shrunk the storage.
            return None
        self._built = weakref.ref(view)
        return view

    @property
    def is_pinned(self) -> bool:
        return self._pin is not None and self._pin.tensor is not None

    @property
    def is_shared(self) -> bool:
        """Whether we hold it in shared memory."""
        return self._pin is not None and self._pin.is_shared

    @property
    def was_modified(self) -> bool:
        memory = None if self.is_copy else self._memory()
        return memory is not None and torch_compat.version(memory) != self._version

    def hold(self, pin: _Pin, *, is_copy: bool = False) -> None:
        self._pin, self.is_copy = pin, is_copy

    def release(self) -> None:
        self._pin = None

    def leave_shared_memory(self) -> None:
        pin = self._pin
        if pin and pin.is_shared and (held := pin.tensor) is not None:
            if self._geometry:
                held = held.as_strided((pin.nbytes // held.element_size(),), (1,), 0)
            pin.tensor, pin.is_shared = held.clone(), False
            self._version = torch_compat.version(pin.tensor)

    def _memory(self) -> Tensor | None:
        if self._pin and self._pin.tensor is not None:
            return self._pin.tensor
        return None if self.is_copy else self._base()


class Budget:
    def __init__(self, most_bytes: float) -> None:
        self.most_bytes = most_bytes
        self._pins: defaultdict[int, weakref.WeakValueDictionary[object, _Pin]]
        self._pins = defaultdict(weakref.WeakValueDictionary)
        self._at_most: defaultdict[int, int] = defaultdict(int)
        """By device. Pins die unannounced, so the true sum is taken only when this bound is too high."""
        self._step, self.is_in_use = 0, False
        self._first_seen: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._first_versions: dict[tuple[int, int], int] = {}
        """By id and size. Torch refuses to swap a buffer that has a weak reference."""
        self._lock = threading.RLock()
        """A prefetching thread keeps batches too."""

    def step_ended(self) -> None:
        """What has been kept until now may give way to what comes next."""
        self._step += 1

    def keep_from_loader(self, tensor: Tensor, *, copy: bool) -> Kept:
        """Its shared memory may be held, since the batch gives that back when its step ends."""
        self.is_in_use = True
        kept, (nbytes, is_shared, is_borrowed) = Kept(tensor), _storage(tensor)
        if is_cpu(tensor) and (copy or is_borrowed or _is_small_part(tensor, nbytes)):
            self._copy(kept, tensor)
        elif not (_is_small_part(tensor, nbytes) and self._outlasts_steps(tensor)):
            self._pin(kept, tensor, nbytes, is_shared)
        return kept

    def keep(self, tensor: Tensor, most_bytes: float = float("inf")) -> tuple[Kept, int]:
        """For any other tensor. Also returns by how many bytes, of at most `most_bytes`, the held memory grew."""
        self.is_in_use = True
        kept, (nbytes, is_shared, is_borrowed) = Kept(tensor), _storage(tensor)
        is_awkward = is_shared or is_borrowed or _is_small_part(tensor, nbytes)
        # Such as a whole dataset, which a copy for each step would cost dearly.
        if is_awkward and self._outlasts_steps(tensor):
            return kept, 0
        if is_awkward and is_cpu(tensor):
            nbytes = size_of(tensor)
            if nbytes <= most_bytes:
                self._copy(kept, tensor)
        elif nbytes <= most_bytes:
            self._pin(kept, tensor, nbytes, False)
        return kept, nbytes if kept.is_pinned else 0

    def is_rewritten(self, tensor: Tensor) -> bool:
        """Since it was first asked about."""
        if len(self._first_versions) >= _MOST_REMEMBERED:
            self._first_versions.clear()
        version = torch_compat.version(tensor)
        return self._first_versions.setdefault((id(tensor), tensor.numel()), version) < version

    def _copy(self, kept: Kept, tensor: Tensor) -> None:
        with self._lock:
            if self._make_room(tensor.get_device(), nbytes := size_of(tensor)):
                pin = self._pins[tensor.get_device()][object()] = _Pin(
                    tensor.detach().clone(), nbytes, False, self._step
                )
                kept.hold(pin, is_copy=True)

    def _pin(self, kept: Kept, tensor: Tensor, nbytes: int, is_shared: bool) -> None:
        pins, key = self._pins[tensor.get_device()], _key(tensor)
        with self._lock:
            if (pin := pins.get(key)) and pin.tensor is not None:
                pin.step = self._step
                kept.hold(pin)
            elif self._make_room(tensor.get_device(), nbytes):
                # Shared memory is left tensor by tensor, so no other may use its pin.
                pin = pins[object() if is_shared else key] = _Pin(tensor.detach(), nbytes, is_shared, self._step)
                kept.hold(pin)

    def _make_room(self, place: int, nbytes: int) -> bool:
        if nbytes > self.most_bytes:
            return False
        if self._at_most[place] + nbytes > self.most_bytes:
            pins = [pin for pin in self._pins[place].values() if pin.tensor is not None]
            held = sum(pin.nbytes for pin in pins)
            for pin in sorted(pins, key=lambda pin: pin.step):
                if held + nbytes > self.most_bytes and pin.step < self._step:
                    held, pin.tensor, pin.is_shared = held - pin.nbytes, None, False
            self._at_most[place] = held
            if held + nbytes > self.most_bytes:
                return False
        self._at_most[place] += nbytes
        return True

    def _outlasts_steps(self, tensor: Tensor) -> bool:
        base = _base_of(tensor)
        seen = self._first_seen.get(id(base))
        if seen and seen[0]() is base:
            return seen[1] < self._step
        if len(self._first_seen) >= _MOST_REMEMBERED:
            self._first_seen.clear()
        self._first_seen[id(base)] = (weakref.ref(base), self._step)
        return False


def size_of(tensor: Tensor) -> int:
    values = torch_compat.dense_part(tensor) if tensor.is_sparse else tensor
    return values.numel() * values.element_size()


def is_tiny(tensor: Tensor) -> bool:
    """Whether it can be held as it is: a small storage that torch has allocated."""
    nbytes, is_shared, is_borrowed = _storage(tensor)
    return nbytes <= TINY_BYTES and not (is_shared or is_borrowed)


def _storage(tensor: Tensor) -> tuple[int, bool, bool]:
    """Its size, whether it is in shared memory, and whether it is a buffer of the script's, such as an mmap."""
    if tensor.layout is not torch.strided or torch_compat.is_wrapper(tensor):
        return size_of(tensor), False, False
    try:
        storage = torch_compat.storage_of(tensor)
        if not is_cpu(tensor):
            return storage.nbytes(), False, False
        is_shared = storage.is_shared()
        is_torchs = is_shared or torch_compat.is_resizable(storage) or _is_page_locked(tensor)
        return storage.nbytes(), is_shared, not is_torchs
    except RuntimeError:
        # The wrappers of torch.func have no storage.
        return size_of(tensor), False, False


def _is_page_locked(tensor: Tensor) -> bool:
    """As a loader's batch is with `pin_memory`. Asking must not be what starts CUDA."""
    return bool(torch_compat.cuda_has_started()) and tensor.is_pinned()


def _is_small_part(tensor: Tensor, storage_bytes: int) -> bool:
    return storage_bytes > 2 * size_of(tensor) + _SLACK_BYTES


def _is_plain(tensor: Tensor) -> bool:
    """Whether a view of its storage can stand for it."""
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided and not is_nested(tensor)
    return is_dense and not (tensor.is_conj() or tensor.is_neg() or tensor.is_quantized)


def _base_of(tensor: Tensor) -> Tensor:
    base = torch_compat.base_of(tensor)
    return base if type(base) is Tensor and base.dtype is tensor.dtype and _is_plain(base) else tensor


def _key(tensor: Tensor) -> object:
    try:
        return (torch_compat.storage_key(tensor), tensor.dtype) if _is_plain(tensor) else object()
    except RuntimeError:
        return object()
