"""The numbers with which a run or a trial has ended."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import msgspec

from stepwatch.report import readings
from stepwatch.report.readings import Readings
from stepwatch.schema.records import Step
from stepwatch.schema.summaries import StepsWanted, Stretch, Trial, Window

MOST_METRICS = 12


class Source(readings.Source, Protocol):
    def all_steps(self, run: str, wanted: StepsWanted | None = None) -> Iterator[tuple[int, list[Step]]]: ...


def final_values(source: Source, run: str, trial: Trial | None = None) -> dict[str, float]:
    """The last update's loss, the mean loss of the last validation pass, and each metric's last value."""
    window = Window(first=trial.first_step, last=trial.last_step, most=64) if trial else Window(most=64)
    validation = msgspec.structs.replace(window, phase="eval")
    found: dict[str, Stretch] = {}
    values: dict[str, float] = {}
    # Most metrics end at the same step.
    passes_at = functools.cache(functools.partial(_passes, source, run))
    for label, own in (("last training loss", window), ("mean loss of the validation batches", validation)):
        curves = Readings(source, run, "curves", own)
        if (name := curves.per_update("loss")) in curves.series.names:
            last = curves.last(name)
            passes = passes_at(own, last.last) if _has_several_values(last, name) else []
            feed = next((step.feed for each in passes for step in each if step.loss is not None), None)
            losses = [[getattr(step, name) for step in each] for each in passes if each[0].feed == feed]
            values[label] = _mean_of_the_last(losses, last, name)
    for own in (window, validation):
        metrics = Readings(source, run, "metrics", own)
        for name in metrics.series.names[:MOST_METRICS]:
            if (last := metrics.last(name)).last >= found.setdefault(name, last).last:
                passes = passes_at(own, last.last) if _has_several_values(last, name) else []
                logged = [[step.metrics.get(name) for step in each] for each in passes]
                values[name] = _mean_of_the_last(logged, last, name)
    return values


def _has_several_values(last: Stretch, name: str) -> bool:
    """At one step, which has not been thinned."""
    return last.first == last.last and last.values[name].min != last.values[name].max


def _passes(source: Source, run: str, window: Window, number: int) -> list[list[Step]]:
    """One step number may have several: a resumed run repeats it, and a test often follows the last validation."""
    wanted = StepsWanted(first=number, last=number, rank=window.rank, phase=window.phase)
    passes: list[list[Step]] = []
    for step in sorted((each for _, block in source.all_steps(run, wanted) for each in block), key=lambda s: s.time):
        if passes and _continues(passes[-1][-1], step):
            passes[-1].append(step)
        else:
            passes.append([step])
    return passes


def _continues(before: Step, step: Step) -> bool:
    is_same_loader = step.phase == "eval" and before.feed == step.feed
    return is_same_loader and before.batches_left != 0 and before.sequence < step.sequence


def _mean_of_the_last(passes: Sequence[Sequence[float | None]], last: Stretch, name: str) -> float:
    for each in reversed(passes):
        if numbers := [number for number in each if number is not None]:
            return sum(numbers) / len(numbers)
    spread = last.values[name]
    return math.nan if spread.nan else math.inf if spread.inf else spread.mean
