"""The settings of torch's own objects: models, optimizers, schedulers and loaders."""

from __future__ import annotations

import time
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import IterableDataset, Subset

from stepwatch.probe.capture import datasets
from stepwatch.probe.config.values import flatten
from stepwatch.probe.runtime.patches import Patches
from stepwatch.probe.runtime.torch_compat import LoaderParts, is_compiling
from stepwatch.schema.records import Config
from stepwatch.system import launchers

MOST_GROUPS = 8
_SCHEDULERS = ("LRScheduler", "_LRScheduler", "ReduceLROnPlateau")
_STATE_OF_A_SCHEDULER = {
    *("optimizer", "last_epoch", "base_lrs", "verbose", "T_cur", "T_i"),
    *("best", "num_bad_epochs", "cooldown_counter", "mode_worse"),
}


class Schedulers:
    """An optimizer does not know its schedulers, so each is noted when it is made."""

    def __init__(self) -> None:
        self._made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def follow(self, patches: Patches) -> None:
        for kind in {getattr(lr_scheduler, name) for name in _SCHEDULERS if hasattr(lr_scheduler, name)}:
            if "__init__" in vars(kind):
                patches.after(kind, "__init__", self._note)

    def of(self, optimizer: Optimizer) -> list[Any]:
        return [each for each in [*self._made.values()] if vars(each).get("optimizer") is optimizer]

    def _note(self, result: None, scheduler: object, /, *args: object, **kwargs: object) -> None:
        self._made[id(scheduler)] = scheduler


class NewOptimizers:
    """When the latest few were made. A trial begins no later than that."""

    def __init__(self) -> None:
        self._made: deque[tuple[weakref.ref[Optimizer], float]] = deque(maxlen=MOST_GROUPS)

    def follow(self, patches: Patches) -> None:
        patches.after(Optimizer, "__init__", self._note)

    def times_of(self, optimizers: Sequence[Optimizer]) -> list[float]:
        return [made for get, made in [*self._made] if any(get() is each for each in optimizers)]

    def _note(self, result: None, /, *args: Any, **kwargs: Any) -> None:
        if args and not is_compiling():
            self._made.append((weakref.ref(args[0]), time.time()))


def of_torch() -> Config:
    return {
        "torch.seed": _seed(torch.initial_seed()),
        "torch.deterministic": torch.are_deterministic_algorithms_enabled(),
        "torch.cudnn_benchmark": bool(torch.backends.cudnn.benchmark),
        "torch.world_size": launchers.world_size(),
    }


def of_model(group: str, model: nn.Module) -> Config:
    parameters = [each for each in model.parameters() if not nn.parameter.is_lazy(each)]
    layers = [*model.modules()]
    values = {
        "class": type(model),
        "layers": len(layers),
        "parameters": sum(each.numel() for each in parameters),
        "trainable_parameters": sum(each.numel() for each in parameters if each.requires_grad),
        "dtype": _distinct(str(each.dtype).removeprefix("torch.") for each in parameters),
        "device": _distinct(each.device.type for each in parameters),
        "dropout": _distinct(vars(each).get("p") for each in layers if "Dropout" in type(each).__name__),
    }
    return flatten(group, _given(values))


def of_optimizer(group: str, optimizer: Optimizer) -> Config:
    defaults = _given(vars(optimizer).get("defaults") or {})
    config = flatten(group, {"class": type(optimizer), **defaults})
    for number, own in enumerate(optimizer.param_groups[:MOST_GROUPS]):
        # A scheduler has changed the rate by now.
        values = {name: own.get(f"initial_{name}", own.get(name)) for name in defaults}
        for name, value in flatten(group, values).items():
            if value != config.get(name):
                config[name.replace(group, f"{group}.group{number}", 1)] = value
    return config


def of_scheduler(group: str, scheduler: object) -> Config:
    values = {name: value for name, value in vars(scheduler).items() if name not in _STATE_OF_A_SCHEDULER}
    return flatten(group, {"class": type(scheduler), **_given(values)})


def of_loader(loader: LoaderParts) -> Config:
    dataset, is_stream = loader.dataset, isinstance(loader.dataset, IterableDataset)
    batching = getattr(loader.keys, "__dict__", {}) if loader.is_batched else {"sampler": loader.keys}
    sampler = None if is_stream else batching.get("sampler", loader.keys)
    sampling = getattr(sampler, "__dict__", {})
    seed = generator.initial_seed() if isinstance(generator := sampling.get("generator"), torch.Generator) else None
    values = {
        "batch_size": batching.get("batch_size"),
        "batches": None if is_stream else datasets.length(loader.keys),
        "shuffle": None if is_stream else sampling.get("shuffle", "Random" in type(sampler).__name__),
        "sampler": None if sampler is None else type(sampler),
        "drop_last": batching.get("drop_last"),
        "seed": sampling.get("seed", None if seed is None else _seed(seed)),
        "num_workers": loader.workers,
        "collate_fn": loader.collate,
    }
    length = None if is_stream else datasets.length(dataset)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    transform = getattr(dataset, "__dict__", {}).get("transform")
    transforms = getattr(transform, "__dict__", {}).get("transforms", transform)
    data = {"class": type(dataset), "length": length, "transform": transforms}
    return flatten("loader", _given(values)) | flatten("dataset", _given(data))


def _seed(seed: int) -> int | str:
    """One that nobody has set has far more bits."""
    return seed if seed < 2**32 else "random"


def _distinct(values: Iterable[Any]) -> object:
    found = [*dict.fromkeys(value for value in values if type(value) in (str, int, float))]
    return found if len(found) > 1 else next(iter(found), None)


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
