"""How long a run will go on, where its settings say how long it is."""

from __future__ import annotations

import re

from stepwatch.schema.records import Config, Setup

_EPOCHS = re.compile(r"((n|num|number|max|total)_?)?(train_)?epochs")
_UPDATES = re.compile(r"(max|num|total|n)_?(train(ing)?_)?(steps|iters|iterations|updates)")
_ACCUMULATION = re.compile(r"(grad(ient)?_)?accum\w*")
_FIRST_EPOCH = re.compile(r"(start|first|initial|begin)_?epoch")
_BATCHES = re.compile(r"(steps|iters|iterations|batches)_per_epoch")
_REPEATS = re.compile(r"((n|num|number|k)_?)?(folds|trials|runs|seeds|repeats)|n_splits")
_ONE_FOLD = re.compile(r"fold(_?(id|idx|index))?")
_RESUME = re.compile(r"resume(_(from|path|checkpoint|ckpt|training))*")
_CHOSEN = ("args.", "hydra.", "hparams.", "script.")
FEWEST_STEPS = 10


def seconds_left(setup: Setup, step: int, step_time: float) -> float | None:
    """At the average pace so far, which includes validation."""
    total, done = planned_steps(setup.config), step - setup.first_step
    if total is None or step > total or done < FEWEST_STEPS or step_time <= setup.time:
        return None
    return (total - step) * (step_time - setup.time) / done


def planned_steps(config: Config) -> float | None:
    """A trainer's own settings are certain. Of the script's, only one value with a usual name is trusted."""
    repeats = any((_positive(config[name]) or 0) > 1 for name in _named(config, _CHOSEN, _REPEATS))
    if repeats and not _named(config, _CHOSEN, _ONE_FOLD):
        return None
    groups = ("trainer.",) if any(name.startswith("trainer.") for name in config) else _CHOSEN
    epochs, updates = _only(config, groups, _EPOCHS), _only(config, groups, _UPDATES)
    if epochs and groups is _CHOSEN:
        first = _only(config, groups, _FIRST_EPOCH)
        # A loop that resumes by itself takes its first epoch from the checkpoint.
        if first is None and any(config[name] for name in _named(config, groups, _RESUME)):
            return None
        epochs -= first if first and 1 < first < epochs else 0
    accumulation = _only(config, groups, _ACCUMULATION) or 1
    # Under accumulation, a script's own "steps" may be batches or updates.
    batches = _only(config, groups, _BATCHES) if accumulation == 1 or groups is not _CHOSEN else None
    batches = batches or _positive(config.get("loader.batches"))
    by_epochs = epochs * batches if epochs and batches else None
    by_updates = updates * accumulation if updates else None
    # Hugging Face lets max_steps override the epochs. Others stop at whichever comes first.
    if by_updates and "trainer.num_train_epochs" in config:
        return by_updates
    return min(filter(None, (by_epochs, by_updates)), default=None)


def _only(config: Config, groups: tuple[str, ...], pattern: re.Pattern[str]) -> float | None:
    values = {*filter(None, (_positive(config[name]) for name in _named(config, groups, pattern)))}
    return values.pop() if len(values) == 1 else None


def _named(config: Config, groups: tuple[str, ...], pattern: re.Pattern[str]) -> list[str]:
    return [name for name in config if name.startswith(groups) and pattern.fullmatch(name.rpartition(".")[2].lower())]


def _positive(value: object) -> float | None:
    return value if isinstance(value, int | float) and not isinstance(value, bool) and value > 0 else None
