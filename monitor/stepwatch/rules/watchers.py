"""Runs the trend rules over a stream of steps."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence

from stepwatch.records import Step, Tuning
from stepwatch.rules import (
    Condition,
    Rule,
    Watcher,
    bound_forecast,
    divergence,
    input_shift,
    label_shift,
    loss_scale_collapse,
    memory_forecast,
    overflow_forecast,
)

FEWEST_SKIMMED = 16
_WATCHERS: dict[Rule, type[Watcher]] = {
    overflow_forecast.RULE: overflow_forecast.OverflowForecast,
    divergence.RULE: divergence.Divergence,
    loss_scale_collapse.RULE: loss_scale_collapse.LossScaleCollapse,
    bound_forecast.RULE: bound_forecast.BoundForecast,
    memory_forecast.RULE: memory_forecast.MemoryForecast,
    input_shift.RULE: input_shift.InputShift,
    label_shift.RULE: label_shift.LabelShift,
}


class Watchers:
    """The trend rules over one process's steps. A new job, such as the next fold, starts them afresh.

    A rule may have `skim(steps)`, which returns what `observe` would say of each step but finds it faster, or returns
    None and changes nothing where the steps need a closer look.
    """

    def __init__(self, tuning: Mapping[str, Tuning]) -> None:
        self._tuning = tuning
        self._job: int | None = None
        self._watchers: dict[Rule, Watcher] = {}
        self._sequence = -1

    def observe(self, step: Step) -> list[tuple[Rule, Condition]]:
        return [(rule, condition) for _, rule, condition in self.observe_all([step])]

    def observe_all(self, steps: Sequence[Step]) -> list[tuple[Step, Rule, Condition]]:
        """In the order of the steps. One that comes late or again is passed over."""
        fresh = []
        for step in steps:
            if step.sequence > self._sequence:
                self._sequence = step.sequence
                fresh.append(step)
        found: list[tuple[Step, Rule, Condition]] = []
        for job, group in itertools.groupby(fresh, operator.attrgetter("job")):
            if job != self._job:
                self._begin(job)
            own = list(group)
            # Rule by rule, which is a third faster than step by step.
            for rule, watcher in self._watchers.items():
                skim = getattr(watcher, "skim", None) if len(own) >= FEWEST_SKIMMED else None
                news = zip(own, (skim and skim(own)) or map(watcher.observe, own), strict=True)
                found += [(step, rule, condition) for step, condition in news if condition is not None]
        return sorted(found, key=lambda news: news[0].sequence)

    def _begin(self, job: int) -> None:
        patiences = {rule: self._tuning.get(rule.name, 1.0) for rule in _WATCHERS}
        self._job = job
        self._watchers = {rule: _WATCHERS[rule](patience) for rule, patience in patiences.items() if patience != "off"}
