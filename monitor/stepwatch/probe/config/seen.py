"""The objects that one training step has used."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from stepwatch.probe.capture.loaders import Loaders
from stepwatch.probe.capture.models import Models, parameters_of
from stepwatch.probe.runtime.torch_compat import LoaderParts
from stepwatch.probe.step.live_step import LiveStep


class Seen(NamedTuple):
    step: int = 0
    thread: int = 0
    models: Sequence[nn.Module] = ()
    """Those that it trains."""
    optimizers: Sequence[Optimizer] = ()
    loader: LoaderParts | None = None
    since: float = math.inf
    """When the first of those models was first called. Infinite unless that was after the training's last step."""

    @classmethod
    def of(cls, step: LiveStep, models: Models, loaders: Loaders) -> Seen:
        # For a few steps, the last trial's model and optimizer still count as in use.
        recent = [model for model in models.in_use() if any(each.requires_grad for each in model.parameters)]
        called = [model for model in recent if not step.called.keys().isdisjoint(model.paths)]
        wrapped = [model for model in recent if model.is_learning and model.last_used >= models.tick - step.backwards]
        parameters = {id(each) for model in called or wrapped for each in model.parameters}
        optimizers = [
            optimizer
            for optimizer in models.optimizers_in_use()
            if not (parameters and parameters.isdisjoint(map(id, parameters_of(optimizer))))
        ]
        modules = [module for model in called or wrapped if (module := model.module()) is not None]
        source = step.batches[0].source if step.batches and step.phase == "train" else None
        times = (model.first_seen for model in called or wrapped if model.first_tick >= models.tick - step.backwards)
        loader = loaders.parts_of(source) if source else None
        return cls(step.number, step.thread, modules, optimizers, loader, min(times, default=math.inf))
