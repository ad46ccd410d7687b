"""`Trainer(callbacks=[StepwatchCallback()])`, for `lightning.pytorch`."""

from __future__ import annotations

from typing import Literal

from lightning.pytorch import Callback, LightningModule, Trainer

from stepwatch.integrations._attachment import Attachment

__all__ = ["StepwatchCallback"]


class StepwatchCallback(Callback):
    """Watches each `fit`, `validate`, `test` or `predict` as a run. The arguments are those of `stepwatch.watch`."""

    def __init__(
        self,
        *,
        name: str | None = None,
        on_fault: Literal["report", "stop", "skip"] | None = None,
        capture: Literal["full", "indices", "none"] | None = None,
        webhook: str | None = None,
    ) -> None:
        self._attachment = Attachment(name=name, on_fault=on_fault, capture=capture, webhook=webhook)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._attachment.begin()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._attachment.begin(pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._attachment.at("train", trainer.current_epoch)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._attachment.at("eval", trainer.current_epoch)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Validation may come in the middle of an epoch.
        self._attachment.at(None, trainer.current_epoch)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._attachment.failed(exception)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._attachment.end()
