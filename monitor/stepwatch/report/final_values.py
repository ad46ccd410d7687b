"""The numbers with which a run or a trial has ended."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from msgspec.structs import replace

from stepwatch.report import readings
from stepwatch.report.readings import Readings
from stepwatch.schema.records import Step
from stepwatch.schema.summaries import StepsWanted, Stretch, Trial, Window

TRAINING_LOSS, VALIDATION_LOSS = "last training loss", "mean loss of the validation batches"
Passes = Sequence[Sequence[Step]]
Values = dict[str, tuple[str, float]]
"""By the quantity's name: what to call its final value, and that value."""


class Source(readings.Source, Protocol):
    def all_steps(self, run: str, wanted: StepsWanted | None = None) -> Iterator[tuple[int, list[Step]]]: ...


def final_values(source: Source, run: str, trial: Trial | None = None) -> dict[str, float]:
    """The last update's loss, the mean loss of the last validation pass, and each metric's last value."""
    training = Window(first=trial.first_step, last=trial.last_step, most=64) if trial else Window(most=64)
    validation = replace(training, phase="eval")
    steps_at = functools.cache(functools.partial(_steps_at, source, run))
    opening: Passes = ()
    closing: Passes = ()
    if trial and trial.first_step:
        # What a trial evaluates or logs before it trains has the number of the last step before it.
        opening = _passes(step for step in steps_at(validation, trial.first_step - 1) if step.time >= trial.began)
        ended = trial.ended
        if ended and (shared := steps_at(validation, trial.last_step)) and shared[-1].time >= ended:
            closing = _passes(step for step in shared if step.time < ended)
            validation = replace(validation, last=trial.last_step - 1)
    values = _of_windows(source, run, training, validation, steps_at) | _losses(closing, "loss") | _metrics(closing)
    return dict((values | {name: v for name, v in _metrics(opening).items() if name not in values}).values())


def _of_windows(
    source: Source, run: str, training: Window, validation: Window, steps_at: Callable[[Window, int], list[Step]]
) -> Values:
    values: Values = {}
    latest: dict[str, int] = {}
    # Most metrics end at the same step.
    metrics_at = functools.cache(lambda window, number: _metrics(_passes(steps_at(window, number))))
    for label, window in ((TRAINING_LOSS, training), (VALIDATION_LOSS, validation)):
        curves = Readings(source, run, "curves", window)
        if (name := curves.per_update("loss")) in curves.series.names:
            values[label] = label, _mean(last := curves.last(name), name)
            if _has_several_values(last, name):
                values |= _losses(_passes(steps_at(window, last.last)), name)
    for window in (training, validation):
        metrics = Readings(source, run, "metrics", window)
        for name in metrics.series.names:
            if (last := metrics.last(name)).last >= latest.setdefault(name, last.last):
                exact = metrics_at(window, last.last) if _has_several_values(last, name) else {}
                values[name] = exact.get(name, (name, _mean(last, name)))
    return values


def _losses(passes: Passes, name: str) -> Values:
    """Of the last pass over the first loader, since a test often follows the last validation."""
    scored = [steps for each in passes if (steps := [step for step in each if getattr(step, name) is not None])]
    if not scored:
        return {}
    last = next(each for each in reversed(scored) if each[0].feed == scored[0][0].feed)
    label = TRAINING_LOSS if last[0].phase == "train" else VALIDATION_LOSS
    return {label: (label, _average([getattr(step, name) for step in last]))}


def _metrics(passes: Passes) -> Values:
    values: Values = {}
    for steps in passes:
        for name in dict.fromkeys(name for step in steps for name in step.metrics):
            logged = [step.metrics[name] for step in steps if name in step.metrics]
            is_one = len({*logged}) == 1
            values[name] = (name, logged[0]) if is_one else (f"mean {name} of the batches", _average(logged))
    return values


def _has_several_values(last: Stretch, name: str) -> bool:
    """At one step, which has not been thinned."""
    return last.first == last.last and last.values[name].min != last.values[name].max


def _steps_at(source: Source, run: str, window: Window, number: int) -> list[Step]:
    wanted = StepsWanted(first=number, last=number, rank=window.rank, phase=window.phase)
    return sorted((step for _, block in source.all_steps(run, wanted) for step in block), key=lambda step: step.time)


def _passes(steps: Iterable[Step]) -> Passes:
    """One step number may have several: a resumed run repeats it, and evaluations share it."""
    passes: list[list[Step]] = []
    for step in steps:
        if passes and _continues(passes[-1][-1], step):
            passes[-1].append(step)
        else:
            passes.append([step])
    return passes


def _continues(before: Step, step: Step) -> bool:
    are_batches = not (before.only_metrics or step.only_metrics)
    is_same_loader = are_batches and step.phase == "eval" and before.feed == step.feed
    return is_same_loader and before.batches_left != 0 and before.sequence < step.sequence


def _average(numbers: Sequence[float]) -> float:
    return sum(numbers) / len(numbers)


def _mean(last: Stretch, name: str) -> float:
    spread = last.values[name]
    return math.nan if spread.nan else math.inf if spread.inf else spread.mean
