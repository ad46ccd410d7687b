"""Keras 3 on the torch backend. Its optimizers are not torch's, so the probe does not see them by itself."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from stepwatch.probe.frameworks.base import Host

MODULES = ("keras",)


class KerasAdapter:
    def __init__(self, host: Host, package: ModuleType) -> None:
        self._training, patches = host.training, host.patches
        self._rate: Any = None
        self._is_described = False
        self._calls: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        if not package.__version__.startswith("2.") and package.backend.backend() == "torch":
            base = next(kind for kind in package.optimizers.Optimizer.__mro__ if kind.__name__ == "BaseOptimizer")
            # Asking for the rate would run the script's schedule once more.
            patches.after(base, "_get_current_learning_rate", self._rate_computed)
            patches.after(base, "apply", self._applied)
            patches.before(base, "scale_loss", self._scaling_by_a_constant)
            patches.before(package.optimizers.LossScaleOptimizer, "scale_loss", self._scaling)
            patches.after(package.optimizers.LossScaleOptimizer, "apply", self._applied_unless_overflowed)
            callbacks = package.callbacks.CallbackList
            patches.after(callbacks, "on_epoch_begin", self._epoch_began)
            patches.after(callbacks, "on_epoch_end", self._epoch_ended)
            patches.after(callbacks, "on_train_end", self._fit_ended)

    def _rate_computed(self, rate: Any, optimizer: object) -> None:
        self._rate = getattr(rate, "value", rate)

    def _applied(self, _: None, optimizer: Any, *args: object, **kwargs: object) -> None:
        self._describe(optimizer)
        self._count(optimizer, 1)
        rate, self._rate = self._rate, None
        self._training.set_learning_rate(rate)

    def _scaling_by_a_constant(self, optimizer: Any, loss: object) -> None:
        self._training.set_loss_scale(loss, optimizer.loss_scale_factor)

    def _scaling(self, scaler: Any, loss: object) -> None:
        self._training.set_loss_scale(loss, scaler.dynamic_scale.value if scaler.built else scaler.initial_scale)

    def _applied_unless_overflowed(self, _: None, scaler: Any, *args: object, **kwargs: object) -> None:
        self._describe(scaler.inner_optimizer)
        self._count(scaler.inner_optimizer, 0)

    def _describe(self, optimizer: Any) -> None:
        """The first that a fit uses."""
        if not self._is_described:
            self._is_described = True
            self._training.describe("optimizer", _settings_of(optimizer))

    def _fit_ended(self, *args: object, **kwargs: object) -> None:
        self._training.set_phase(None, None)
        self._training.describe("optimizer", {})
        self._is_described = False

    def _count(self, optimizer: Any, new_calls: int) -> None:
        # Its own count lies on the device, so it is read only once.
        known = self._calls.get(optimizer)
        calls = self._calls[optimizer] = int(optimizer._iterations.value) if known is None else known + new_calls
        self._training.set_updates(calls // (optimizer.gradient_accumulation_steps or 1))

    def _epoch_began(self, _: None, callbacks: Any, epoch: int, logs: object = None) -> None:
        # From 1, as its progress bar shows it.
        self._training.set_phase(None, epoch + 1)
        optimizer = getattr(callbacks.model, "optimizer", None)
        # Only once: a model with optimizers of its own, such as a GAN, has a default one that is never used.
        if (optimizer := getattr(optimizer, "inner_optimizer", optimizer)) and optimizer not in self._calls:
            self._count(optimizer, 0)

    def _epoch_ended(self, _: None, callbacks: object, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        self._training.log(logs or {})


def _settings_of(optimizer: Any) -> dict[str, object]:
    """Not `get_config`, which fails for a schedule of the script's own."""
    settings = {name: v for name, v in vars(optimizer).items() if name[0] != "_" and type(v) in (int, float, bool)}
    given = optimizer._learning_rate
    rate = type(given) if callable(given) else float(f"{float(given.value):.7g}")
    return {"class": type(optimizer), "lr": rate} | {name: v for name, v in settings.items() if name != "built"}


ADAPTER = KerasAdapter
