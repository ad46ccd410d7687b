"""Runs the trend rules over a stream of steps."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from stepwatch.rules import ENDED, Condition, Rule, Watcher
from stepwatch.rules.trends import (
    bound_forecast,
    divergence,
    input_shift,
    label_shift,
    loss_scale_collapse,
    memory_forecast,
    overflow_forecast,
)
from stepwatch.schema.records import Step, Tuning

_WATCHERS: dict[Rule, type[Watcher]] = {
    overflow_forecast.RULE: overflow_forecast.OverflowForecast,
    divergence.RULE: divergence.Divergence,
    loss_scale_collapse.RULE: loss_scale_collapse.LossScaleCollapse,
    bound_forecast.RULE: bound_forecast.BoundForecast,
    memory_forecast.RULE: memory_forecast.MemoryForecast,
    input_shift.RULE: input_shift.InputShift,
    label_shift.RULE: label_shift.LabelShift,
}

log = logging.getLogger(__name__)


class Watchers:
    """The trend rules over one process's steps. A new job, such as the next fold, starts them afresh."""

    def __init__(self, tuning: Mapping[str, Tuning]) -> None:
        self._tuning = tuning
        self._job: int | None = None
        self._watchers: dict[Rule, Watcher] = {}
        self._open: set[Rule] = set()
        self._failed: set[Rule] = set()
        self._sequence = -1

    def observe(self, step: Step) -> list[tuple[Rule, Condition]]:
        """A step that comes late or again is passed over."""
        if step.sequence <= self._sequence:
            return []
        self._sequence = step.sequence
        found = []
        if step.job != self._job:
            # The rules that could say so are about to be replaced.
            found = [(rule, ENDED) for rule in self._watchers if rule in self._open]
            self._begin(step.job)
        for rule, watcher in self._watchers.items():
            try:
                condition = watcher.observe(step)
            except Exception:
                self._log_failure(rule, step)
                continue
            if condition is not None:
                found.append((rule, condition))
                (self._open.discard if condition is ENDED else self._open.add)(rule)
        return found

    def _log_failure(self, rule: Rule, step: Step) -> None:
        if rule not in self._failed:
            self._failed.add(rule)
            log.exception("the rule %s failed at step %d; the other rules go on", rule.name, step.step)

    def _begin(self, job: int) -> None:
        self._open.clear()
        patiences = {rule: self._tuning.get(rule.name, 1.0) for rule in _WATCHERS}
        self._job = job
        self._watchers = {rule: _WATCHERS[rule](patience) for rule, patience in patiences.items() if patience != "off"}
