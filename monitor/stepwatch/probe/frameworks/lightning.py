"""Lightning, under either of its names."""

from __future__ import annotations

import functools
import sys
import weakref
from types import ModuleType
from typing import TYPE_CHECKING, Any

from stepwatch.probe.frameworks.base import Adapter, as_scalars, write_text
from stepwatch.schema.records import Incident

if TYPE_CHECKING:
    from stepwatch.probe.lifecycle.session import Session
    from stepwatch.probe.runtime.patches import Function, Patches


class LightningAdapter(Adapter):
    def __init__(self, session: Session, patches: Patches, package: ModuleType) -> None:
        super().__init__(session)
        self._in_a_batch = self._in_sanity_check = False
        calls = sys.modules[f"{package.__name__}.trainer.call"]
        results = sys.modules[f"{package.__name__}.trainer.connectors.logger_connector.result"]
        patches.before(calls, "_call_callback_hooks", self._before_callbacks)
        patches.after(calls, "_call_teardown_hook", lambda _, trainer: self._ended(trainer))
        # Asking the trainer for its metrics would compute them, which can wait for the device or for other ranks.
        patches.after(results._ResultCollection, "metrics", self._metrics_computed)
        patches.after(package.Trainer, "save_checkpoint", self._checkpoint_saved)
        patches.around(package.callbacks.LearningRateFinder, "lr_find", self._search)
        patches.around(package.callbacks.BatchSizeFinder, "scale_batch_size", self._search)

    def _before_callbacks(self, trainer: Any, hook_name: str, *args: Any, **kwargs: Any) -> None:
        if hook_name.endswith(("batch_start", "batch_end")):
            self._in_a_batch = hook_name.endswith("start")
            return
        session = self._session
        match hook_name:
            case "on_fit_start":
                self._will_train(trainer.lightning_module)
                self._log_to(trainer)
            case "on_train_start":
                if trainer.ckpt_path:
                    self._resumed(trainer.ckpt_path, trainer.global_step, trainer.fit_loop.total_batch_idx + 1)
                session.add_model(trainer.lightning_module)
                # A run that is resumed in the middle of an epoch has no on_train_epoch_start.
                self._at("train", trainer.current_epoch)
            case "on_train_epoch_start":
                self._at("train", trainer.current_epoch)
            case "on_validation_start" | "on_test_start" | "on_predict_start":
                self._in_sanity_check = trainer.sanity_checking
                self._log_to(trainer)
                self._at("eval", trainer.current_epoch)
            case "on_validation_end":
                # Validation may come in the middle of an epoch.
                self._at(None, trainer.current_epoch)
            case "on_sanity_check_end":
                self._in_sanity_check = False
            case "on_exception":
                self._raised(trainer, args[0], in_a_batch=self._in_a_batch)
                self._in_a_batch = self._in_sanity_check = False
                self._at(None, None)

    def _metrics_computed(self, metrics: dict[str, Any], *args: object, **kwargs: object) -> None:
        if metrics["log"] and not self._in_sanity_check:
            self._session.log(metrics["log"], complain=False)

    def _checkpoint_saved(self, _: None, trainer: Any, filepath: object, *args: object, **kwargs: object) -> None:
        self._saved(filepath, trainer.global_step)

    def _search(self, search: Function, /, *args: Any, **kwargs: Any) -> Any:
        """The tuner diverges or runs out of memory on purpose, and then puts the weights back."""
        with self._session.paused():
            return search(*args, **kwargs)

    def _log_to(self, trainer: Any) -> None:
        # The loggers are kept: an error is explained only once the trainer may be gone.
        loggers = list(trainer.loggers) if trainer.is_global_zero else []
        self._session.tell_framework = functools.partial(_log_finding, loggers, weakref.ref(trainer))


def _log_finding(loggers: list[Any], trainer: weakref.ref[Any], incident: Incident) -> None:
    step = getattr(trainer(), "global_step", incident.step)
    for logger in loggers:
        logger.log_metrics(as_scalars(incident), step=step)
        write_text(getattr(logger, "experiment", None), incident, step)
        logger.save()
