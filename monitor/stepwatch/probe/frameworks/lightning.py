"""Lightning, under either of its names.

A trainer that has our callback is followed through the callback's hooks. Any other is followed where Lightning calls
its callbacks, since adding one would change the user's trainer.
"""

from __future__ import annotations

import functools
import sys
import traceback
import weakref
from types import ModuleType
from typing import Any

from stepwatch.probe.frameworks.base import Host
from stepwatch.probe.frameworks.findings import as_scalars, write_text
from stepwatch.probe.runtime.containment import contained
from stepwatch.schema.records import Incident

MODULES = ("lightning.pytorch", "pytorch_lightning")
HOOKS = (
    "on_fit_start",
    "on_train_start",
    "on_train_epoch_start",
    "on_validation_start",
    "on_validation_end",
    "on_test_start",
    "on_predict_start",
    "on_sanity_check_end",
    "on_exception",
    "teardown",
    *(f"on_{loop}_batch_{edge}" for loop in ("train", "validation", "test", "predict") for edge in ("start", "end")),
)
_SETTINGS = (
    *(
        "max_epochs",
        "max_steps",
        "precision",
        "accumulate_grad_batches",
        "gradient_clip_val",
        "gradient_clip_algorithm",
    ),
    *("limit_train_batches", "val_check_interval", "overfit_batches", "strategy", "num_devices", "num_nodes"),
)
CALLS_THE_ADAPTER = "calls_stepwatch"
"""Marks a callback's hook that passes the call to `callback_called`. Not the class: a subclass may override one."""


class LightningAdapter:
    def __init__(self, host: Host, package: ModuleType) -> None:
        self._training, self._checkpoints, patches = host.training, host.checkpoints, host.patches
        self._patches, self._trainer_class = patches, package.Trainer
        self._in_a_batch = self._in_sanity_check = False
        calls = sys.modules[f"{package.__name__}.trainer.call"]
        results = sys.modules[f"{package.__name__}.trainer.connectors.logger_connector.result"]
        patches.before(calls, "_call_callback_hooks", self._lightning_called)
        patches.after(calls, "_call_teardown_hook", lambda _, trainer: self._lightning_called(trainer, "teardown"))
        # Asking the trainer for its metrics would compute them, which can wait for the device or for other ranks.
        patches.after(results._ResultCollection, "metrics", self._metrics_computed)
        patches.after(package.Trainer, "save_checkpoint", self._checkpoint_saved)
        host.pause_during(package.callbacks.LearningRateFinder, "lr_find")
        host.pause_during(package.callbacks.BatchSizeFinder, "scale_batch_size")

    def callback_called(self, trainer: Any, hook_name: str, *args: Any) -> None:
        with contained(f"following {hook_name}"):
            if isinstance(trainer, self._trainer_class) and self._patches.applies():
                self._follow(trainer, hook_name, *args)

    def _lightning_called(self, trainer: Any, hook_name: str, *args: Any, **kwargs: Any) -> None:
        hooks = (getattr(callback, hook_name, None) for callback in trainer.callbacks)
        if hook_name in HOOKS and not any(hasattr(hook, CALLS_THE_ADAPTER) for hook in hooks):
            self._follow(trainer, hook_name, *args)

    def _follow(self, trainer: Any, hook_name: str, *args: Any) -> None:
        if hook_name.endswith(("batch_start", "batch_end")):
            self._in_a_batch = hook_name.endswith("start")
            self._training.set_updates(trainer.global_step)
            # A callback may change it at the start of an epoch.
            if hook_name == "on_train_batch_start":
                self._training.set_loss_divisor(trainer.accumulate_grad_batches)
            return
        match hook_name:
            case "on_fit_start":
                self._training.will_train(trainer.lightning_module)
                self._log_to(trainer)
            case "on_train_start":
                if trainer.ckpt_path:
                    self._checkpoints.resumed(
                        trainer.ckpt_path, trainer.global_step, trainer.fit_loop.total_batch_idx + 1
                    )
                self._training.register(trainer.lightning_module)
                self._describe(trainer)
                # A run that is resumed in the middle of an epoch has no on_train_epoch_start.
                self._training.set_phase("train", trainer.current_epoch)
            case "on_train_epoch_start":
                self._training.set_phase("train", trainer.current_epoch)
            case "on_validation_start" | "on_test_start" | "on_predict_start":
                self._in_sanity_check = trainer.sanity_checking
                self._log_to(trainer)
                self._training.set_phase("eval", _epoch_of(trainer))
            case "on_validation_end":
                # Validation may come in the middle of an epoch.
                self._training.set_phase(None, _epoch_of(trainer))
            case "on_sanity_check_end":
                self._in_sanity_check = False
            case "on_exception":
                self._training.failed(
                    trainer, args[0], in_a_batch=self._in_a_batch and not _is_from_a_batchs_end(args[0])
                )
                self._in_a_batch = self._in_sanity_check = False
                self._training.set_phase(None, None)
            case "teardown":
                self._training.ended(trainer)

    def _describe(self, trainer: Any) -> None:
        settings = {name: getattr(trainer, name, None) for name in _SETTINGS}
        self._training.describe("trainer", settings | {"batches_per_epoch": trainer.num_training_batches})
        # Asking for `hparams` would add the attribute where there is none.
        data, model = (getattr(part, "_hparams", None) for part in (trainer.datamodule, trainer.lightning_module))
        self._training.describe("hparams", model or {})
        self._training.describe("datamodule", data or {})

    def _metrics_computed(self, metrics: dict[str, Any], *args: object, **kwargs: object) -> None:
        if metrics["log"] and not self._in_sanity_check:
            self._training.log(metrics["log"])

    def _checkpoint_saved(self, _: None, trainer: Any, filepath: object, *args: object, **kwargs: object) -> None:
        self._checkpoints.saved(filepath, trainer.global_step)

    def _log_to(self, trainer: Any) -> None:
        # The loggers are kept: an error is explained only once the trainer may be gone.
        loggers = list(trainer.loggers) if trainer.is_global_zero else []
        self._training.log_findings_with(functools.partial(_log_finding, loggers, weakref.ref(trainer)))


def _epoch_of(trainer: Any) -> int | None:
    """After a fit, `current_epoch` is one that never ran."""
    return trainer.current_epoch if trainer.state.fn == "fit" else None


def _is_from_a_batchs_end(error: BaseException) -> bool:
    """One that comes before ours may stop the training at a batch's end, before we have heard of that end."""
    return any(
        frame.f_code.co_name in HOOKS and frame.f_code.co_name.endswith("batch_end")
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _log_finding(loggers: list[Any], trainer: weakref.ref[Any], incident: Incident) -> None:
    step = getattr(trainer(), "global_step", incident.step)
    for logger in loggers:
        logger.log_metrics(as_scalars(incident), step=step)
        write_text(getattr(logger, "experiment", None), incident, step)
        logger.save()


ADAPTER = LightningAdapter
