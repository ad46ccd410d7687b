"""What the training threads of one job have in common."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.probe.capture.budget import Budget
from stepwatch.probe.capture.exclusions import Exclusions
from stepwatch.probe.capture.field_names import Naming
from stepwatch.probe.capture.loaders import Loaders
from stepwatch.probe.capture.models import Model, Models
from stepwatch.probe.capture.weight_loads import WeightLoads
from stepwatch.probe.heartbeat.progress import ProgressMarker
from stepwatch.probe.output.reporter import Reports
from stepwatch.probe.pipeline.setups import Setups
from stepwatch.probe.step.live_step import LiveStep
from stepwatch.settings import Settings

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Injector(Protocol):
    """The moments at which a replay swaps its snapshot in, or a check steps in."""

    def source_of_batches(self, next_batch: Any, iterator: Any) -> Any: ...
    def served_keys(self) -> object: ...
    def after_fetch(self) -> None: ...
    def arguments_for(self, callee: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]: ...
    def before_model(self, model: Model, step: LiveStep) -> None: ...
    def before_loose_call(self, function: Any, tensors: list[Tensor]) -> None: ...
    def before_update(self, optimizer: Optimizer) -> None: ...


class Shared:
    def __init__(
        self,
        settings: Settings,
        reports: Reports,
        injector: Injector | None = None,
        exclusions: Exclusions | None = None,
        describe: Callable[[LiveStep, Models], None] = lambda step, models: None,
    ) -> None:
        """`describe` is called for the first training step with a new model or optimizer, to record their settings."""
        self.exclusions = exclusions or Exclusions(settings)
        self.reports, self.injector, self.describe = reports, injector, describe
        self.budget = Budget(settings.batch_memory_mb * 1e6)
        self.weight_loads = WeightLoads()
        self.loaders, self.progress = Loaders(self.budget, self.weight_loads), ProgressMarker()
        self.setups = Setups()
        self.named_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        """Those that the script has handed to `watch`."""
        self.adjust(settings)

    def adjust(self, settings: Settings) -> None:
        self.settings = settings
        self.exclusions.adjust(settings)
        self.loaders.name_fields(None if settings.capture == "full" else Naming(settings.valid))
        self.progress.show_samples(settings.capture != "none")

    def inject(self, injector: Injector | None) -> None:
        self.injector = injector
