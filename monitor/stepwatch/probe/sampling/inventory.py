"""Describes the script's parameters and models to the loop rules, in terms that need no torch."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor, nn

from stepwatch.probe.capture.models import Model, Models, all_optimizers, parameters_of
from stepwatch.probe.runtime import torch_compat
from stepwatch.probe.stats.transfers import Readings
from stepwatch.rules.loop.facts import Inventory, ModelInEvalMode, Parameter

SAMPLED_VALUES = 256
_LABELS = {"label", "labels", "target", "targets", "y"}


def inventory_of(leaves: Sequence[Tensor], loose: set[int], models: Models, readings: Readings) -> Inventory:
    """`loose` are the ids of those that the script has used outside any module."""
    optimizers, in_graph = models.optimizers(), {*map(id, leaves)}
    held = {id(p): p for optimizer in optimizers for p in parameters_of(optimizer)}
    names = {id(tensor): name for name, tensor in models.named_state().items()}
    frozen = {key for model in models.in_use() for key in model.frozen_at_first}
    ever_held = {key for model in models.in_use() for key in model.ever_held}
    with_labels = {id(p) for model in models.in_use() if _takes_labels(model.module()) for p in model.parameters}
    everything = [*leaves, *held.values(), *(p for model in models.in_use() for p in model.parameters)]
    described = {
        id(tensor): Parameter(
            key=id(tensor),
            name=names.get(id(tensor)),
            shape=() if nn.parameter.is_lazy(tensor) else tuple(tensor.shape),
            is_declared=isinstance(tensor, nn.Parameter),
            is_in_graph=id(tensor) in in_graph,
            is_loose=id(tensor) in loose,
            is_held=id(tensor) in held,
            was_held=id(tensor) in ever_held,
            has_gradient=tensor.is_leaf and tensor.grad is not None,
            began_frozen=id(tensor) in frozen,
            model_takes_labels=id(tensor) in with_labels,
            sample=functools.partial(readings.sample, tensor, SAMPLED_VALUES),
            is_held_by_an_unused_optimizer=functools.partial(_is_held_by_any_optimizer, tensor),
        )
        for tensor in everything
    }
    by_model = [[described[id(p)] for p in model.parameters] for model in models.in_use()]
    kinds = [type(optimizer).__name__ for optimizer in optimizers]
    has_an_empty_group = any(not group["params"] for optimizer in optimizers for group in optimizer.param_groups)
    return Inventory([*described.values()], by_model, kinds, has_an_empty_group)


def _takes_labels(module: nn.Module | None) -> bool:
    code = None if module is None or torch_compat.children_of(module) else getattr(module.forward, "__code__", None)
    return code is not None and not _LABELS.isdisjoint(code.co_varnames[2 : code.co_argcount])


def has_unheld(leaves: Sequence[Tensor], models: Models) -> bool:
    held = {id(p) for optimizer in models.optimizers_in_use() for p in parameters_of(optimizer)}
    return any(isinstance(leaf, nn.Parameter) for leaf in leaves if id(leaf) not in held)


def in_eval_mode(model: Model, models: Models) -> ModelInEvalMode:
    def affected_layers() -> list[str]:
        members = module.named_modules() if (module := model.module()) is not None else ()
        layers = {path: m for path, m in members if isinstance(m, torch_compat.DEPEND_ON_THE_MODE)}
        # A script that has switched some of them back has chosen the mode of the others too.
        is_chosen = any(layer.training for layer in layers.values())
        return [] if is_chosen else [model.label(path) for path, layer in layers.items() if vars(layer).get("p", 1)]

    def is_updated() -> bool:
        """Under a linear probe, the backbone that holds those layers is not."""
        held = {id(p) for optimizer in models.optimizers_in_use() for p in parameters_of(optimizer)}
        members = module.modules() if (module := model.module()) is not None else ()
        parents = (m for m in members if any(isinstance(c, torch_compat.DEPEND_ON_THE_MODE) for c in m.children()))
        # A block that has no parameters of its own, such as a Sequential of activations, belongs to the whole.
        blocks = [[*parent.parameters()] or model.parameters for parent in parents if not _trains_only_a_head(parent)]
        return any(p.requires_grad and id(p) in held for block in blocks for p in block)

    return ModelInEvalMode(model.name, model.key, model.evaluations, affected_layers, is_updated)


def _trains_only_a_head(module: nn.Module) -> bool:
    """Whether it begins with layers that are all frozen, up to the last that depends on the mode."""
    members = [*module.modules()]
    last = max((at for at, each in enumerate(members) if isinstance(each, torch_compat.DEPEND_ON_THE_MODE)), default=0)
    body = [p for member in members[: last + 1] for p in member.parameters(recurse=False)]
    return bool(body) and not any(p.requires_grad for p in body)


def _is_held_by_any_optimizer(parameter: Tensor) -> bool:
    """One that has been built for a later stage has not been seen yet."""
    return any(p is parameter for each in all_optimizers() for p in parameters_of(each))
