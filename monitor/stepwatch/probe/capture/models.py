"""The models and optimizers that the script uses. All are held weakly: `del model` must still free it."""

from __future__ import annotations

import itertools
import operator
import re
import sys
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.probe.capture.carried_state import CarriedState
from stepwatch.probe.capture.host_reads import Exposure, exposure_of
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.runtime.instances import instances
from stepwatch.probe.stats.transfers import Norms, Readings, readable

LARGEST_FOLLOWED_BUFFER = 2**16
_WRAPPERS = {
    "OptimizedModule": torch_compat.COMPILED_MODULE,
    "DistributedDataParallel": "module",
    "DataParallel": "module",
}
_SHARDING = {"FSDPModule", "FullyShardedDataParallel", "DeepSpeedEngine"}
_FRUITLESS_SEARCHES = 3
"""For an optimizer. Each goes through all of Python's objects."""
_CALLERS_SEARCHED = 10
_POSITION_TABLE = re.compile(r"(^|[._])(pos\w*|w?pe)(\.weight)?$")
_last_used = operator.attrgetter("last_used")
_leaves_of = operator.attrgetter("leaves")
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

    def __init__(self, module: nn.Module, number: int, is_first: bool, readings: Readings) -> None:
        self.module, self.key, self.kind, self.number = weakref.ref(module), id(module), type(module).__name__, number
        self.name = self.kind if number == 1 else f"{self.kind}#{number}"
        self._prefix = "" if is_first else f"{self.name}."
        self.first_seen = time.time()
        self.exposure = Exposure.NONE
        self.evaluations = 0
        """How often it has gone from learning in training mode to being evaluated."""
        self.is_learning = False
        self.was_left_in_eval_mode = False
        """The script has not set its mode since it was evaluated, after some training."""
        self.first_tick, self.last_used, self.has_buffers = 0, 0, False
        self.parameters: list[Tensor] = []
        self.leaves: list[Tensor] = []
        """Those that can have a gradient. In meta-learning, a model's weights are computed from another's."""
        self.ever_held: set[int] = set()
        """Those that an optimizer has held. By id, as `swap_tensors` refuses a tensor that has a weak reference."""
        self.sizes = 0
        """A hash of its parameters' sizes."""
        self.paths: dict[int, str] = {}
        self._buffer_places: tuple[Any, ...] = ((), (), ())
        """Their paths, the dicts that hold them, and their names there."""
        self.carried = CarriedState()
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
        self.leaves = [parameter for parameter in self.parameters if parameter.is_leaf]
        self.sizes = hash(tuple(0 if nn.parameter.is_lazy(p) else p.numel() for p in self.parameters))
        self.exposure = exposure_of(member for _, member in members)
        self.paths = {id(member): _clean(path) for path, member in members}
        self.carried.refresh([member for _, member in members])
        tables = ((path, member) for path, member in members if isinstance(member, nn.Embedding | nn.EmbeddingBag))
        self.table_names = {id(table.weight): self.label(_clean(path)) for path, table in tables}
        self.sliced_tables = {
            self.label(path): positions
            for path, tensor in self.state().items()
            if (positions := positions_in(path, tensor)) and id(tensor) not in self.table_names
        }
        slots = [
            (f"{_clean(path)}.{name}".lstrip("."), torch_compat.buffers_of(member), name)
            for path, member in members
            if isinstance(torch_compat.buffers_of(member), dict)
            for name, buffer in torch_compat.buffers_of(member).items()
            if buffer is not None and buffer.is_floating_point() and buffer.layout is torch.strided
            if readable(buffer) is not None
            if buffer.numel() <= LARGEST_FOLLOWED_BUFFER
        ]
        self.has_buffers, self._buffer_places = bool(slots), tuple(zip(*slots, strict=True)) or ((), (), ())

    def note_held(self, held: set[int]) -> None:
        self.ever_held = {key for key in map(id, self.parameters) if key in held or key in self.ever_held}

    def note_learning(self) -> None:
        self.is_learning, self.was_left_in_eval_mode = True, False

    def note_mode_was_set(self) -> None:
        self.was_left_in_eval_mode = False

    def note_evaluation(self) -> None:
        self.evaluations, self.is_learning = self.evaluations + self.is_learning, False
        self.was_left_in_eval_mode = self.evaluations > 0

    def label(self, path: str) -> str:
        """A name that is unique across the script's models."""
        return f"{self._prefix}{path}" if path else self.name

    def state(self) -> dict[str, Tensor]:
        module = self.module()
        named = named_tensors(module) if module is not None else {}
        return {path: tensor for path, tensor in named.items() if not torch.nn.parameter.is_lazy(tensor)}

    def buffers(self) -> dict[str, Tensor]:
        """The small floating-point buffers, such as running statistics. They may be reassigned between steps."""
        paths, owners, names = self._buffer_places
        buffers = dict(zip(paths, map(dict.get, owners, names), strict=True))
        return (
            buffers
            if type(None) not in map(type, buffers.values())
            else {p: b for p, b in buffers.items() if b is not None}
        )

    def state_dict_layout(self) -> tuple[dict[str, str], list[str]]:
        """How its state dict differs from `state`: the further names of shared tensors, and what it leaves out."""
        module, first_names = self.module(), {id(tensor): path for path, tensor in self.state().items()}
        kept = {} if module is None else {_clean(path): t for path, t in torch_compat.persistent_tensors(module)}
        names = {path: first_names[id(tensor)] for path, tensor in kept.items() if id(tensor) in first_names}
        return {p: first for p, first in names.items() if p != first}, [
            p for p in first_names.values() if p not in kept
        ]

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

    def unfrozen(self) -> list[str]:
        return [path for path, each in self.state().items() if id(each) in self.frozen_at_first and each.requires_grad]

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
    """A step's work must not grow with the models that it does not use, as a sweep may keep thousands."""

    def __init__(self, readings: Readings, given: Iterable[nn.Module], job: int = 0) -> None:
        """`given` are the models that the script has named, on whichever thread."""
        self._readings, self._given = readings, given
        self._models: dict[int, Model] = {}
        self._set_aside: dict[int, Model] = {}
        self._owners: dict[int, Model] = {}
        self._recent: dict[int, Model] = {}
        self._numbers: defaultdict[str, set[int]] = defaultdict(set)
        """Those that tell apart the living models of each class."""
        self._optimizers: dict[int, _Optimizer] = {}
        self._recent_optimizers: dict[int, _Optimizer] = {}
        self.newest: Callable[[], Optimizer | None] = lambda: None
        """The optimizer that was seen last for the first time, while it lives."""
        self.job = job
        self.newcomer_at: int | None = -1
        """The tick at which a model or an optimizer was first seen whose settings have not been recorded."""
        self._has_new_model, self._searches_left = False, _FRUITLESS_SEARCHES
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
            model = self._owners.get(id(module))
            if model is None and has_state(module):
                given = (outer for outer in [*self._given] if any(member is module for member in outer.modules()))
                model = self.add(next(given, None) or _calling_module(module) or module)
            elif model and self._set_aside.pop(model.key, None):
                self._models[model.key] = model
        if model:
            model.last_used, self._recent[model.key] = self.tick, model
        return model

    def add(self, module: nn.Module) -> Model:
        module = unwrapped(module)
        key, models = id(module), self._models
        if key in self._set_aside:
            models[key] = self._set_aside.pop(key)
        if key not in models:
            for member in module.modules():
                self._remove(id(member))
            # A second model of the same build after some training is the next fold or trial. A copy is never trained.
            build = (type(module), sum(1 for _ in module.parameters()))
            self.job += build in self._types_trained and self.tick > 10 and module.training and torch.is_grad_enabled()
            self._types_trained.add(build)
            taken = self._numbers[type(module).__name__]
            number = next(n for n in itertools.chain((1, 2), itertools.count(len(taken) + 1)) if n not in taken)
            taken.add(number)
            is_first = not any(model.parameters for model in models.values())
            model = models[key] = self._recent[key] = Model(module, number, is_first, self._readings)
            model.last_used, model.first_tick, self._has_new_model = self.tick, self.tick, True
            self._note_newcomer()
            self._owners.update(dict.fromkeys(model.paths, model))
            weakref.finalize(module, _remove_from, weakref.ref(self), key).atexit = False
        return models[key]

    def refresh_those_in_use(self) -> None:
        held = {id(each) for optimizer in self.optimizers_in_use() for each in parameters_of(optimizer)}
        for model in self.in_use():
            self._disown(model)
            model.refresh()
            model.note_held(held)
            self._owners.update(dict.fromkeys(model.paths, model))

    def note_evaluation_with_gradients(self, called: Iterable[int]) -> None:
        """By the modules' ids. Until its step has ended, such a call may as well be training in eval mode."""
        for model in filter(None, map(self._owners.get, called)):
            if model.is_learning:
                model.note_evaluation()

    def forget_newcomers(self) -> None:
        self.newcomer_at = None

    def set_all_aside(self) -> None:
        """They are another thread's. Each comes back when the watched thread uses it."""
        self._set_aside |= self._models
        self._models, self._recent, self._optimizers, self._recent_optimizers = {}, {}, {}, {}
        self.newest = lambda: None

    def owner(self, module: nn.Module) -> Model | None:
        return self._owners.get(id(module))

    def name_of(self, module: nn.Module) -> str:
        model = self._owners.get(id(module))
        return model.label(model.paths[id(module)]) if model else type(module).__name__

    def named_state(self, *, in_use: bool = False) -> dict[str, Tensor]:
        models = self.in_use() if in_use else self
        return {model.label(path): tensor for model in models for path, tensor in model.state().items()}

    def see_optimizer(self, optimizer: Optimizer) -> None:
        key, known = id(optimizer), self._optimizers
        if key not in known:
            # Frameworks wrap an optimizer in another one, which shares its state.
            if isinstance(vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer"), Optimizer):
                return
            known[key] = _Optimizer(weakref.ref(optimizer, lambda _: known.pop(key, None)), self.tick)
            self.newest = known[key].get
            self._note_newcomer()
        known[key].last_used, self._recent_optimizers[key] = self.tick, known[key]

    def look_for_optimizers(self) -> None:
        """A new model's, which no hook is shown until the script clears the gradients or updates."""
        if self._has_new_model and not self._optimizers and self._searches_left:
            own = {id(parameter) for model in self.in_use() for parameter in model.parameters}
            for found in all_optimizers():
                if not own.isdisjoint(map(id, parameters_of(found))):
                    self.see_optimizer(found)
            self._searches_left -= not self._optimizers
        self._has_new_model = False

    def optimizers(self) -> list[Optimizer]:
        return [found for known in [*self._optimizers.values()] if (found := known.get()) is not None]

    def newest_optimizer(self) -> Optimizer | None:
        try:
            return next(reversed(self._optimizers.values())).get()
        except (StopIteration, RuntimeError):
            # The garbage collector may take one away at any moment.
            return None

    def optimizers_in_use(self) -> list[Optimizer]:
        return [found for known in [*self._recent_optimizers.values()] if (found := known.get()) is not None]

    def in_use(self) -> list[Model]:
        return [*self._recent.values()]

    def trainable(self, loose: Sequence[Tensor], *, is_after_backward: bool = False) -> list[Tensor]:
        lists = [*map(_leaves_of, [*self._recent.values()])]
        for known in [*self._recent_optimizers.values()]:
            if (optimizer := known.get()) is not None:
                lists += map(_parameters_in, optimizer.param_groups)
        self.tick += is_after_backward
        if (
            is_after_backward
            and min(map(_last_used, [*self._recent.values(), *self._recent_optimizers.values()]), default=self.tick)
            < self.tick - 2
        ):
            self._forget_unused()
        # The usual case, found with no Python for each parameter.
        if len(lists) == 2 and not loose and len(lists[0]) == len(lists[1]) and all(map(operator.is_, *lists)):
            return lists[0]  # type: ignore[no-any-return]
        everything = [*itertools.chain(*lists, loose)]
        return [*dict(zip(map(id, everything), everything, strict=True)).values()]

    def _note_newcomer(self) -> None:
        if self.newcomer_at is None:
            self.newcomer_at = self.tick

    def _forget_unused(self) -> None:
        for recent in (self._recent, self._recent_optimizers):
            for key, each in [*recent.items()]:
                if each.last_used < self.tick - 2:
                    recent.pop(key, None)

    def _remove(self, key: int) -> None:
        if model := self._models.pop(key, None) or self._set_aside.pop(key, None):
            self._recent.pop(key, None)
            self._numbers[model.kind].discard(model.number)
            self._disown(model)

    def _disown(self, model: Model) -> None:
        for key in model.paths:
            if self._owners.get(key) is model:
                del self._owners[key]


def _remove_from(reference: weakref.ref[Models], key: int) -> None:
    if (models := reference()) is not None:
        models._remove(key)


def all_optimizers() -> list[Optimizer]:
    """Also those that no hook has been shown. It takes a moment."""
    found = instances(lambda names: "add_param_group" in names)
    return [each for each in found if issubclass(type(each), Optimizer) and "param_groups" in vars(each)]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _clean(path: str) -> str:
    return path.replace(f".{torch_compat.COMPILED_MODULE}", "").replace(f"{torch_compat.COMPILED_MODULE}.", "")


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
