"""The Hugging Face Trainer. Its callbacks get no batch and no NaN loss; the probe has both from torch."""

from __future__ import annotations

import dataclasses
import functools
import sys
import traceback
from types import FrameType, ModuleType
from typing import Any

from torch.optim import Optimizer

from stepwatch.probe.frameworks.base import Host
from stepwatch.probe.frameworks.findings import as_scalars, write_text
from stepwatch.schema.records import Incident

MODULES = ("transformers.trainer_callback",)

_BOOKKEEPING = ("epoch", "runtime", "_per_second", "total_flos", "preparation_time")


class TransformersAdapter:
    def __init__(self, host: Host, module: ModuleType) -> None:
        self._training, self._checkpoints, patches = host.training, host.checkpoints, host.patches
        self._patches, self._counts_aside = patches, False
        self._epoch: int | None = None
        """From 0, like the whole part of the epoch that the Trainer logs. None outside `train`."""
        patches.after(module.CallbackHandler, "call_event", self._after_callbacks)

    def _leave_counting_out(self) -> None:
        """The Trainer counts the labels of a whole round of accumulation at once, which is part of no one step."""
        trainer = sys.modules["transformers.trainer"].Trainer
        if not self._counts_aside and hasattr(trainer, "_get_num_items_in_batch"):
            self._counts_aside = True
            self._patches.around(trainer, "_get_num_items_in_batch", self._training.unrecorded)

    def _after_callbacks(
        self, _: object, handler: Any, event: str, args: Any, state: Any, /, *rest: Any, **given: Any
    ) -> None:
        match event:
            case "on_train_begin":
                self._epoch = None
            case "on_epoch_begin":
                if self._epoch is None:
                    self._begin(handler, args, state)
                self._epoch = int(state.epoch or 0) if self._epoch is None else self._epoch + 1
                self._training.set_phase(None, self._epoch)
            case "on_step_begin" | "on_step_end":
                self._training.set_updates(state.global_step)
            case "on_log":
                logs = {name: value for name, value in given["logs"].items() if not name.endswith(_BOOKKEEPING)}
                self._training.log(logs)
            case "on_save":
                self._checkpoints.saved(f"{args.output_dir}/checkpoint-{state.global_step}", state.global_step)
            case "on_train_end":
                self._epoch = None
                self._training.ended(handler.model)
            case "on_evaluate" | "on_predict" if self._epoch is None and not _training_call():
                self._training.ended(handler.model)

    def _begin(self, handler: Any, args: Any, state: Any) -> None:
        self._training.will_train(handler.model)
        # The default folder for logs has the time in its name.
        names = [field.name for field in dataclasses.fields(args) if field.name != "logging_dir"]
        self._training.describe("trainer", {name: vars(args)[name] for name in names if name in vars(args)})
        self._leave_counting_out()
        # Nothing calls it until a whole round of accumulation is over. Accelerate's wrapper holds torch's.
        if isinstance(optimizer := getattr(handler.optimizer, "optimizer", None), Optimizer):
            self._training.register(optimizer)
        if state.global_step and (call := _training_call()):
            # An epoch's last update may have fewer batches than the others.
            is_sized = state.epoch and sys.modules["transformers.trainer_utils"].has_length(handler.train_dataloader)
            by_updates = state.global_step * args.gradient_accumulation_steps
            batches = round(state.epoch * len(handler.train_dataloader)) if is_sized else by_updates
            self._checkpoints.resumed(call.f_locals["resume_from_checkpoint"], state.global_step, batches)
        # Not Trainer.log: that would print the finding to stdout, and store it in each later checkpoint.
        loggers = [each for each in handler.callbacks if type(each).__module__.startswith("transformers.integrations")]
        self._training.log_findings_with(functools.partial(_log_finding, loggers, args, state))


def _training_call() -> FrameType | None:
    """The frame of `Trainer.train`, which tells no callback where it resumes from."""
    frames = (
        frame for frame, _ in traceback.walk_stack(None) if frame.f_globals.get("__name__") == "transformers.trainer"
    )
    return next((frame for frame in frames if frame.f_code.co_name == "train"), None)


def _log_finding(loggers: list[Any], args: Any, state: Any, incident: Incident) -> None:
    for logger in loggers:
        logger.on_log(args, state, None, logs=as_scalars(incident))
        write_text(getattr(logger, "tb_writer", None), incident, state.global_step)


ADAPTER = TransformersAdapter
