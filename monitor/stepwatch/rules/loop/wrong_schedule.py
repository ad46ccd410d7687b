"""A scheduler is used against its own settings: one that counts batches, such as `OneCycleLR`, is stepped once an
epoch, or `ReduceLROnPlateau` has the wrong `mode` for its metric. A schedule that is laid out in epochs does not
count."""

from __future__ import annotations

import re
from collections.abc import Iterator

from stepwatch.rules import Rule
from stepwatch.rules.loop.facts import LoopFacts, LoopWarning, needed
from stepwatch.rules.loop.pipeline_facts import EpochOfSchedule, PlateauStep
from stepwatch.text.explanation import number

RULE = Rule("wrong-schedule", "warning", "check the scheduler's settings, and where its step() is called")

LEAST_UPDATES = 10
EPOCHS_IN_A_ROW = 2
"""A schedule that begins late, or pauses, is seen to make one step in one epoch."""
IMPROVEMENTS = 3
_A_PLAIN_NAME = re.compile(r"\.step\(\s*(?:metrics\s*=\s*)?([\w.\[\]\"']+)(?:\.item\(\))?\s*\)")
_A_COUNT_OF_BATCHES = re.compile(r"estimated_stepping_batches|\blen\([\w.]*(loader|dl)\w*\)")
_SCORES = {"acc", "accuracy", "auc", "auroc", "f1", "dice", "iou", "miou", "psnr", "ssim", "bleu", "top1", "recall"}
_ERRORS = {"loss", "error", "err", "mse", "mae", "rmse", "perplexity", "ppl", "wer", "cer"}
_INVERTED = {"neg", "negative", "inv", "inverse", "minus", "gap", "drop", "diff"}
_AFTER_EACH_UPDATE = """call scheduler.step() after each optimizer.step(), inside the loop over batches
with Lightning, return "lr_scheduler": {"scheduler": scheduler, "interval": "step"}"""


class WrongSchedule:
    def __init__(self, patience: float) -> None:
        self._interval, self._mode = _Interval(patience), _PlateauMode(patience)

    def observe(self, facts: LoopFacts) -> Iterator[LoopWarning]:
        for epoch in facts.of_pipeline(EpochOfSchedule):
            yield from self._interval.observe(epoch)
        for step in facts.of_pipeline(PlateauStep):
            yield from self._mode.observe(step)


class _Interval:
    def __init__(self, patience: float) -> None:
        self._needed, self._epochs = needed(EPOCHS_IN_A_ROW, patience), 0

    def observe(self, epoch: EpochOfSchedule) -> Iterator[LoopWarning]:
        is_slow = epoch.steps == 1 and epoch.updates >= LEAST_UPDATES and _counts_batches(epoch)
        self._epochs = self._epochs + 1 if is_slow else 0
        if self._epochs >= self._needed:
            summary = (
                f"{epoch.kind} is laid out for {epoch.total:,} steps, "
                f"but was stepped once in an epoch of {epoch.updates:,} updates"
            )
            yield LoopWarning(summary, _AFTER_EACH_UPDATE, site=epoch.site, cause="interval")


class _PlateauMode:
    def __init__(self, patience: float) -> None:
        self._needed = needed(IMPROVEMENTS, patience)
        self._first: PlateauStep | None = None
        self._best, self._improvements = 0.0, 0

    def observe(self, step: PlateauStep) -> Iterator[LoopWarning]:
        """The metric's name says which way is better, and its values must bear that out."""
        named = _A_PLAIN_NAME.search(step.source)
        if not named or (mode := _mode_for(named[1])) in (None, step.mode):
            return
        if (first := self._first) is None or first.site != step.site:
            self._first, self._best, self._improvements = step, step.metric, 0
            return
        low, high = (self._best, step.metric) if mode == "max" else (step.metric, self._best)
        if not 0 < low < high:
            return
        self._best, self._improvements = step.metric, self._improvements + 1
        if self._improvements >= self._needed:
            summary = (
                f"{named[1]} has gone from {number(first.metric)} to {number(step.metric)}, "
                f'which ReduceLROnPlateau with mode="{step.mode}" takes for no progress'
            )
            fix = f'it will lower the learning rate while the model improves: pass mode="{mode}"'
            yield LoopWarning(summary, fix, site=step.site, cause="mode")


def _counts_batches(epoch: EpochOfSchedule) -> bool:
    """A count of epochs is small or round, and is a multiple of an epoch's updates only by chance."""
    is_no_count_of_epochs = epoch.total > 10_000 or (epoch.total > 500 and epoch.total % 50 != 0)
    says_epochs = "epoch" in epoch.source.lower() and "*" not in epoch.source
    is_in_batches = (is_no_count_of_epochs and not says_epochs) or bool(_A_COUNT_OF_BATCHES.search(epoch.source))
    return epoch.steps_per_epoch > 1 or (is_in_batches and epoch.total % epoch.updates == 0)


def _mode_for(name: str) -> str | None:
    """A key or an attribute says more than the name of what holds it."""
    for part in reversed(re.findall(r"\w+", name)):
        words = {word.lower() for word in re.findall(r"[A-Z]?[a-z0-9]+|[A-Z0-9]+(?![a-z])", part)}
        if words & (_INVERTED | _ERRORS | _SCORES):
            return None if words & _INVERTED else "min" if words & _ERRORS else "max"
    return None


DETECTOR = WrongSchedule
