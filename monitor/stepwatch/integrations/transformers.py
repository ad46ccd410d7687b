"""`Trainer(callbacks=[StepwatchCallback()])`, for the Hugging Face Trainer."""

from __future__ import annotations

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from stepwatch.integrations._attachment import Attachment
from stepwatch.probe.lifecycle import session

__all__ = ["StepwatchCallback"]


class StepwatchCallback(Attachment, TrainerCallback):
    """Watches `train`, `evaluate` and `predict`. The arguments are those of `stepwatch.watch`."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        # No hook tells of an exception. A run that is still open was left by one, such as that of a pruned trial.
        self._begin(given["model"], tells_of_errors=False)

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        # No hook comes before an evaluation's first batch.
        if not session.current:
            self._begin(given["model"])
