"""The models and optimizers that the script uses. All are held weakly: `del model` must still free it."""

from __future__ import annotations

import itertools
import operator
import re
import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.probe import internals
from stepwatch.probe.readings import Norms, Readings, readable

LARGEST_FOLLOWED_BUFFER = 2**16
_WRAPPERS = {"OptimizedModule": "_orig_mod", "DistributedDataParallel": "module", "DataParallel": "module"}
_SHARDING = {"FSDPModule", "FullyShardedDataParallel", "DeepSpeedEngine"}
_CALLERS_SEARCHED = 10
_POSITION_TABLE = re.compile(r"(^|[._])(pos\w*|w?pe)(\.weight)?$")
_parameters_in = operator.itemgetter("params")
Attributes = dict[str, dict[str, bool | int | float]]


def unwrapped(module: nn.Module) -> nn.Module:
    while inner := _WRAPPERS.get(type(module).__name__):
        module = getattr(module, inner)
    return module


def is_sharded(module: nn.Module) -> bool:
    """By name, because importing FSDP takes a second."""
    kinds = {kind.__name__ for member in module.modules() for kind in type(member).__mro__}
    return bool(kinds & _SHARDING) or any(hasattr(parameter, "device_mesh") for parameter in module.parameters())


def has_state(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None or next(module.buffers(), None) is not None


def positions_in(path: str, tensor: Tensor) -> int | None:
    """The length of what looks like a position table."""
    is_linear = path.endswith(".weight") and not re.search("emb|wpe", path)
    return max(tensor.shape[:-1]) if _POSITION_TABLE.search(path) and tensor.dim() in (2, 3) and not is_linear else None


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Not state_dict(): that runs the user's hooks, and under FSDP it waits for other ranks."""
    return {_clean(path): tensor for path, tensor in (*module.named_parameters(), *module.named_buffers())}


class Model:
    """An outermost module, with what is looked up about it on every step."""

    def __init__(self, module: nn.Module, name: str, is_first: bool, readings: Readings) -> None:
        self.module, self.name = weakref.ref(module), name
        self._prefix = "" if is_first else f"{name}."
        self.last_used, self.has_buffers = 0, False
        self.parameters: list[Tensor] = []
        self.paths: dict[int, str] = {}
        self._buffer_slots: list[tuple[str, dict[str, Tensor | None], str]] = []
        self.table_names: dict[int, str] = {}
        self.sliced_tables: dict[str, int] = {}
        self.refresh()
        state = self.state()
        self._at_first: tuple[list[str], Norms] = (list(state), readings.norms(list(state.values())))
        self._attributes_at_first = self._attributes()
        self.frozen_at_first = {id(parameter) for parameter in self.parameters if not parameter.requires_grad}

    def refresh(self) -> None:
        if (module := self.module()) is None:
            return
        members = list(module.named_modules())
        self.parameters = list(module.parameters())
        self.paths = {id(member): _clean(path) for path, member in members}
        self.table_names = {id(m.weight): self.label(_clean(p)) for p, m in members if isinstance(m, nn.Embedding)}
        self.sliced_tables = {
            self.label(path): positions
            for path, tensor in self.state().items()
            if (positions := positions_in(path, tensor)) and id(tensor) not in self.table_names
        }
        self._buffer_slots = [
            (f"{_clean(path)}.{name}".lstrip("."), internals.buffers_of(member), name)
            for path, member in members
            if isinstance(internals.buffers_of(member), dict)
            for name, buffer in internals.buffers_of(member).items()
            if buffer is not None and buffer.is_floating_point() and buffer.layout is torch.strided
            if readable(buffer) is not None
            if buffer.numel() <= LARGEST_FOLLOWED_BUFFER
        ]
        self.has_buffers = bool(self._buffer_slots)

    def label(self, path: str) -> str:
        """A name that is unique across the script's models."""
        return f"{self._prefix}{path}" if path else self.name

    def state(self) -> dict[str, Tensor]:
        module = self.module()
        named = named_tensors(module) if module is not None else {}
        return {path: tensor for path, tensor in named.items() if not torch.nn.parameter.is_lazy(tensor)}

    def buffers(self) -> dict[str, Tensor]:
        """The small floating-point buffers, such as running statistics. They may be reassigned between steps."""
        return {path: buffer for path, owner, name in self._buffer_slots if (buffer := owner.get(name)) is not None}

    def began_nonfinite(self, path: str) -> bool:
        """True of masks and of "best so far" values, which hold Inf on purpose."""
        names, norms = self._at_first
        return any(names[position] == path for position in norms.suspicious())

    def changed_attributes(self) -> Attributes:
        """Plain numbers and switches that the script has changed since the start, such as a temperature."""
        changed = {
            path: {name: v for name, v in values.items() if self._attributes_at_first.get(path, {}).get(name) != v}
            for path, values in self._attributes().items()
        }
        return {path: values for path, values in changed.items() if values}

    def _attributes(self) -> Attributes:
        module = self.module()
        return {
            path: {n: v for n, v in vars(member).items() if type(v) in (bool, int, float) and not n.startswith("_")}
            for path, member in (module.named_modules() if module is not None else ())
        }


@dataclass(slots=True)
class _Optimizer:
    get: weakref.ref[Optimizer]
    last_used: int


class Models:
    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        self._models: dict[int, Model] = {}
        self._optimizers: dict[int, _Optimizer] = {}
        self.job = 0
        self._types_trained: set[tuple[type, int]] = set()
        self.tick = 0
        """Counts backward passes. What has not been used for a few of them is not part of the training now."""

    def __iter__(self) -> Iterator[Model]:
        return iter(list(self._models.values()))

    def see(self, module: nn.Module) -> Model | None:
        """The model that a top-level call belongs to; None for a loss or another module without state."""
        model = self._models.get(id(module))
        if model is None:
            module = unwrapped(module)
            model = self.owner(module)
            if model is None and has_state(module):
                model = self.add(_calling_module(module) or module)
        return model

    def add(self, module: nn.Module) -> Model:
        module = unwrapped(module)
        key, models = id(module), self._models
        if key not in models:
            for member in module.modules():
                models.pop(id(member), None)
            # A second model of the same build after some training is the next fold or trial. A copy is never trained.
            build = (type(module), sum(1 for _ in module.parameters()))
            self.job += build in self._types_trained and self.tick > 10 and module.training and torch.is_grad_enabled()
            self._types_trained.add(build)
            name, taken = type(module).__name__, {model.name for model in models.values()}
            name = next(n for n in (name, *(f"{name}#{i}" for i in range(2, len(taken) + 3))) if n not in taken)
            models[key] = Model(module, name, not any(m.parameters for m in models.values()), self._readings)
            weakref.finalize(module, models.pop, key, None).atexit = False
        return models[key]

    def owner(self, module: nn.Module) -> Model | None:
        return next((model for model in self if id(module) in model.paths), None)

    def name_of(self, module: nn.Module) -> str:
        model = self.owner(module)
        return model.label(model.paths[id(module)]) if model else type(module).__name__

    def named_state(self) -> dict[str, Tensor]:
        return {model.label(path): tensor for model in self for path, tensor in model.state().items()}

    def see_optimizer(self, optimizer: Optimizer) -> None:
        key, known = id(optimizer), self._optimizers
        if key in known:
            known[key].last_used = self.tick
        # Frameworks wrap an optimizer in another one, which shares its state.
        elif not isinstance(vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer"), Optimizer):
            known[key] = _Optimizer(weakref.ref(optimizer, lambda _: known.pop(key, None)), self.tick)

    def optimizers(self) -> list[Optimizer]:
        return [found for known in [*self._optimizers.values()] if (found := known.get()) is not None]

    def optimizers_in_use(self) -> list[Optimizer]:
        recent = self.tick - 2
        return [o for known in [*self._optimizers.values()] if known.last_used >= recent and (o := known.get())]

    def in_use(self) -> list[Model]:
        return [model for model in [*self._models.values()] if self.tick - model.last_used <= 2]

    def trainable(self, loose: Sequence[Tensor]) -> list[Tensor]:
        lists = [model.parameters for model in self.in_use()]
        for optimizer in self.optimizers_in_use():
            lists += map(_parameters_in, optimizer.param_groups)
        # The usual case, found with no Python for each parameter.
        if len(lists) == 2 and not loose and len(lists[0]) == len(lists[1]) and all(map(operator.is_, *lists)):
            return lists[0]
        everything = [*itertools.chain(*lists, loose)]
        return [*dict(zip(map(id, everything), everything, strict=True)).values()]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _clean(path: str) -> str:
    return path.replace("._orig_mod", "").replace("_orig_mod.", "")


def _calling_module(module: nn.Module) -> nn.Module | None:
    """The module whose method called this one without going through `__call__`, as `training_step` does."""
    found = None
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_CALLERS_SEARCHED):
        if frame is None:
            break
        code = frame.f_code
        # Reading f_locals keeps a frame's variables alive until it returns, so only short-lived frames are read.
        if code.co_varnames[:1] == ("self",) and code.co_name.endswith(("forward", "step", "loss")):
            caller: Any = frame.f_locals.get("self")
            if isinstance(caller, nn.Module) and any(unwrapped(member) is module for member in caller.modules()):
                found = caller
        frame = frame.f_back
    return found
